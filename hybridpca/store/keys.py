"""The text of a key, and the folder that holds its models."""

import hashlib
import re
from urllib.parse import quote, unquote

from hybridpca.core.encoding import label_of, text_of

KEYS = "keys"

_LONGEST_NAME = 120


def key_text(value: object) -> str:
    """Rows without a key share the empty one. Text such as NA is a key like any other."""
    return text_of(value) if isinstance(value, str | bytes) else label_of(value)


def key_folder(key: str) -> str:
    # Readers pass over names that begin with a dot, and Windows drops one from the end.
    name = re.sub(r"^\.|\.$", "%2E", quote(key, safe="", errors="backslashreplace")) or "%"
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}={hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return f"{KEYS}/{name}"


def key_named(folder: str) -> str | None:
    """None if the folder's name is not all of a key."""
    return None if "=" in folder or folder.startswith(".") else "" if folder == "%" else unquote(folder)
