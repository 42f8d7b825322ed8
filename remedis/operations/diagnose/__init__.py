"""The tasks that find what is wrong."""
