"""The tasks that change settings and logins."""
