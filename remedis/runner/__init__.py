"""Runs operations: hosts in parallel, check mode, pacing, recovery and interruption."""
