"""The tasks that change which server does what."""
