"""Dump files. Nothing here knows of servers."""
