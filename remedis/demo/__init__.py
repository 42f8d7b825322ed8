"""The incidents, replayed on local servers and cured by remedis."""
