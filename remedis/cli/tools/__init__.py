"""Commands that are not operations on a fleet. Each module has a COMMAND."""
