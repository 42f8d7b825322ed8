"""Who is a primary and who a replica: looking at that, planning a change, and making it."""
