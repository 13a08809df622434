"""The metrics' values, as a collector. prometheus-client's own objects would cost a narrow stream 5% of its rate."""

import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hybridpca.core.meter import Meter
from hybridpca.observe.catalogue import AGES, COUNTERS, GAUGES, HISTOGRAMS, KINDS_OF_STATE, PREFIX

# A name and its labels' values.
type _Key = tuple[str, tuple[str, ...]]

_BOUNDS = (*(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 2.5, 5)), 3600, 86_400, float("inf"))


class Series(Meter, Collector):
    """A gauge is absent until it is set, so that it never shows a 0 that nobody measured."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[_Key, float] = defaultdict(float)
        self._counts: dict[_Key, list[int]] = defaultdict(lambda: [0] * len(_BOUNDS))
        # A rate needs the 0 before the first count.
        for name, metric in COUNTERS.items():
            for labels in product(*(KINDS_OF_STATE if label == "kind" else () for label in metric.labels)):
                self.add(name, 0, *labels)

    def add(self, name: str, amount: float, *labels: str) -> None:
        with self._lock:
            self._values[name, labels] += amount

    def set(self, name: str, value: float, *labels: str) -> None:
        with self._lock:
            self._values[name, labels] = value

    def observe(self, name: str, seconds: float, *labels: str) -> None:
        with self._lock:
            self._values[name, labels] += seconds
            self._counts[name, labels][bisect_left(_BOUNDS, seconds)] += 1

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            values, counts = dict(self._values), {key: list(accumulate(row)) for key, row in self._counts.items()}
        by_name = defaultdict[str, dict[tuple[str, ...], float]](dict)
        for (name, labels), value in values.items():
            by_name[name][labels] = value
        for name, series in by_name.items():
            if name in HISTOGRAMS:
                family = HistogramMetricFamily(PREFIX + name, HISTOGRAMS[name].meaning, labels=HISTOGRAMS[name].labels)
                for labels, total in series.items():
                    family.add_metric(
                        labels, list(zip(map(floatToGoString, _BOUNDS), counts[name, labels], strict=True)), total
                    )
                yield family
            else:
                yield _plain(name, *(COUNTERS | GAUGES)[name], series)
            if name in AGES:
                yield _plain(
                    *AGES[name], GAUGES[name].labels, {labels: time.time() - at for labels, at in series.items()}
                )


def _plain(name: str, meaning: str, labels: tuple[str, ...], series: dict[tuple[str, ...], float]) -> Metric:
    family = (CounterMetricFamily if name in COUNTERS else GaugeMetricFamily)(PREFIX + name, meaning, labels=labels)
    for values, value in series.items():
        family.add_metric(values, value)
    return family
