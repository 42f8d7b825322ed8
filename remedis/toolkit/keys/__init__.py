"""Keys and their values: choosing, sizing, reading and removing them."""
