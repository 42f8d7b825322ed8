"""Reading users' values in batches that are bounded by bytes."""
