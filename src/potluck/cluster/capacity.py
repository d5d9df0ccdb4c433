"""The memory that is left for another model, and which models could give theirs up."""

from collections import Counter
from collections.abc import Collection, Mapping

from potluck.cluster.health import alive, reports, state_of
from potluck.cluster.state import Cluster, Deployment, Member
from potluck.core.hardware import RAM, Correction, Disk, Links, Machine
from potluck.core.plan import Plan, Presence, memory_by_pool

# A model that has only just loaded is about to get the request that loaded it.
_MIN_IDLE_S = 2.0


def taken(cluster: Cluster, ignoring: Collection[str] = ()) -> Counter[tuple[str, str]]:
    """Bytes promised to stages and workers, by node and pool, but for those models and jobs."""
    total: Counter[tuple[str, str]] = Counter()
    for deployment in cluster.deployments.values():
        if deployment.model.key not in ignoring:
            total.update(memory_by_pool(each.plan for each in alive(cluster, deployment)))
    for member in cluster.members.values():
        for job, memory in member.reserved.items():
            if job not in ignoring:
                total.update({(member.id, pool): n for pool, n in memory.items()})
    return total


def machines(
    cluster: Cluster,
    ignoring: Collection[str] = (),
    corrections: Mapping[str, Correction] = {},
    disks: Mapping[str, Disk] = {},
) -> list[Machine]:
    """A pool may be below zero, so that advice on what to add counts from there."""
    names, used = cluster.names(), taken(cluster, ignoring)
    used.update({(member.id, RAM): member.lacking_bytes for member in cluster.members.values()})
    return [
        Machine(
            member.id,
            names[member.id],
            member.offered,
            {pool: size - used[member.id, pool] for pool, size in member.memory.items()},
            _cores(cluster, member),
            corrections.get(member.id, Correction()),
            disks.get(member.id),
        )
        for member in cluster.members.values()
        if member.is_usable
    ]


def links(cluster: Cluster) -> Links:
    """Those that both ends report. A member reports a link once it has the peer's report."""
    return {
        (member.id, peer): link
        for member in cluster.members.values()
        for peer, link in member.links.items()
        if peer in cluster.members and member.id in cluster.members[peer].links
    }


def presence(cluster: Cluster, key: str, plan: Plan | None) -> Presence:
    """What is in place of a model: its layers on disk, and stages that `plan`'s kind can use."""
    members, deployment = cluster.members.values(), cluster.deployments.get(key)
    hot = tuple(
        spec.stage
        for member in members
        for spec in member.hot
        if plan
        and (spec.model, spec.context, spec.kv_type) == (key, plan.context, plan.kv_type)
        and spec.batch_rows == plan.batch_rows
    )
    busy = (
        [stage for p in alive(cluster, deployment) for stage in p.plan.stages] if deployment else []
    )
    stored = {
        member.id: frozenset(holding.layers)
        for member in members
        for holding in member.holdings
        if holding.model.key == key
    }
    return Presence(tuple(stage for stage in hot if stage not in busy), stored)


def unpinned(cluster: Cluster) -> list[Deployment]:
    """Models that hold memory only because a request once asked for them."""
    return [o for o in cluster.deployments.values() if not o.pinned and alive(cluster, o)]


def evictable(cluster: Cluster) -> list[Deployment]:
    """Those of them that nobody is using, longest idle first."""
    idle = [(idle_s(cluster, deployment), deployment) for deployment in unpinned(cluster)]
    idle.sort(key=lambda entry: -entry[0])
    return [deployment for seconds, deployment in idle if seconds >= _MIN_IDLE_S]


def idle_s(cluster: Cluster, deployment: Deployment) -> float:
    heads = [
        reports(cluster, placement)[-1] if state_of(cluster, placement) == "ready" else None
        for placement in alive(cluster, deployment)
    ]
    return min((head.idle_s if head and not head.requests else 0.0 for head in heads), default=0.0)


def is_in_use(cluster: Cluster, node: str, within_s: float) -> bool:
    """Whether a model with a stage on that node is loading, or had a request within that time."""
    return any(
        idle_s(cluster, deployment) < within_s
        for deployment in cluster.deployments.values()
        if any(node in placement.nodes for placement in alive(cluster, deployment))
    )


def _cores(cluster: Cluster, member: Member) -> str:
    """A label shared by members whose CPU stages would compete for the same cores."""

    def competes(other: Member) -> bool:
        mine, theirs = member.cores, other.cores
        crowded = mine.threads + theirs.threads > len({*mine.allowed, *theirs.allowed})
        return other is member or (mine.host == theirs.host and crowded)

    return min(other.id for other in cluster.members.values() if competes(other))
