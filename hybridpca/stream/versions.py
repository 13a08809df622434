"""Gives each model of a job the version that its scores will name."""

from dataclasses import replace

from hybridpca.core.model import Model
from hybridpca.store.snapshots import Store


class Versions:
    """With a store, versions are the store's, so a scored row always names a model that can be loaded."""

    def __init__(self, init: Model | None, store: Store | None = None) -> None:
        self.store = store
        self._init = init
        self._last = init.version if init else 0

    def publish(self, model: Model) -> Model:
        numbered = self.store.publish(model) if self.store else replace(model, version=self._last + 1)
        self._last = numbered.version
        return numbered

    def number(self, model: Model) -> Model:
        """A job's only model, which may be its starting model."""
        return self.adopt(model) if model is self._init else self.publish(model)

    def adopt(self, init: Model) -> Model:
        """The starting model, about to score rows."""
        return self.store.adopt(init) if self.store else init
