"""Takes every writing operation through faults, under a writing client, and compares the end state with a model."""
