"""Rows as Kafka messages, and independent answers for a job that reads them."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tests.support import EPOCH, assert_is_pca_of, correlated

EPOCH_MS = int(EPOCH.astype("datetime64[ms]").astype(int))


@dataclass
class Rows:
    """Numbered rows that take turns over the partitions, ten to a second, each up to `disorder` seconds early."""

    X: np.ndarray
    milliseconds: np.ndarray
    partitions: np.ndarray

    @classmethod
    def made(cls, count, partitions=1, width=5, disorder=0, dtype=np.float64):
        jitter = np.random.default_rng(1).integers(0, 1000 * disorder + 1, count)
        numbers = np.arange(count)
        return cls(
            correlated(count, width, dtype=dtype, offset=3), EPOCH_MS + 100 * numbers - jitter, numbers % partitions
        )

    @property
    def names(self):
        return [f"f{index}" for index in range(self.X.shape[1])]

    @property
    def times(self):
        return self.milliseconds.astype("datetime64[ms]")

    def objects(self, chosen=slice(None)):
        return [
            json.dumps(
                {"id": f"r{row}", "time": f"{np.datetime64(int(self.milliseconds[row]), 'ms')}Z"}
                | dict(zip(self.names, self.X[row].tolist(), strict=True))
            ).encode()
            for row in range(len(self.X))[chosen]
        ]

    def send(self, kafka, topic, chosen=slice(None), values=None, **options):
        values = self.objects(chosen) if values is None else values
        kafka.send(topic, values, self.partitions[chosen], milliseconds=self.milliseconds[chosen], **options)

    def windows(self, size, slide, out_of_order=10):
        """The end and the rows of each window that all partitions have passed. Spans are in seconds.

        A row misses a window if its own partition had passed that window before it.
        """
        newest = pd.Series(self.milliseconds).groupby(self.partitions).cummax()
        before = newest.groupby(self.partitions).shift(fill_value=0).to_numpy()
        last = newest.groupby(self.partitions).max().min() - 1000 * out_of_order
        first = self.milliseconds.min() // (1000 * slide) * (1000 * slide) + 1000 * slide
        for end in range(first, last + 1, 1000 * slide):
            within = (end - 1000 * size <= self.milliseconds) & (self.milliseconds < end)
            yield np.datetime64(end, "ms"), self.X[within & (before < end + 1000 * out_of_order)]

    def assert_models(self, models, size, slide, out_of_order=10, standardize=True):
        expected = [pair for pair in self.windows(size, slide, out_of_order) if len(pair[1]) > models[0].n_components]
        assert [model.window_end for model in models] == [end for end, _ in expected]
        for model, (_, X) in zip(models, expected, strict=True):
            assert_is_pca_of(model, X, standardize)

    def assert_output(self, output, models):
        """Each row is there once, as its version scores it."""
        numbers = output.id.str[1:].astype(int).to_numpy()
        assert np.array_equal(np.sort(numbers), np.arange(len(self.X)))
        by_version = {model.version: model for model in models}
        for version in set(output.model_version) - {0}:
            chosen = (output.model_version == version).to_numpy()
            scores = by_version[version].score(self.X[numbers[chosen]])
            np.testing.assert_allclose(output.filter(regex=r"^pc\d")[chosen], scores.components, atol=1e-8)
            np.testing.assert_allclose(output.spe[chosen], scores.spe, atol=1e-8)


def frame_of(messages):
    return pd.DataFrame([json.loads(message.value()) for message in messages])
