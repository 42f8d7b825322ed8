"""Takes every writing task through faults, under a writing application, and compares the end state with a model.

A trial (trial.py) starts a topology (stages.py) and loads a workload's data (workloads/). While the application
writes (application.py), it runs remedis (victim.py), halts it at random sends, and strikes there (faults.py).
model.py then says what the servers must hold.
"""
