"""What remedis stores between runs. Nothing is kept on the servers."""
