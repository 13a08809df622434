"""Which files of a Hudi table hold its rows. Its folder also has uncommitted and replaced ones."""

import re
from typing import Any

from hybridpca.errors import InputError

TIMELINE = ".hoodie"
PROPERTIES = f"{TIMELINE}/hoodie.properties"

_BASE_FILE = re.compile(r"(.*)_[\d-]+_(\d+)\.parquet")


def current_files(fs: Any, found: dict[str, Any], folder: str, label: str) -> list[str]:
    """Of those `found` in a table's folder: the newest committed file of each group, in the order of their commits."""
    settings = dict(re.findall(r"(?m)^hoodie\.table\.(\w+)=(\w+)", fs.read_text(f"{folder}/{PROPERTIES}")))
    actions = [match for name in found if (match := re.fullmatch(rf"/\{TIMELINE}/(\d+)\.(.*)", name[len(folder) :]))]
    if (
        settings.get("type", "COPY_ON_WRITE") != "COPY_ON_WRITE"
        or int(settings.get("version", 0)) > 6
        or any(action[2] == "replacecommit" for action in actions)
    ):
        raise InputError(
            f"{label} is a Hudi table, but only copy-on-write tables up to version 6 are read, and none that has been "
            "clustered or overwritten. Export it to Parquet."
        )
    committed = {action[1] for action in actions if action[2] == "commit"}
    # What is older than the timeline has been archived.
    first = min((action[1] for action in actions), default="")
    files = [match for name in found if "/." not in name[len(folder) :] and (match := _BASE_FILE.fullmatch(name))]
    files = sorted((file for file in files if file[2] in committed or file[2] < first), key=lambda file: file[2])
    newest = {file[1]: file[0] for file in files}
    return [file[0] for file in files if newest[file[1]] == file[0]]
