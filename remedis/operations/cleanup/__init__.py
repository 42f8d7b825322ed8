"""The tasks that free memory."""
