"""Hosts and their variables, from Ansible's inventories or from URLs."""
