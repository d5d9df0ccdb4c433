"""What members tell each other, and what one node makes of it.

Each member reports on itself alone, and repeats every order that it knows. An order says what
should run for one model. Members that have heard the same reports agree on it, whatever the order
of arrival:

- A load or an unload takes a new stamp, and the higher stamp wins.
- Recovery changes an order's placements and keeps its stamp, so it never undoes what a user asked.
  Two such versions merge: a placement stays unless one side has seen it and has retired it. Both
  halves of a partition therefore keep theirs, and no answer is disturbed when they meet.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from msgspec import Struct, structs

from potluck.core.errors import Failure
from potluck.core.hardware import Device, Link
from potluck.core.plan import LoadOptions, Plan, StagePlan
from potluck.core.shape import KvType
from potluck.core.timing import Activity, RingCost
from potluck.core.views import Progress, State

_UNPACED_MEMBERS = 8
_PACE_S = 0.002  # For each further member.


class ModelRef(Struct, frozen=True):
    key: str  # The same on every node for one revision and quantisation.
    name: str


class Placement(Struct, frozen=True):
    id: str  # Never reused, so a message from an earlier placement finds no stage.
    plan: Plan
    incarnations: tuple[str, ...]  # Of each stage's node, when this was planned.
    names: tuple[str, ...]  # Their names, to tell users which one has gone.
    cost: RingCost
    among: tuple[str, ...]  # The incarnations that the plan could choose from.
    drafts: bool  # Whether its head has room for the order's draft model.
    origin: tuple[str, int] = ("", 0)  # Its writer's incarnation, and a count of that one's.
    recovered: bool = False  # It takes over from one that was lost.
    moved: bool = False  # It takes over from one that worked, as a better plan.
    crash_count: int = 0  # How many before it in a row failed by their own fault, without serving.

    @property
    def nodes(self) -> set[str]:
        return {stage.node for stage in self.plan.stages}


class Standby(Struct, frozen=True):
    """Plans that may soon be needed, the likeliest first. Nodes prepare their parts of them."""

    version: tuple[int, str] = (0, "")
    placements: tuple[Placement, ...] = ()


class Deployment(Struct, frozen=True):
    model: ModelRef
    version: tuple[int, str]  # A counter, then the id of the node that wrote it.
    options: LoadOptions
    wanted: bool = True  # False once unloaded; the order keeps its context.
    pinned: bool = False
    draft: ModelRef | None = None
    placements: tuple[Placement, ...] = ()
    seen: dict[str, int] = {}  # The last count of each writer that this version knows of.
    standby: Standby = Standby()

    def changing(
        self, writer: str, retire: Collection[str], add: Iterable[Placement]
    ) -> "Deployment":
        count = self.seen.get(writer, 0)
        placements = [p for p in self.placements if p.id not in retire]
        for placement in add:
            count += 1
            placements.append(structs.replace(placement, origin=(writer, count)))
        seen = self.seen | {writer: count} if count else self.seen
        return structs.replace(self, placements=_sorted(placements), seen=seen)

    def merged(self, other: "Deployment") -> "Deployment":
        if other.version != self.version or other == self:
            return other if other.version > self.version else self
        kept = {p.id: p for p in (*self._spared_by(other), *other._spared_by(self))}
        writers = sorted(self.seen.keys() | other.seen.keys())
        return structs.replace(
            self,
            placements=_sorted(kept.values()),
            seen={w: max(self.seen.get(w, 0), other.seen.get(w, 0)) for w in writers},
            standby=max(self.standby, other.standby, key=lambda standby: standby.version),
        )

    def _spared_by(self, other: "Deployment") -> Iterator[Placement]:
        theirs = {placement.id for placement in other.placements}
        for placement in self.placements:
            writer, count = placement.origin
            if placement.id in theirs or count > other.seen.get(writer, 0):
                yield placement


def _sorted(placements: Iterable[Placement]) -> tuple[Placement, ...]:
    return tuple(sorted(placements, key=lambda placement: placement.origin))


class StageSpec(Struct, frozen=True):
    """What is fixed when a stage's process starts. It can serve any placement with that role."""

    model: str
    stage: StagePlan
    context: int
    kv_type: KvType
    speculate: bool
    activations: str
    draft: str | None

    def matches(self, other: "StageSpec") -> bool:
        stage = structs.replace(other.stage, memory=self.stage.memory)
        return structs.replace(other, stage=stage) == self


class StageReport(Struct, frozen=True):
    placement: str
    index: int
    state: State
    progress: Progress | None = None
    failure: Failure | None = None
    requests: dict[str, int] = {}  # On a head: how many each node has sent it and not seen end.
    idle_s: float = 0.0
    activity: Activity = Activity()
    at_fault: bool = False  # The failure is its own, and not a lost node or another stage's.
    served: bool = False  # On a head: it has answered.
    steady: bool = False  # It has been ready for a while.


class Holding(Struct, frozen=True):
    """A model in a member's store."""

    model: ModelRef
    architecture: str
    quant: str
    revision: str
    total_bytes: int
    held_bytes: int
    added_at: float
    layers: tuple[int, ...] = ()  # Of a wanted model. Their number stands for the head's tensors.
    embeds: bool = False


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
    deployments: tuple[Deployment, ...]
    hot: tuple[StageSpec, ...] = ()  # Its stages' processes, those kept in reserve included.
    leaving: bool = False
    portable: bool = False  # It has a battery, and so a lid.
    stuck: dict[str, Failure] = {}  # On the coordinator: what it can't place, by model key.
    departures: dict[str, int] = {}  # How often it has seen each other member go.
    has_extra: bool = False  # The packages for training and evolution are installed.
    allows_code: bool = False  # It runs other members' task files.
    reserved: dict[str, dict[str, int]] = {}  # The part of `memory` that workers have, by job.


@dataclass(frozen=True)
class Cluster:
    members: Mapping[str, Member] = field(default_factory=dict)
    deployments: Mapping[str, Deployment] = field(default_factory=dict)  # By model key.

    def with_report(self, member: Member) -> "Cluster":
        known = self.members.get(member.id)
        if known and known.incarnation == member.incarnation and known.serial > member.serial:
            return self
        return replace(
            self.with_deployments(member.deployments), members={**self.members, member.id: member}
        )

    def with_deployments(self, orders: Iterable[Deployment]) -> "Cluster":
        merged = dict(self.deployments)
        for order in orders:
            known = merged.get(order.model.key)
            merged[order.model.key] = known.merged(order) if known else order
        return replace(self, deployments=merged)

    def keeping(self, ids: Collection[str]) -> "Cluster":
        return replace(self, members={id: m for id, m in self.members.items() if id in ids})

    def using(self, ids: Collection[str]) -> "Cluster":
        """To plan on those members alone, while what runs on the others still counts."""
        members = self.members.items()
        idle = {id: structs.replace(m, leaving=True) for id, m in members if id not in ids}
        return replace(self, members={**self.members, **idle})

    @property
    def coordinator(self) -> str:
        """The member that writes orders: the longest running, so a newcomer changes nothing."""
        return min(self.members.values(), key=lambda m: (m.leaving, m.started_at, m.id)).id

    @property
    def staying(self) -> tuple[str, ...]:
        """The incarnations of the members that plans may use."""
        return tuple(sorted(m.incarnation for m in self.members.values() if not m.leaving))

    @property
    def pace_s(self) -> float:
        """How long to gather news before telling it or acting on it.

        Each costs time in proportion to the members, and so does the rate at which news comes.
        """
        return max(0, len(self.members) - _UNPACED_MEMBERS) * _PACE_S

    def next_version(self, writer: str) -> tuple[int, str]:
        return max((order.version[0] for order in self.deployments.values()), default=0) + 1, writer

    def placements(self) -> Iterator[tuple[Deployment, Placement]]:
        for order in self.deployments.values():
            for placement in order.placements:
                yield order, placement

    def names(self) -> dict[str, str]:
        """A distinct name for each member, by id."""
        counts = Counter(member.name for member in self.members.values())
        return {
            member.id: member.name if counts[member.name] == 1 else f"{member.name}-{member.id[:4]}"
            for member in self.members.values()
        }
