"""Primaries, replicas and slots: looking at them, planning a change, and making it."""
