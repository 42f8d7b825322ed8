"""`rotate`: a new password or certificate, with no failed login."""

from remedis.operations.settings.rotate.operation import Rotate

__all__ = ["Rotate"]
