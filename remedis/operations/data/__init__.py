"""The tasks that move data between keys, servers and files."""
