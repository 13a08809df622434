"""The text of a key, and the folder that holds its models."""

import hashlib
import re
import unicodedata
from urllib.parse import quote, unquote

KEYS = "keys"

_LONGEST_NAME = 120


def key_text(value: object) -> str:
    """The same for a key however a file or a library has typed it. Rows without one share the empty key."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if value is None or (isinstance(value, float) and text == "nan"):
        return ""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", unicodedata.normalize("NFC", text).strip())


def key_folder(key: str) -> str:
    # Readers pass over names that begin with a dot, and Windows drops one from the end.
    name = re.sub(r"^\.|\.$", "%2E", quote(key, safe="", errors="backslashreplace")) or "%"
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}={hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return f"{KEYS}/{name}"


def key_named(folder: str) -> str | None:
    """None if the folder's name is not all of a key."""
    return None if "=" in folder or folder.startswith(".") else "" if folder == "%" else unquote(folder)
