"""Files of variables, which may be vaults."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from remedis.core.documents import Float, Integer, Map, Unsafe, parse_yaml, read_text
from remedis.core.errors import UsageError
from remedis.inventory.templating import Definition, Secret, definitions
from remedis.inventory.vault import Vault, is_vault


def read_variables(path: Path, vault: Vault, warnings: list[str] | None = None) -> dict[str, Definition]:
    """Return a YAML file's variables. A vault is decrypted, and its values are marked as secrets.

    In a plain file, a likely mistake such as a repeated key goes to `warnings`, or without that list is an error.
    """
    text = read_text(path)
    if not (encrypted := is_vault(text)):
        document = parse_yaml(text, path, warnings)
    else:
        plain = vault.open(text, str(path))
        with without_quotations(path, "YAML"):
            document = parse_yaml(plain, path, [])
    if document is not None and not isinstance(document, Map):
        raise UsageError(f"{path}: expected variables as YAML, one `name: value` to a line")
    found = definitions(document) if document else {}
    return as_secrets(found) if encrypted else found


@contextmanager
def without_quotations(path: Path, what: str) -> Iterator[None]:
    """Replace a UsageError in the block by one that gives only the file and line, and says "not valid `what`".

    It is for parsing a decrypted file, since a parser's message may quote a part of a secret.
    """
    try:
        yield
    except UsageError as error:
        place = re.match(rf"{re.escape(str(path))}:\d+", str(error))
        raise UsageError(f"{place[0] if place else path}: not valid {what} once it is decrypted") from None


def as_secrets(found: dict[str, Definition]) -> dict[str, Definition]:
    """Return the variables with their values marked as secrets. Templates are left as they are."""
    return {name: Definition(_marked(value), place) for name, (value, place) in found.items()}


def _marked(value: Any) -> Any:
    """Return a value with each text and number in it wrapped as a Secret, except for templates."""
    if isinstance(value, dict):
        return {name: _marked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    is_template = isinstance(value, str) and not isinstance(value, Unsafe) and ("{{" in value or "{%" in value)
    return Secret(value) if isinstance(value, str | Integer | Float) and not is_template else value
