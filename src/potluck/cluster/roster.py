"""What a node remembers of other members while they are away, and when it can forget an unload."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from potluck.cluster.state import Cluster, Deployment, Member, ModelRef, Version

_DAY_S = 86_400
_REMEMBERED_DAYS = 90
MAX_ABSENT = 256
# An unload is kept for this many of the longest gaps between a member's reports.
_QUIET_PERIODS = 3


class StoredCopy(Struct, frozen=True):
    """A model in another member's store. This and the next two are a stored format."""

    model: ModelRef
    quant: str
    added_at: float  # It tells this copy from one that the member pulls later.
    removed: bool = False  # A user removed the model while the member was away.


class KnownMember(Struct, frozen=True):
    """Another member, as of its last report."""

    name: str
    day: int  # Since 1970.
    copies: tuple[StoredCopy, ...] = ()
    # The keys of the models that it may take to be loaded, or whose unloads it keeps for another.
    loads: frozenset[str] = frozenset()
    cards: tuple[tuple[str, str], ...] = ()  # As in `Member`.
    rings: frozenset[str] = frozenset()  # If it has cards: the keys of the models that it ran.
    paused_until: float | None = 0.0  # When it next offers a device. None if that is open.

    def has(self, keys: Collection[str], *, in_ring: bool) -> bool:
        """Whether it left with a stage of one of these models, or else if that will do, a copy."""
        stored = () if in_ring else (copy.model.key for copy in self.copies if not copy.removed)
        return any(key in keys for key in (*self.rings, *stored))


class StoredRoster(Struct, frozen=True):
    """What a restart must not lose of a `Roster`, and of the unloads that were dropped."""

    members: Mapping[str, KnownMember] = {}
    floor: int = 0


class Roster:
    """The other members that this node has met, by id, with the models that they store.

    A removal that a member has missed is repeated in this node's reports, until that member's own
    report no longer has the copy. `members` is replaced on each change, and never altered.
    """

    def __init__(self, members: Mapping[str, KnownMember]) -> None:
        self.members = members

    def note(self, report: Member, cluster: Cluster, unix_time: float) -> None:
        old = self.members.get(report.id)
        removed = set(_removals([old] if old else []))
        copies = tuple(
            StoredCopy(h.model, h.quant, h.added_at, (h.model.key, h.added_at) in removed)
            for h in report.holdings
            if h.stored
        )
        loads = _loads([*report.deployments, *cluster.deployments.values()]) | {*report.awaited}
        rings = frozenset(
            deployment.model.key
            for deployment in report.deployments
            if report.cards and any(report.id in p.nodes for p in deployment.placements)
        )
        ends = (pause.until for pause in report.pauses.values() if pause.until)
        waking = report.cards, rings, 0.0 if report.offered else min(ends, default=None)
        new = KnownMember(report.name, day_of(unix_time), copies, loads, *waking)
        if new != old:
            self.members = {**self.members, report.id: new}

    def note_loads(self, cluster: Cluster) -> None:
        """A member may learn of a load, and leave before its next report."""
        loads = _loads(cluster.deployments.values())
        self.members = {
            id: replace(known, loads=known.loads | loads) if id in cluster.members else known
            for id, known in self.members.items()
        }

    def loads_of(self, ids: Iterable[str]) -> set[str]:
        return {key for id in ids for key in self.members[id].loads}

    def absent(self, cluster: Cluster) -> list[str]:
        return [id for id in self.members if id not in cluster.members]

    def wakeable(self, cluster: Cluster, unix_time: float) -> dict[str, KnownMember]:
        """The absent members that allow it, unless they are paused."""
        absent = ((id, self.members[id]) for id in self.absent(cluster))
        return {
            id: known
            for id, known in absent
            if known.cards and known.paused_until is not None and known.paused_until <= unix_time
        }

    def absent_copies(self, cluster: Cluster) -> Iterator[tuple[str, StoredCopy]]:
        """Each with its member's name, and without those that wait to be removed."""
        for known in map(self.members.__getitem__, self.absent(cluster)):
            yield from ((known.name, copy) for copy in known.copies if not copy.removed)

    def removals(self) -> tuple[tuple[str, float], ...]:
        return tuple(_removals(self.members.values()))

    def mark(self, ids: Iterable[str], keys: Collection[str], *, removed: bool) -> None:
        """Has those members remove their copies of these models, or keep them after all."""
        for id in ids:
            copies = tuple(
                replace(copy, removed=removed) if copy.model.key in keys else copy
                for copy in self.members[id].copies
            )
            self.members = {**self.members, id: replace(self.members[id], copies=copies)}

    def expire(self, cluster: Cluster, unix_time: float) -> None:
        absent = sorted(self.absent(cluster), key=lambda id: -self.members[id].day)
        oldest = day_of(unix_time) - _REMEMBERED_DAYS
        if gone := {*absent[MAX_ABSENT:], *(id for id in absent if self.members[id].day < oldest)}:
            self.members = {id: known for id, known in self.members.items() if id not in gone}


def day_of(unix_time: float) -> int:
    return int(unix_time // _DAY_S)


def _loads(deployments: Iterable[Deployment]) -> frozenset[str]:
    return frozenset(deployment.model.key for deployment in deployments if deployment.wanted)


def _removals(members: Iterable[KnownMember]) -> Iterator[tuple[str, float]]:
    return ((c.model.key, c.added_at) for known in members for c in known.copies if c.removed)


class UnloadExpiry:
    """Drops an unloaded model's deployment once no member could bring the earlier load back.

    That is when, for a while, the roster has had no member that may take the model to be loaded.
    Others drop it a little later, so until then their copies of it are dropped again.
    """

    def __init__(self) -> None:
        self._due_at: dict[tuple[str, Version], float] = {}
        self._dropped: set[tuple[str, Version]] = set()

    def pruned(self, cluster: Cluster, roster: Roster, now: float, *, hold: bool) -> Cluster:
        """With `hold`, the wait starts again."""
        unloads = {(key, d.version) for key, d in cluster.deployments.items() if not d.wanted}
        if not (unloads or self._dropped):
            return cluster
        reported = (d for member in cluster.members.values() for d in member.deployments)
        wanted = roster.loads_of(roster.members)
        later = now + _QUIET_PERIODS * cluster.quiet_s
        self._due_at = {
            unload: later if hold or unload[0] in wanted else self._due_at.get(unload, later)
            for unload in unloads
        }
        self._dropped &= {(d.model.key, d.version) for d in reported if d.model.key not in wanted}
        self._dropped |= {unload for unload, at in self._due_at.items() if at <= now}
        kept = {k: d for k, d in cluster.deployments.items() if (k, d.version) not in self._dropped}
        if len(kept) == len(cluster.deployments):
            return cluster
        floor = max(cluster.floor, *(version[0] + 1 for _, version in self._dropped))
        return Cluster(cluster.members, kept, floor)
