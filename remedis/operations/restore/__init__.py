from remedis.operations.restore.operation import Restore

__all__ = ["Restore"]
