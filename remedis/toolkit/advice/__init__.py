"""What to tell the operator: remedies, notices and report files."""
