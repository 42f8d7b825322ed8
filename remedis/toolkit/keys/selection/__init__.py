"""Choosing the keys that a task works on."""
