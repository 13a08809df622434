"""`report`: from a store and a file of scores to a page."""

from pathlib import Path, PurePosixPath

from hybridpca.cli.display import results
from hybridpca.errors import SettingError
from hybridpca.observe.report import report_html
from hybridpca.observe.report_data import digest_of
from hybridpca.redaction import shown
from hybridpca.sources.kafka_topic import is_kafka
from hybridpca.store.folder import StorageOptions, write_whole
from hybridpca.store.snapshots import Store


def write_report(
    url: str, scores: str | None, out: str, key: str | None, key_column: str | None, options: StorageOptions
) -> None:
    if PurePosixPath(shown(out)).suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--out is {shown(out)}, but its name must end in .html.")
    if scores is not None and is_kafka(scores):
        raise SettingError(f"--scores is {shown(scores)}, but must be files. Give the job a .parquet name as --out.")
    if scores is not None and (key is None) != (key_column is None):
        raise SettingError("For the scores of one key, give both --key and its column with --model-per.")
    store = Store(url, options).of_key(key)
    # Before the scores, which take longer.
    store.read()
    own = None if key is None or key_column is None else (key_column, key)
    page = report_html(store, digest_of(scores, options, own) if scores else None, scores and shown(scores))
    write_whole(out, page.encode(), options)
    results.print(f"Wrote the report {shown(out) if '://' in out else Path(out).expanduser().absolute()}")
