"""The tasks. Each is one module or package with one `Operation`, and none imports another."""
