"""Taking elements out of keys a batch at a time, for trim and delete."""
