"""The streams that come out of a `windowed_pca` node."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from hybridpca.stream import loops
from hybridpca.stream.incidents import Event
from hybridpca.stream.outputs import Channel


class NodeOutputs:
    """One item at a time. It holds the node weakly, so that a dropped node stops its job."""

    def __init__(self, node: Any, report: Callable[[Exception], None]) -> None:
        self.queues = loops.Queues(report)
        streams = {name: node if name == "models" else getattr(node, name) for name in get_args(Channel.__value__)}
        self._streams = weakref.WeakValueDictionary(streams)
        self._lock = threading.RLock()

    def wanted(self, channel: Channel) -> bool:
        return len(self._streams[channel].downstreams) > 0

    def send(self, channel: Channel, item: object) -> None:
        stream = self._streams[channel]
        with self._lock:
            if stream.loop is not None:
                self.queues.watch(loops.descendants(stream))
            loops.emit_and_wait(stream, item)

    def prepare_event(self, event: Event) -> Callable[[], None]:
        return partial(self.send, "events", event)
