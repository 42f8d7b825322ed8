"""One server: its connection, what it can do, its pace, and its files."""
