"""Every metric, with its labels and its meaning."""

from typing import NamedTuple

PREFIX = "hybridpca_"
KINDS_OF_STATE = ("snapshot", "checkpoint")


class Metric(NamedTuple):
    meaning: str
    labels: tuple[str, ...] = ()


HISTOGRAMS = {
    "latency_seconds": Metric(
        "From a batch's arrival until its scores go out or, without scores, it goes to be learned."
    ),
    "row_age_seconds": Metric("How old a live batch's first row is by its own time when its scores go out."),
    "stage_seconds": Metric("From the start of a step, or the submission of its task, to its result.", ("stage",)),
}
COUNTERS = {
    "rows_in": Metric("Rows that the job has taken."),
    "rows_out": Metric("Rows that it has scored."),
    "rows_late": Metric("Rows that came after all their windows had closed."),
    "rows_rejected": Metric("Rows stamped over an hour ahead of the clock."),
    "rows_alarmed": Metric("Scored rows that alarmed."),
    "dead_letters": Metric("Messages and files that could not be used."),
    "worker_rows": Metric("Rows that each worker has been given to learn.", ("group", "worker")),
    "backpressure_seconds": Metric("Time in which the job held its source back."),
    "scored_error": Metric("The sum of the scored rows' SPE."),
    "models": Metric("Models that have been published."),
    "unconverged_models": Metric("Those whose solver stopped short of its tolerance."),
    "state_bytes": Metric("Bytes written to the store.", ("kind",)),
    "state_failures": Metric("Requests to the store that failed, each try counted.", ("kind",)),
}
GAUGES = {
    "workers": Metric("Live workers of the job."),
    "keys": Metric("Keys that have their own models."),
    "kafka_lag_messages": Metric("Messages in the topic that the job has not yet taken."),
    "watermark_timestamp_seconds": Metric("The time up to which all windows may close."),
    "state_timestamp_seconds": Metric("When the last one was written or, before that, the job began.", ("kind",)),
    "state_interval_seconds": Metric("How often one is due: the slide, or the time between checkpoints.", ("kind",)),
    "condition_number": Metric("The largest variance over the smallest that is above rounding noise.", ("part",)),
    "rank": Metric("Directions whose variance is above rounding noise."),
    "features": Metric("Features of the newest model."),
    "components": Metric("Components of the newest model."),
    "variance_kept_ratio": Metric("The share of the variance that they keep."),
    "reconstruction_error": Metric("The variance that they leave, which is the mean SPE of the model's own rows."),
    "drift_degrees": Metric("The largest angle between their subspace and the previous model's."),
    "solver_iterations": Metric("Products with the covariance in the last solve. LAPACK takes none."),
    "solver_residual": Metric("Its largest residual, over the largest eigenvalue."),
}
# Gauges that are the time since another one.
AGES = {
    "watermark_timestamp_seconds": ("watermark_delay_seconds", "How far the watermark trails the clock."),
    "state_timestamp_seconds": ("state_age_seconds", "The time since the last one was written."),
}
