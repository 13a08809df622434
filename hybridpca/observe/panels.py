"""What the two dashboards show. In a query, `@name` stands for that metric of the chosen jobs."""

from typing import NamedTuple


class Panel(NamedTuple):
    title: str
    unit: str
    description: str
    queries: dict[str, str]  # by their legends
    # The level from which a value is a concern.
    threshold: float | None = None
    logarithmic: bool = False


def _rate(counter: str, by: str = "job") -> str:
    return f"sum by ({by}) (rate(@{counter}_total[$__rate_interval]))"


def _quantile(share: float, histogram: str, by: str = "job") -> str:
    return f"histogram_quantile({share}, sum by (le, {by}) (rate(@{histogram}_bucket[$__rate_interval])))"


def _percentiles(histogram: str) -> dict[str, str]:
    return {f"p{percent}": _quantile(percent / 100, histogram) for percent in (50, 95, 99)}


_LATENCY = Panel(
    "End-to-end latency",
    "s",
    "From a batch's arrival in the job until its scores go out. Time in Kafka shows as lag, and as the age of rows.",
    _percentiles("latency_seconds"),
    1,
    logarithmic=True,
)
_CONDITION = Panel(
    "Condition number",
    "sci",
    "The largest variance over the smallest, of the whole covariance and of the kept components. Directions without "
    "variance, such as constant columns, do not count.",
    {"{{part}}": "@condition_number"},
    1e6,
    logarithmic=True,
)
_STATE = "{{kind}}"

PIPELINE = [
    _LATENCY,
    _CONDITION,
    Panel(
        "Latency by stage, p99",
        "s",
        "From the submission of each step's task to its result, so waiting for a worker counts.",
        {"{{stage}}": _quantile(0.99, "stage_seconds", "job, stage")},
        logarithmic=True,
    ),
    Panel(
        "Age of rows",
        "s",
        "How old live rows are by their own times when they go out.",
        _percentiles("row_age_seconds"),
        logarithmic=True,
    ),
    Panel("Rows", "rowsps", "Taken in, and scored.", {"in": _rate("rows_in"), "out": _rate("rows_out")}),
    Panel(
        "Rows not learned",
        "rowsps",
        "Late rows came after their windows had closed, and rejected ones are from the future.",
        {"late": _rate("rows_late"), "rejected": _rate("rows_rejected"), "dead letters": _rate("dead_letters")},
    ),
    Panel("Kafka lag", "short", "Messages that the job has not yet taken.", {"lag": "@kafka_lag_messages"}, 100_000),
    Panel(
        "Watermark delay",
        "s",
        "How far the time up to which windows may close trails the clock.",
        {"delay": "@watermark_delay_seconds"},
        300,
    ),
    Panel(
        "Backpressure",
        "percentunit",
        "The share of the time in which the job holds its source back. Near 100% it cannot take more.",
        {"held": _rate("backpressure_seconds")},
        0.9,
    ),
    Panel("Live workers", "short", "The workers that the job is using.", {"workers": "@workers"}),
    Panel(
        "Rows by worker",
        "rowsps",
        "What each worker is given to learn.",
        {"worker {{worker}}": _rate("worker_rows", "job, worker")},
    ),
    Panel(
        "Rows by rescale group",
        "rowsps",
        "Uneven groups mean uneven partitions.",
        {"group {{group}}": _rate("worker_rows", "job, group")},
    ),
    Panel("State written", "Bps", "Snapshots and checkpoints.", {_STATE: _rate("state_bytes", "job, kind")}),
    Panel("Age of state", "s", "The time since the last snapshot and checkpoint.", {_STATE: "@state_age_seconds"}),
    Panel(
        "Time to write state, p99",
        "s",
        "Of one snapshot or checkpoint, with any retries.",
        {
            "{{stage}}": _quantile(0.99, "stage_seconds", "job, stage").replace(
                "_bucket", '_bucket{stage=~"snapshot|checkpoint"}'
            )
        },
        10,
    ),
    Panel(
        "Failed requests to the store",
        "reqps",
        "Each try counts.",
        {_STATE: _rate("state_failures", "job, kind")},
        0.01,
    ),
]
MODEL_HEALTH = [
    _CONDITION,
    _LATENCY,
    Panel(
        "Dimensions",
        "short",
        "The components kept, the directions that have variance, and the features.",
        {name: f"@{name}" for name in ("components", "rank", "features")},
        logarithmic=True,
    ),
    Panel("Variance kept", "percentunit", "By the newest model's components.", {"kept": "@variance_kept_ratio"}),
    Panel(
        "Reconstruction error",
        "short",
        "The mean SPE of the rows being scored, and of the model's own rows. They part when the data changes.",
        {"scored rows": f"{_rate('scored_error')} / {_rate('rows_out')}", "the model's rows": "@reconstruction_error"},
        logarithmic=True,
    ),
    Panel(
        "Alarms",
        "percentunit",
        "The share of the scored rows that alarm. By default, 1% of normal rows do.",
        {"alarmed": f"{_rate('rows_alarmed')} / {_rate('rows_out')}"},
        0.05,
    ),
    Panel(
        "Subspace drift",
        "degree",
        "The largest angle between the components' subspace and the previous model's.",
        {"drift": "@drift_degrees"},
        45,
    ),
    Panel(
        "Models",
        "opm",
        "How many are published, and how many of them the solver left unconverged.",
        {"published": f"60 * {_rate('models')}", "unconverged": f"60 * {_rate('unconverged_models')}"},
    ),
    Panel(
        "Solver iterations", "short", "Of the last solve. LAPACK takes none.", {"iterations": "@solver_iterations"}, 100
    ),
    Panel(
        "Solver residual",
        "sci",
        "Over the largest eigenvalue. An exact solve aims at 1e-9, or at 1e-6 for float32 rows.",
        {"residual": "@solver_residual"},
        1e-4,
        logarithmic=True,
    ),
]
