"""The `remedis` program and the Invoke tasks, both made from the operations."""
