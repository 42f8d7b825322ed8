"""What a server is doing: its clients, its traffic and its slow commands."""
