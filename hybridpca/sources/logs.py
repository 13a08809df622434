"""The source that a URL stands for, when it is followed."""

from collections.abc import Sequence
from typing import NamedTuple

from hybridpca.errors import SettingError
from hybridpca.redaction import shown
from hybridpca.sources.choices import Choices
from hybridpca.sources.feeds import Log
from hybridpca.sources.followed_folder import FolderLog
from hybridpca.sources.kafka import KafkaLog
from hybridpca.sources.kafka_topic import KafkaOptions, Topic, is_kafka
from hybridpca.store.folder import StorageOptions
from hybridpca.store.snapshots import Moment


class LogOptions(NamedTuple):
    format: str | None = None
    start: Moment = "earliest"
    group: str | None = None
    skip_lost: bool = False
    kafka_options: KafkaOptions = None
    storage_options: StorageOptions = None


def open_log(url: str, choices: Choices, options: LogOptions, outputs: Sequence[str] = ()) -> Log:
    for_kafka = options[:4]
    if is_kafka(url):
        # Messages have times of their own.
        return KafkaLog(Topic.at(url, options.kafka_options), choices._replace(times="unused"), *for_kafka)
    for name, value in zip(LogOptions._fields, for_kafka, strict=False):
        if value != LogOptions._field_defaults[name]:
            raise SettingError(f"{name} was given, but it concerns Kafka, and {shown(url)} is a folder. Leave it out.")
    return FolderLog(url, choices, options.storage_options, tuple(url for url in outputs if not is_kafka(url)))
