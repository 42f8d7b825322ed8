"""What INFO and other descriptive replies say, as Python values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Release:
    """An engine and its version."""

    engine: str
    version: tuple[int, ...]

    @classmethod
    def of(cls, info: dict[str, str]) -> "Release":
        """Return the engine and the version in a server's INFO."""
        engine = "valkey" if "valkey_version" in info else "redis"
        number = info.get(f"{engine}_version", "0").partition("-")[0]
        return cls(engine, tuple(int(part) for part in number.split(".") if part.isdigit()))

    @property
    def number(self) -> str:
        """The version as text, such as '7.4.7'."""
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        """Return the engine and the version, as in 'Redis 7.4.7'."""
        return f"{self.engine.title()} {self.number}"


def parse_info(reply: bytes) -> dict[str, str]:
    """Return a reply of INFO as a mapping from field to value."""
    lines = reply.decode(errors="surrogateescape").split("\r\n")
    return dict(line.split(":", 1) for line in lines if ":" in line and not line.startswith("#"))


def parse_fields(value: str) -> dict[str, str]:
    """Return the fields of an INFO value such as 'keys=3,expires=0'."""
    return dict(item.split("=", 1) for item in value.split(",") if "=" in item)


def as_dict(flat: Sequence[Any]) -> dict[str, Any]:
    """Return a reply that alternates names and values as a mapping."""
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}
