"""Dumps: fetching one from a server, and reading keys out of one."""
