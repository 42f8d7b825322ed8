"""Moving slots between the primaries of a cluster, and closing those that a move left open."""
