"""Playbooks: plays, variables, conditions, loops and schedules."""
