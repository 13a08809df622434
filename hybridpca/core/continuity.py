"""How a model's components relate to those of the model before."""

import numpy as np

from hybridpca.core.model import Model
from hybridpca.core.rows import Array


def signed(components: Array, previous: Model | None) -> Array:
    """Each component points as its predecessor did, or else has its largest loading positive."""
    sizes = np.abs(components)
    # The first of the loadings that tie for largest: standardised pairs always tie, and rounding must not choose.
    largest = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-4)).argmax(axis=1)
    signs = np.sign(components[np.arange(len(components)), largest])
    if previous is not None:
        shared = min(len(components), previous.n_components)
        overlap = np.einsum("ij,ij->i", components[:shared], previous.components[:shared])
        signs[:shared] = np.where(np.abs(overlap) > 1e-6, np.sign(overlap), signs[:shared])
    return np.asarray(components * signs[:, None])


def drift(components: Array, variances: Array, previous: Model) -> float:
    """The largest principal angle between the two subspaces, in degrees. Components without variance do not count."""
    overlap = components[variances > 0] @ previous.components[previous.explained_variance > 0].T
    cosines = np.linalg.svd(overlap, compute_uv=False) if overlap.size else np.ones(1)
    return float(np.degrees(np.arccos(min(cosines.min(), 1))))


def alignment(components: Array, previous: Model) -> Array:
    """The rotation of the output that brings each column closest to the previous model's."""
    before = previous.rotation.T @ previous.components if previous.rotation.size else previous.components
    shared, overlap = min(len(components), len(before)), np.zeros((len(components),) * 2)
    overlap[:, :shared] = components @ before[:shared].T
    left, _, right = np.linalg.svd(overlap)
    return np.asarray(left @ right)
