"""Errors that a user can act on. Each message gives the value, the rule and the remedy."""

from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral

from hybridpca.redaction import redacted


class HybridPCAError(Exception):
    """Base of every error that hybridpca raises on purpose."""

    # Whether the cause may go away by itself, so that a job with checkpoints tries again.
    passing = False

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))


class SettingError(HybridPCAError, ValueError):
    """An option is out of range, or contradicts another option or the data."""


class InputError(HybridPCAError, ValueError):
    """Rows or files cannot be used as they are."""


class TooFewRowsError(InputError):
    """The rows give no model."""


class SnapshotError(HybridPCAError):
    """A snapshot is damaged or too new, or its store cannot be reached."""


class SnapshotNotFoundError(SnapshotError, FileNotFoundError):
    """The store holds no such version."""


class ClusterError(HybridPCAError, RuntimeError):
    """The Dask cluster cannot be reached, or has lost work."""

    passing = True


class CheckpointError(HybridPCAError):
    """A job cannot go on from its checkpoint."""


class DamagedError(CheckpointError):
    """A file of a checkpoint is missing or altered."""


class FencedError(HybridPCAError):
    """A newer job has taken over the store."""


class BrokerError(HybridPCAError):
    """Kafka refuses a request, or no longer has messages that the job needs."""


class BrokerOutageError(BrokerError):
    """Kafka cannot be reached, or has given up a transaction."""

    passing = True


class RedisError(HybridPCAError):
    """Redis cannot be reached, or refuses a request."""


class FeastError(HybridPCAError):
    """Feast refuses a request, or cannot reach its store."""


class ServiceError(HybridPCAError):
    """A `hybridpca serve` cannot be reached, or refuses a request."""


class GrafanaError(HybridPCAError):
    """Grafana cannot be reached, or refuses a request."""


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} is {value!r}, but must be a whole number of at least {least}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")


def require_extra(feature: str, module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise SettingError(f"{feature} needs {module}, which is not installed. Run: pip install 'hybridpca[{extra}]'")
