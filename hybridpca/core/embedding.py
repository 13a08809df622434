"""Draws the t-SNE map of a sample, with openTSNE, and keeps it steady from one model to the next."""

from dataclasses import fields

import numpy as np
import scipy.linalg

from hybridpca.core.model import Model
from hybridpca.core.rows import Array
from hybridpca.core.sample import Sample
from hybridpca.core.spec import PCASpec
from hybridpca.core.tsne_map import MapModel

_PERPLEXITY = 30
# The root mean square distance from the centre: about what t-SNE itself gives a full sample.
_RADIUS = 40
# (steps, exaggeration) of each phase. Exaggeration gathers each cluster in one place, but moves the most.
_FROM_SCRATCH = (250, 12), (500, 1)
_FROM_PREVIOUS = (50, 3), (200, 1)


def with_map(model: Model, spec: PCASpec, previous: Model | None, *samples: Sample) -> MapModel:
    rows = spec.sampling(len(model.mean)).rows(*samples)
    anchors = model.reduce(rows, statistics=False).components.astype(np.float64)
    if isinstance(previous, MapModel):
        start = previous.reduce(rows, statistics=False).components.astype(np.float64)
        # A map of far fewer rows gives the orientation, but no layout to build on.
        schedule = _FROM_PREVIOUS if 4 * len(previous.anchors) > len(rows) else _FROM_SCRATCH
        positions = _framed(_embed(anchors, start, schedule, spec.seed))
        positions = positions @ scipy.linalg.orthogonal_procrustes(positions, start)[0]
    else:
        leading = np.column_stack([anchors, np.zeros(len(rows))])[:, :2]
        positions = _framed(_embed(anchors, 1e-4 / _RADIUS * _framed(leading), _FROM_SCRATCH, spec.seed))
    pca = {field.name: getattr(model, field.name) for field in fields(model) if field.init}
    return MapModel(**pca, anchors=anchors, positions=positions)


def _embed(points: Array, start: Array, schedule: tuple[tuple[int, int], ...], seed: int) -> Array:
    from openTSNE import TSNEEmbedding
    from openTSNE.affinity import PerplexityBasedNN

    perplexity = min(_PERPLEXITY, (len(points) - 1) // 3)
    if perplexity < 1 or not points.any():
        return start
    affinities = PerplexityBasedNN(points / np.abs(points).max(), perplexity, method="exact", random_state=seed)
    # Rows that start at one point would never part.
    start = start + np.random.default_rng(seed).normal(0, 1e-2 * start.std() or 1e-4, start.shape)
    embedding = TSNEEmbedding(start, affinities, negative_gradient_method="bh", random_state=seed)
    for steps, exaggeration in schedule:
        embedding.optimize(steps, exaggeration=exaggeration, inplace=True)
    return np.array(embedding)


def _framed(positions: Array) -> Array:
    """Centred and of one size. Left alone, a map that is refined again and again keeps growing."""
    centred = positions - positions.mean(axis=0)
    return np.asarray(centred * _RADIUS / (np.sqrt(np.vecdot(centred, centred).mean()) or 1))
