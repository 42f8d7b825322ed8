"""A server's settings: the wanted ones, the live ones and those in its files."""
