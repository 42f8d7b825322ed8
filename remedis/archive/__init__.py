"""Archive files: what trim and delete save, and restore reads. The format is in docs/archive-format.md."""
