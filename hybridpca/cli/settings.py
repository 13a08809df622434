"""Every setting of the commands, defined once. Flags and YAML keys both come from these classes."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hybridpca.errors import SettingError


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _count_or_share(value: object) -> object:
    if isinstance(value, str):
        try:
            return int(value) if value.lstrip("-").isdigit() else float(value)
        except ValueError:
            pass
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a count such as 50, or a share of the variance such as 0.95")
    return value


Many = Annotated[list[str], BeforeValidator(_as_list)]


def _setting(description: str, metavar: str | None = None, **options: Any) -> Any:
    return Field(description=description, json_schema_extra={"metavar": metavar}, **options)


class Configured(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    # No flag: secrets do not belong on a command line.
    storage_options: dict[str, Any] = Field({}, repr=False)
    kafka_options: dict[str, str] = Field({}, repr=False)

    @classmethod
    def gather(cls, config: Path | None, flags: Mapping[str, object]) -> Self:
        """Flags override the file. One file can serve several commands: each takes the keys it knows."""
        from_file = _read_yaml(config) if config else {}
        if any(name in flags for name in ("workers", "scheduler")):
            from_file = {name: value for name, value in from_file.items() if name not in ("workers", "scheduler")}
        try:
            return cls.model_validate(
                {name: value for name, value in from_file.items() if name in cls.model_fields} | dict(flags)
            )
        except ValidationError as error:
            raise SettingError(" ".join(_explain(problem, flags, config) for problem in error.errors())) from None


class Publishing(Configured):
    redis: str | None = _setting("Also publish each model to redis://HOST:PORT/NAME.", "URL", default=None, repr=False)


class Settings(Configured):
    inputs: Many = Field(min_length=1)
    store: str = _setting("Folder or URL of the model store, such as s3://bucket/pca.", "URL", min_length=1)
    time_column: str | None = _setting(
        "Column with each row's time, or DATE,TIME.  [default: the one that is clearly so]", "NAME", default=None
    )
    id_column: str | None = _setting("Column to copy to the output.", "NAME", default=None)
    model_per: str | None = _setting("Column whose values each get their own model.", "NAME", default=None)
    ignore: Many = _setting("Columns to leave out. Repeat it, or put commas between.", "NAMES", default=[])
    include: Many = _setting("Columns to use though they would be left out, such as a counter.", "NAMES", default=[])
    categories: Many = _setting("Columns of codes to use as categories, not as numbers.", "NAMES", default=[])
    missing: Many = _setting("Numbers or words that stand for a missing value, such as -200.", "VALUES", default=[])
    time_format: str | None = _setting(
        "day-first, month-first, year-first, s, ms, us, ns, excel, or a strptime pattern.", "FORMAT", default=None
    )
    time_zone: str | None = _setting("Of times that carry none.  [default: UTC]", "ZONE", default=None)
    header: bool | None = _setting("Whether tables begin with names.  [default: as they look]", default=None)
    decimal: str | None = _setting("The decimal mark.  [default: as the numbers look]", ".|,", default=None)
    encoding: str = _setting("Of text files, such as cp1252 or utf-16.", "NAME", default="utf-8")
    sheet: str | None = _setting("Of a workbook.  [default: the first with a table]", "NAME", default=None)
    workers: int | None = _setting(
        "Workers of the embedded cluster; 0 runs without Dask.  [default: one a core, or 0 for small jobs]",
        "N",
        default=None,
    )
    scheduler: str | None = _setting("Run on this Dask cluster instead.", "ADDRESS", default=None)
    metrics_port: int | None = _setting("Serve metrics for Prometheus on this port.", "PORT", default=None)
    metrics_host: str = _setting("The address to serve them on.", "HOST", default="127.0.0.1")


class FitSettings(Publishing, Settings):
    method: Literal["pca", "hashing", "tsne"] = _setting(
        "Hashing is for the highest rates, and t-SNE for pictures.", "pca|hashing|tsne", default="pca"
    )
    components: Annotated[int | float, BeforeValidator(_count_or_share)] = _setting(
        "How many to keep, or the share of the variance.", "K", default=0.95
    )
    max_components: int | None = _setting(
        "The most components that a share may take.  [default: all features]", "K", default=None
    )
    standardize: bool = _setting("Divide each feature by its standard deviation.", default=True)
    whiten: bool = _setting("Give each component unit variance.", default=False)
    solver: Literal["exact", "sketch"] = _setting(
        "A sketch is far faster on many wide rows.", "exact|sketch", default="exact"
    )
    accuracy: float = _setting("What a sketch must capture of the exact components' variance.", "SHARE", default=0.99)
    seed: int = _setting("Seeds a sketch, hashing or t-SNE.  [default: 0]", "N", default=0)
    precision: Literal["auto", "float32"] = _setting(
        "float32 multiplies float64 input in float32.", "auto|float32", default="auto"
    )
    chunk_size: int | None = _setting(
        "Features along one side of a covariance chunk.  [default: 4096]", "N", default=None
    )
    device: Literal["cpu", "cuda"] = _setting("cuda makes the covariance on a GPU.", "cpu|cuda", default="cpu")
    limits: Literal["calibrated", "textbook", "mean-error"] = _setting(
        "How the alarm limits are set.", "calibrated|textbook|mean-error", default="calibrated"
    )
    false_alarm_rate: float = _setting("The share of normal rows that may alarm.", "SHARE", default=0.01)
    lags: int = _setting("Put the N rows before each row beside it.  [default: 0]", "N", default=0)
    keep: int | None = _setting("Keep only the newest N versions.  [default: all]", "N", default=None)


class RunSettings(FitSettings):
    window: str | None = _setting(
        "Window size, such as 5min or 500rows.  [required, but for hashing]", "SPAN", default=None
    )
    slide: str | None = _setting("Step between windows.  [default: the size]", "SPAN", default=None)
    decay: float = _setting("Weight of the previous covariance in each new one.", "W", default=0.0)
    refresh_every: int | None = _setting("Also make a model every N rows between window ends.", "N", default=None)
    align: bool | None = _setting(
        "Rotate each model's output to match the previous model's.  [default: with --online]", default=None
    )
    init: str | None = _setting("A store whose model scores the rows until the first window's.", "URL", default=None)
    out: str | None = _setting("Write the reduced rows to a .csv or .parquet name, or kafka://.", "URL", default=None)
    online: str | None = _setting(
        "Keep each entity's newest reduced row in redis:// or feast://.", "URL", default=None, repr=False
    )
    entity: str | None = _setting(
        "Column of the entities for --online.  [default: that of --model-per or --id-column]", "NAME", default=None
    )
    offline: str | None = _setting("Add the unreduced rows to a Hudi table, or a .parquet name.", "URL", default=None)
    resume: bool = _setting("Go on from the store's checkpoint.", default=True)
    checkpoint_every: str = _setting("Time between checkpoints.", "SPAN", default="1min")
    checkpoint_codec: Literal["zstd", "lz4", "snappy", "none"] = _setting(
        "Compresses checkpoints.", "zstd|lz4|snappy|none", default="zstd"
    )
    # For Kafka and followed folders.
    follow: bool = _setting("Take a folder's files as they arrive, without end.", default=False)
    until_caught_up: bool = _setting("Stop with a checkpoint when all that was there has been read.", default=False)
    out_of_order: str = _setting("How far a live row may lag the newest of its partition.", "SPAN", default="10s")
    idle_after: str = _setting("How long windows wait for a silent partition.", "SPAN", default="60s")
    dead_letters: str | None = _setting(
        "Where unusable messages go.  [default: dead-letters.parquet in the store]", "URL", default=None
    )
    routing: Literal["rescale", "rebalance"] = _setting(
        "Whether a partition feeds its own group of workers, or all.", "rescale|rebalance", default="rescale"
    )
    format: Literal["json", "float32", "arrow"] | None = _setting(
        "Of Kafka messages.  [default: as the first ones look]", "json|float32|arrow", default=None
    )
    start: str = _setting("Where a new job begins in a topic.", "earliest|latest|TIME", default="earliest")
    group: str | None = _setting(
        "Kafka group for lag tools.  [default: hybridpca- and the job's id]", "NAME", default=None
    )
    skip_lost: bool = _setting("Go on if retention has taken messages that the job has not had.", default=False)


class AlarmSettings(Settings):
    smooth: int = _setting("Alarm by the median score of the last N rows.", "N", default=1)
    events: str | None = _setting("Write the incidents to this .csv or .parquet file.", "FILE", default=None)


class MonitorSettings(AlarmSettings, RunSettings):
    accept_after: str | None = _setting(
        "A change that lasts this long becomes the new normal.  [default: three windows]", "SPAN", default=None
    )
    alarms: str | None = _setting("Send each alarm at once to kafka://, a .jsonl file, or -.", "URL", default=None)


class ScoreSettings(AlarmSettings):
    out: str = _setting("Write the scored rows to a .csv or .parquet file, or kafka://.", "URL")
    version: int | None = _setting("The model to apply.  [default: the latest]", "N", default=None)
    at: str | None = _setting("Apply the model that was in force at this time.", "TIME", default=None)


_KEYS = sorted({*MonitorSettings.model_fields, *ScoreSettings.model_fields})


def flag(name: str) -> str:
    return "INPUT" if name == "inputs" else "--" + name.replace("_", "-")


def missing(name: str) -> str:
    return f"{flag(name)} is missing. Give it, or put `{name}:` in the --config file."


def storage_options(config: Path | None) -> dict[str, Any]:
    """For commands that need nothing else from the file."""
    return Configured.gather(config, {}).storage_options


def _read_yaml(config: Path) -> dict[str, Any]:
    try:
        # Scalars stay text, as flags are: YAML would read a column named `no` or `010` as something else.
        text = config.read_text(encoding="utf-8-sig")
        typed, plain = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader) or {}
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line and so perhaps a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SettingError(f"{config}, line {line}, is not valid YAML: {error.problem}. Correct it.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingError(f"{config} cannot be read ({error}). Give valid YAML, in UTF-8.") from None
    if not isinstance(typed, dict):
        raise SettingError(f"{config} must hold lines of `setting: value`, such as `components: 50`.")
    settings = {}
    for key, value in typed.items():
        name = str(key).replace("-", "_")
        if name not in _KEYS:
            close = get_close_matches(name, _KEYS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(_KEYS)}."
            raise SettingError(f"{config} has the unknown setting {key!r}. {hint}")
        if value is not None:
            settings[name] = value if name == "storage_options" else plain[key]
    return settings


def _explain(problem: Mapping[str, Any], flags: Mapping[str, object], config: Path | None) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return missing(name)
    where = flag(name) if name in flags else f"In {config}, {name}"
    rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    value = "unusable" if name in ("storage_options", "kafka_options") else repr(problem["input"])
    return f"{where} is {value}, but {rule}."
