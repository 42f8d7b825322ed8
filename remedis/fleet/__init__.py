"""Which servers there are: the inventory, host patterns, and how servers belong together."""
