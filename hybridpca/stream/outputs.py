"""What comes out of a live job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from hybridpca.stream.incidents import Event

type Channel = Literal["models", "scores", "late", "rejected", "events"]


class Outputs(Protocol):
    def wanted(self, channel: Channel) -> bool: ...

    def send(self, channel: Channel, item: object) -> None: ...

    def prepare_event(self, event: Event) -> Callable[[], None]:
        """Called as the event is raised. The result sends it, behind the scores of the rows before."""


@dataclass
class Counts:
    rows: int = 0
    late: int = 0
    rejected: int = 0
    models: int = 0
    # From a followed source: dead letters, and messages without a value.
    refused: int = 0
    empty: int = 0
