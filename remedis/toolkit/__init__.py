"""What tasks share: selection, reading, sizing, removal, config files, cluster views and remedies."""
