"""URLs and messages without the credentials in them."""

import os
import re

# A password may have / or @ in it. What follows a colon is one, unless it is a port.
_LOGIN = r"(?<=://)(?:(?::|[^/:@]+:(?!\d+(?:[/,]|$)|:\w+://)).*|[^/]*)@"
# These have no @ in a path, so even a mistyped one gives nothing away.
_SERVER_LOGIN = r"^((?:rediss?|kafka|grpc):/*).*@"
_QUERY = r"\?.*=.*"


def shown(url: str | os.PathLike[str]) -> str:
    """`url` without any password or signed query."""
    text = re.sub(_SERVER_LOGIN, r"\1", os.fspath(url))
    return re.sub(f"{_LOGIN}|{_QUERY}", "", text) if "://" in text else text


def redacted(message: str) -> str:
    """With each of its URLs as it may be shown."""
    return re.sub(r"""\b\w+:/\S*[^\s"'.,:;)]""", lambda url: shown(url[0]), message)
