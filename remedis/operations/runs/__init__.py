"""The tasks that approve, look back on and undo runs."""
