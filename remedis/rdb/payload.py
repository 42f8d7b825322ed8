"""Payloads for RESTORE, for the values that only a server can read."""

MODULE_TYPE = 7
_MODULE_VERSION = 9  # a module's data has been framed alike since before this format, and every server takes it
_FOOTER = 10  # bytes: the format's version, and a checksum


def payload_of(value: bytes, version: int) -> bytes:
    """Return the payload for a value as a dump of this version has it, led by the code of its type."""
    import anycrc

    body = value + (_MODULE_VERSION if value[0] == MODULE_TYPE else version).to_bytes(2, "little")
    checksum: int = anycrc.Model("CRC64-REDIS").calc(body)
    return body + checksum.to_bytes(8, "little")


def portable(payload: bytes) -> bytes:
    """Return DUMP's reply in a form that as many servers as possible load."""
    return payload_of(payload[:-_FOOTER], _MODULE_VERSION) if payload[0] == MODULE_TYPE else payload
