"""The `users` task."""

from remedis.operations.settings.users.operation import Users

__all__ = ["Users"]
