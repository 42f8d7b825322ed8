"""Real applications, at work while remedis cleans up after them."""
