"""What a task is: the Operation, its context, its events and the registry."""
