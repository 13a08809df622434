"""Brings an earlier model back, and holds the store at it."""

from dataclasses import replace

from hybridpca.core.model import Model
from hybridpca.errors import SettingError, SnapshotError, require_count
from hybridpca.store.folder import Location, StorageOptions, reaching
from hybridpca.store.pins import Pin, read_pins, ring, write_pins
from hybridpca.store.snapshots import Store, now


def roll_back(
    url: Location, to: int, *, key: object = None, redis: str | None = None, storage_options: StorageOptions = None
) -> Model:
    """Publish version `to` again as a new version, which stays the store's model until `release_pin`."""
    require_count("to", to)
    root = Store(url, storage_options, redis=redis)
    store = root.of_key(key)
    model = store.read(to).model
    with reaching(url, SnapshotError):
        pins = read_pins(store.folder)
        if store.pinned() is None:
            # Or a job could publish a higher version in between, from which consumers would not go back.
            write_pins(store.folder, [*pins, Pin(store.latest(), f"{now()}Z")])
        version = store.publish(model, copy_of=to).version
        _announce(root, store, [*_ended(pins), Pin(version, f"{now()}Z")])
    return replace(model, version=version)


def release_pin(
    url: Location, *, key: object = None, redis: str | None = None, storage_options: StorageOptions = None
) -> Model:
    """End a rollback. Returns the newest model, which takes over."""
    root = Store(url, storage_options, redis=redis)
    store = root.of_key(key)
    with reaching(url, SnapshotError):
        if not (pins := read_pins(store.folder)):
            raise SettingError(f"{store.folder.label} has no rollback to release. Check the address, or give --key.")
        _announce(root, store, _ended(pins))
    return store.read().model


def _ended(pins: list[Pin]) -> list[Pin]:
    return [pin._replace(until=pin.until or f"{now()}Z") for pin in pins]


def _announce(root: Store, store: Store, pins: list[Pin]) -> None:
    write_pins(store.folder, pins)
    store.point_to_current(store.latest(), store.pinned())
    ring(root.folder)
    if store.mirror is not None:
        store.mirror.offer(store.read())
        store.mirror.settle()
