"""What members tell each other, and what one node makes of it.

Each member reports on itself alone, and repeats every order that it knows. An order says what
should run for one model; of two for the same model the higher stamp wins, so members that have
heard the same reports agree whatever the order of arrival.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.hardware import Device, Link
from potluck.core.plan import LoadOptions, Plan
from potluck.core.progress import Progress
from potluck.core.timing import RingCost
from potluck.core.views import State


class ModelRef(Struct, frozen=True):
    key: str  # The same on every node for one revision and quantisation.
    name: str


class Placement(Struct, frozen=True):
    id: str  # Never reused, so a message from an earlier placement finds no stage.
    plan: Plan
    incarnations: tuple[str, ...]  # Of each stage's node, when this was planned.
    names: tuple[str, ...]  # Their names, to tell users which one has gone.
    cost: RingCost


class Order(Struct, frozen=True):
    model: ModelRef
    stamp: tuple[int, str]  # A counter, then the id of the node that wrote it.
    options: LoadOptions
    placements: tuple[Placement, ...] = ()  # None once unloaded; the order keeps its context.
    pinned: bool = False
    draft: ModelRef | None = None
    among: tuple[str, ...] = ()  # The members that the plan could choose from.


class StageReport(Struct, frozen=True):
    placement: str
    index: int
    state: State
    progress: Progress | None = None
    failure: Failure | None = None
    requests: dict[str, int] = {}  # On a head: how many each node has sent it and not seen end.
    idle_s: float = 0.0


class Holding(Struct, frozen=True):
    """A model in a member's store."""

    model: ModelRef
    architecture: str
    quant: str
    revision: str
    total_bytes: int
    held_bytes: int
    added_at: float


class Cores(Struct, frozen=True):
    """Enough to tell when two nodes' CPU stages would compete."""

    host: str
    allowed: tuple[int, ...]
    threads: int


class Member(Struct, frozen=True):
    id: str
    name: str
    incarnation: str  # New each time its process starts.
    started_at: float
    serial: int  # Rises with each report.
    devices: tuple[Device, ...]
    memory: dict[str, int]  # What its stages may take from each pool, running ones included.
    cores: Cores
    links: dict[str, Link]
    stages: tuple[StageReport, ...]
    holdings: tuple[Holding, ...]
    orders: tuple[Order, ...]


@dataclass(frozen=True)
class Cluster:
    members: Mapping[str, Member] = field(default_factory=dict)
    orders: Mapping[str, Order] = field(default_factory=dict)  # By model key.

    def hearing(self, member: Member) -> "Cluster":
        known = self.members.get(member.id)
        if known and known.incarnation == member.incarnation and known.serial > member.serial:
            return self
        return replace(self.ordering(member.orders), members={**self.members, member.id: member})

    def ordering(self, orders: Iterable[Order]) -> "Cluster":
        merged = dict(self.orders)
        for order in orders:
            known = merged.get(order.model.key)
            if known is None or order.stamp > known.stamp:
                merged[order.model.key] = order
        return replace(self, orders=merged)

    def keeping(self, ids: Iterable[str]) -> "Cluster":
        return replace(self, members={id: self.members[id] for id in ids if id in self.members})

    @property
    def coordinator(self) -> str:
        """The member that writes orders: the longest running, so a newcomer changes nothing."""
        return min(self.members.values(), key=lambda member: (member.started_at, member.id)).id

    def next_stamp(self, writer: str) -> tuple[int, str]:
        return max((order.stamp[0] for order in self.orders.values()), default=0) + 1, writer

    def placements(self) -> Iterator[tuple[Order, Placement]]:
        for order in self.orders.values():
            for placement in order.placements:
                yield order, placement

    def names(self) -> dict[str, str]:
        """A distinct name for each member, by id."""
        counts = Counter(member.name for member in self.members.values())
        return {
            member.id: member.name if counts[member.name] == 1 else f"{member.name}-{member.id[:4]}"
            for member in self.members.values()
        }
