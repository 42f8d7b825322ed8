"""What tasks share, in five layers: groups, config, activity, advice and keys."""
