"""The few things that a job asks of its workers, and workers that are just this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hybridpca.cluster.memory import Room, machine_room
from hybridpca.core.solve import whole_covariance
from hybridpca.core.tiling import Tiling
from hybridpca.errors import SettingError, require_count

# A value that stays with the workers: a Dask future, or in this process the value itself.
type Ref = Any


class Resident(Protocol):
    """An object that lives on one worker."""

    def call(self, method: str, *args: object) -> Any:
        """Does not wait behind the worker's tasks."""

    def submit(self, method: str, *args: object) -> Ref:
        """As a task, whose result stays with the workers."""


class Workers(Protocol):
    hosts: list[str]  # one entry for each worker
    room: Room
    inline: bool  # whether tasks run during `submit`

    def put(self, value: object, worker: int) -> Ref: ...

    def submit(self, task: Callable[..., object], *args: object, worker: int) -> Ref:
        """Run `task` on that worker. Refs among `args` arrive as their values."""

    def wait(self, ref: Ref) -> None:
        """Return when the task is done, or raise what it raised."""

    def fetch(self, ref: Ref) -> Any: ...

    def on_covariance(
        self, task: Callable[..., Any], tiles: Sequence[Ref], tiling: Tiling, *refs: Ref, worker: int
    ) -> Any:
        """`task` of the covariance that has these tiles, and of the `refs`. With one tile, it runs on `worker`."""

    def settle(self, make: Callable[[], object], worker: int) -> Resident: ...

    def newcomers(self) -> bool:
        """Whether workers have joined the cluster. Raises if one has gone."""

    def close(self) -> None: ...


def on_whole(task: Callable[..., Any], summary: Any, *others: object) -> Any:
    return task(whole_covariance(summary), *others)


class _LocalResident:
    def __init__(self, resident: object) -> None:
        self._resident = resident

    def call(self, method: str, *args: object) -> Any:
        return getattr(self._resident, method)(*args)

    submit = call


class LocalWorkers:
    inline = True

    def __init__(self) -> None:
        self.hosts = ["local"]
        self.room = machine_room()

    def put(self, value: object, worker: int) -> Ref:
        return value

    def submit(self, task: Callable[..., object], *args: object, worker: int) -> Ref:
        return task(*args)

    def wait(self, ref: Ref) -> None:
        pass

    def fetch(self, ref: Ref) -> Any:
        return ref

    def on_covariance(
        self, task: Callable[..., Any], tiles: Sequence[Ref], tiling: Tiling, *refs: Ref, worker: int
    ) -> Any:
        if len(tiles) == 1:
            return on_whole(task, tiles[0], *refs)
        from hybridpca.cluster.covariance import on_tiles, opaque

        return on_tiles(
            task, tiles, tiling, list(map(opaque, refs)), lambda lazy: lazy.compute(scheduler="synchronous")
        )

    def settle(self, make: Callable[[], object], worker: int) -> Resident:
        return _LocalResident(make())

    def newcomers(self) -> bool:
        return False

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class ClusterSpec:
    """A client, a scheduler's address, or else an embedded cluster of `workers`: one a core, or 0 for no Dask."""

    client: Any = None
    scheduler: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if len(given) > 1:
            raise SettingError(
                f"Both {given[0]} and {given[1]} were given, but a job runs on one cluster, with all its "
                "workers. Give only one of them."
            )
        if "@" in str(self.scheduler):
            raise SettingError("The scheduler's address has a login, which Dask does not take. Use TLS instead.")
        if self.workers is not None:
            require_count("workers", self.workers, least=0)

    def open(self, yielding: bool = False) -> Workers:
        """If `yielding`, the tasks of an embedded cluster give way to the rest of this process."""
        if self.workers == 0:
            return LocalWorkers()
        from hybridpca.cluster.dask_workers import DaskWorkers

        return DaskWorkers(self, yielding)
