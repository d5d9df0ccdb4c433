"""The reports that members publish, and the state of the cluster that a node builds from them.

Each member reports on itself alone, and repeats every deployment that it knows. A deployment says
what should run for one model. Members that have received the same reports agree on it, whatever
the order of arrival:

- A load or an unload takes a new version, and the higher version wins.
- Recovery changes a deployment's placements and keeps its version, so it never undoes what a user
  asked. Two copies with one version merge by version vector: a placement stays unless one side
  has seen it and has retired it. Both halves of a partition therefore keep theirs, and no request
  is disturbed when they meet.
"""

import hashlib
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from msgspec import Struct, structs

from potluck.core.errors import Failure
from potluck.core.hardware import CPU, Correction, Device, Link
from potluck.core.pauses import Pause
from potluck.core.plan import LoadOptions, Plan, StagePlan
from potluck.core.shape import KvType
from potluck.core.timing import Activity, RingCost
from potluck.core.views import Progress, State

_UNPACED_MEMBERS = 8  # Up to this many members, every report is sent and acted on at once.
_PACE_S = 0.002  # Each further member adds this much delay, which makes 0.5 s at 256 members.
# A report takes time from the stages of every node, so one without a change is sent only this
# often. The second figure keeps what a node receives of them to four a second, at any size.
_QUIET_S = 4.5
_QUIET_PER_MEMBER_S = 0.25

Version = tuple[int, str]  # A counter, then the id of the node that wrote it, which breaks ties.


class ModelRef(Struct, frozen=True):
    """Names a model across the cluster."""

    key: str  # The same on every node for one revision and quantisation.
    name: str


class BeforePause(Struct, frozen=True):
    """What is kept of a placement that a pause ended, to bring it back."""

    plan: Plan
    among: tuple[str, ...]
    drafts: bool
    recovered: bool


class Placement(Struct, frozen=True):
    """One ring of stages for a model: a plan, tied to its nodes' present incarnations."""

    id: str  # Empty until it is deployed. Never reused, so a late message finds no stage.
    plan: Plan
    incarnations: tuple[str, ...]  # Of each stage's node, when this was planned.
    names: tuple[str, ...]  # Their names, to tell users which one has gone.
    cost: RingCost
    among: tuple[str, ...]  # The incarnations that the plan could choose from.
    drafts: bool  # Whether its head has room for the deployment's draft model.
    origin: tuple[str, int] = ("", 0)  # Its writer's incarnation, and that writer's count.
    recovered: bool = False  # It takes over from one that was lost.
    moved: bool = False  # It takes over from one that worked, as a better plan.
    crash_count: int = 0  # How many before it in a row failed by their own fault, without serving.
    full_disks: tuple[str, ...] = ()  # The nodes whose disks have failed one of those.
    corrections: dict[str, Correction] = {}  # By node: what its memory was planned with.
    shrunk: bool = False  # Its automatic context was shortened to make room for another model.
    sends_states: bool = False  # Its drafter reads hidden states from every stage.
    before_pause: BeforePause | None = None

    @property
    def nodes(self) -> set[str]:
        return {stage.node for stage in self.plan.stages}


class Standby(Struct, frozen=True):
    """Plans that may soon be needed, the likeliest first. Nodes prepare their parts of them."""

    version: Version = (0, "")
    placements: tuple[Placement, ...] = ()
    succeeds: str = ""  # The id of a placement that the first is to take over from, once loaded.


class Deployment(Struct, frozen=True):
    """What should run for one model. The module says how copies of it are merged."""

    model: ModelRef
    version: Version
    options: LoadOptions
    wanted: bool = True  # False once it is unloaded. It stays a while, to outrank older loads.
    pinned: bool = False  # A user loaded it, so it is never evicted.
    draft: ModelRef | None = None
    placements: tuple[Placement, ...] = ()
    seen: dict[str, int] = {}  # The version vector: the last count seen of each writer.
    standby: Standby = Standby()

    def with_placements(
        self, writer: str, retire: Collection[str], add: Iterable[Placement]
    ) -> "Deployment":
        """A writer never repeats a count within a version, so the new ids are unique."""
        count = self.seen.get(writer, 0)
        placements = [p for p in self.placements if p.id not in retire]
        for placement in add:
            count += 1
            identity = f"{self.model.key} {self.version} {writer} {count}"
            id = hashlib.sha256(identity.encode()).hexdigest()[:12]
            placements.append(structs.replace(placement, id=id, origin=(writer, count)))
        seen = self.seen | {writer: count} if count else self.seen
        return structs.replace(self, placements=_sorted(placements), seen=seen)

    def merged(self, other: "Deployment") -> "Deployment":
        if other.version != self.version or other == self:
            return other if other.version > self.version else self
        kept = {p.id: p for p in (*self._not_retired_by(other), *other._not_retired_by(self))}
        writers = sorted(self.seen.keys() | other.seen.keys())
        return structs.replace(
            self,
            placements=_sorted(kept.values()),
            seen={w: max(self.seen.get(w, 0), other.seen.get(w, 0)) for w in writers},
            standby=max(self.standby, other.standby, key=lambda standby: standby.version),
        )

    def _not_retired_by(self, other: "Deployment") -> Iterator[Placement]:
        theirs = {placement.id for placement in other.placements}
        for placement in self.placements:
            writer, count = placement.origin
            if placement.id in theirs or count > other.seen.get(writer, 0):
                yield placement


def _sorted(placements: Iterable[Placement]) -> tuple[Placement, ...]:
    return tuple(sorted(placements, key=lambda placement: placement.origin))


class StageSpec(Struct, frozen=True):
    """What is fixed when a stage's process starts. It can serve any placement with that spec."""

    model: str
    stage: StagePlan
    context: int
    kv_type: KvType
    speculate: bool
    activations: str
    draft: str | None
    batch_rows: int

    def matches(self, other: "StageSpec") -> bool:
        stage = structs.replace(other.stage, memory=self.stage.memory)
        return structs.replace(other, stage=stage) == self


class StageReport(Struct, frozen=True):
    """How one stage of a placement is doing, as its node reports it."""

    placement: str
    index: int
    state: State
    progress: Progress | None = None
    failure: Failure | None = None
    requests: dict[str, int] = {}  # On a head: how many each node has sent it and not seen end.
    idle_s: float = 0.0
    activity: Activity = Activity()
    at_fault: bool = False  # The failure is its own, and not a lost node or another stage's.
    served: bool = False  # On a head: it has produced a token.
    steady: bool = False  # It has been ready for a while.
    excess: dict[str, int] = {}  # By pool: it didn't load, since it needs this more than planned.
    dropped_draft: bool = False  # On a head: its draft model turned out not to work.
    measured: RingCost | None = None  # On a head: its ring's real times, once it knows them.


class Holding(Struct, frozen=True):
    """A model in a member's store."""

    model: ModelRef
    architecture: str
    quant: str
    revision: str
    total_bytes: int
    held_bytes: int
    added_at: float
    layers: tuple[int, ...] = ()  # For a wanted model. The index past the last means the head's.
    embeds: bool = False
    projector: str | None = None  # Its key.
    in_place: bool = False  # The member has the folder, so it knows what is beside the model.
    found: bool = False  # It is in a folder that the member scans.
    stored: bool = True  # It was pulled or loaded there, so `rm` has something to remove.


class Cores(Struct, frozen=True):
    """Enough to tell when two nodes' CPU stages would compete."""

    host: str
    allowed: tuple[int, ...]
    threads: int


class Member(Struct, frozen=True):
    """A node's report on itself. Its host describes it, and the control loop adds the rest."""

    id: str
    name: str
    incarnation: str  # New each time its process starts.
    started_at: float
    devices: tuple[Device, ...]
    memory: dict[str, int]  # What its stages may take from each pool, running ones included.
    cores: Cores
    holdings: tuple[Holding, ...] = ()
    portable: bool = False  # It has a battery, so it is likelier to sleep or to be carried away.
    has_extra: bool = False  # The packages for training and evolution are installed.
    allows_code: bool = False  # It runs other members' task files.
    reserved: dict[str, dict[str, int]] = {}  # The part of `memory` that workers have, by job.
    own_bytes: int = 0  # RAM that is kept for its own process and its helpers, beside `memory`.
    resident_bytes: int = 0  # The RAM that all of its processes hold, as measured.
    lacking_bytes: int = 0  # The RAM that it would have to gain before `memory` had any.
    disk_bytes: int = sys.maxsize  # The room in its store.
    store_bytes: int = 0  # What its store takes.
    cache_bytes: int = 0  # What its saved prefix caches take.
    version: str = ""  # Of Potluck.
    pauses: dict[str, Pause] = {}  # By device.
    cards: tuple[tuple[str, str], ...] = ()  # If it may be woken: each MAC address and its network.
    # The control loop fills these in.
    serial: int = 0  # Rises with each report.
    links: dict[str, Link] = {}
    stages: tuple[StageReport, ...] = ()
    hot: tuple[StageSpec, ...] = ()  # Its stages' running processes, standbys included.
    deployments: tuple[Deployment, ...] = ()
    leaving: bool = False
    stuck: dict[str, Failure] = {}  # On the coordinator: what it can't place, by model key.
    departures: dict[str, int] = {}  # How often it has seen each other member go.
    removals: tuple[tuple[str, float], ...] = ()  # Copies to delete: a key, and when it was added.
    awaited: tuple[str, ...] = ()  # The keys of models that an absent member may take to be loaded.
    floor: int = 0  # As in `Cluster`.
    loading: tuple[StageSpec, ...] = ()  # Those of `hot` that can't serve yet.
    vacated: tuple[str, ...] = ()  # The paused devices that no longer wait for their stages' move.

    @property
    def offered(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.name not in self.pauses)

    @property
    def is_usable(self) -> bool:
        return not self.leaving and (not self.pauses or bool(self.offered))

    def is_paused(self, stage: StagePlan) -> bool:
        return bool(self.pauses) and not devices_of(stage).isdisjoint(self.pauses)


def devices_of(stage: StagePlan) -> set[str]:
    experts = CPU if stage.experts_in_ram else None
    return {name for name in (stage.device, stage.prompt_gpu, stage.draft_device, experts) if name}


@dataclass(frozen=True)
class Cluster:
    """One node's view: the last report of each member in reach, and the merged deployments."""

    members: Mapping[str, Member] = field(default_factory=dict)
    deployments: Mapping[str, Deployment] = field(default_factory=dict)  # By model key.
    floor: int = 0  # Above the version of every unload that a member is known to have dropped.

    def with_report(self, member: Member) -> "Cluster":
        known = self.members.get(member.id)
        if known and known.incarnation == member.incarnation and known.serial > member.serial:
            return self
        return self.with_deployments(member.deployments).with_member(member)

    def with_member(self, member: Member) -> "Cluster":
        members = {**self.members, member.id: member}
        return Cluster(members, self.deployments, max(self.floor, member.floor))

    def with_deployments(self, deployments: Iterable[Deployment]) -> "Cluster":
        merged = dict(self.deployments)
        for deployment in deployments:
            known = merged.get(deployment.model.key)
            merged[deployment.model.key] = known.merged(deployment) if known else deployment
        return Cluster(self.members, merged, self.floor)

    def restricted_to(self, ids: Collection[str]) -> "Cluster":
        if all(id in ids for id in self.members):
            return self
        return replace(self, members={id: m for id, m in self.members.items() if id in ids})

    def planning_on(self, ids: Collection[str]) -> "Cluster":
        """To plan on those members alone, while what runs on the others still counts."""
        members = self.members.items()
        idle = {id: structs.replace(m, leaving=True) for id, m in members if id not in ids}
        return replace(self, members={**self.members, **idle})

    @cached_property
    def coordinator(self) -> str:
        """The member that places models: the longest running, so a newcomer changes nothing."""
        return min(self.members.values(), key=lambda m: (m.leaving, m.started_at, m.id)).id

    @cached_property
    def staying(self) -> tuple[str, ...]:
        """The incarnations of the members that plans may use, each with its paused devices."""
        usable = (member for member in self.members.values() if member.is_usable)
        return tuple(sorted(" ".join([m.incarnation, *m.pauses]) for m in usable))

    @cached_property
    def stage_reports(self) -> dict[tuple[str, int], StageReport]:
        """By placement id and position in the ring."""
        return {(r.placement, r.index): r for m in self.members.values() for r in m.stages}

    @cached_property
    def health(self) -> dict[str, tuple[State, Failure | None]]:
        """The `health` module's cache, by placement id. One step asks for each a dozen times."""
        return {}

    @property
    def pace_s(self) -> float:
        """How long to batch changes before publishing them, and reports before acting on them.

        Both cost time in proportion to the members, and the rate of changes grows with them too.
        """
        return max(0, len(self.members) - _UNPACED_MEMBERS) * _PACE_S

    @property
    def quiet_s(self) -> float:
        """The longest gap between a member's reports."""
        return max(_QUIET_S, len(self.members) * _QUIET_PER_MEMBER_S)

    def next_version(self, writer: str) -> Version:
        return max([1, self.floor, *(d.version[0] + 1 for d in self.deployments.values())]), writer

    def wanted(self, key: str) -> Deployment | None:
        deployment = self.deployments.get(key)
        return deployment if deployment and deployment.wanted else None

    def used_keys(self) -> set[str]:
        """Of the wanted models and their draft models."""
        wanted = (d for d in self.deployments.values() if d.wanted)
        return {model.key for d in wanted for model in (d.model, d.draft) if model}

    def placements(self) -> Iterator[tuple[Deployment, Placement]]:
        for deployment in self.deployments.values():
            for placement in deployment.placements:
                yield deployment, placement

    def names(self) -> dict[str, str]:
        """A distinct name for each member, by id."""
        names = {member.id: member.name for member in self.members.values()}
        if len(set(names.values())) == len(names):
            return names
        counts = Counter(names.values())
        return {id: name if counts[name] == 1 else f"{name}-{id[:4]}" for id, name in names.items()}
