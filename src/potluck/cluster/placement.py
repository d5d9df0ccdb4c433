"""Turning loads and unloads into deployments, by running the planner on the cluster as it is."""

import hashlib
from collections.abc import Collection

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from potluck import planner
from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, ModelRef, Placement, Version
from potluck.core import memory
from potluck.core.errors import BusyError, DoesNotFitError, ModelNotFoundError
from potluck.core.plan import Drafting, LoadOptions, Plan, Proposal
from potluck.core.shape import ModelShape
from potluck.planner.prediction import ring_cost


class ModelInfo(Struct, frozen=True):
    """A model, with what the planner needs to know of it."""

    model: ModelRef
    shape: ModelShape


class LoadRequest(Struct, frozen=True):
    """Asks the coordinator to place a model."""

    target: ModelInfo
    draft: ModelInfo | None
    options: LoadOptions
    pinned: bool  # From `potluck load`. Otherwise any running placement will do.


class Decision(Struct, frozen=True):
    """How a load request can be met."""

    proposal: Proposal
    draft: ModelRef | None
    evicted: frozenset[str]  # Keys of the other models that must go.


def load(cluster: Cluster, request: LoadRequest, writer: str) -> list[Deployment]:
    """The model's deployment first, then those that unload what it displaces."""
    if existing := satisfied(cluster, request):
        if request.pinned and not existing.pinned:
            return [replace(existing, pinned=True, version=cluster.next_version(writer))]
        return [existing]
    decision = decide(cluster, request)
    version, model = cluster.next_version(writer), request.target.model
    old = cluster.deployments.get(model.key)
    pinned = request.pinned or bool(old and old.pinned)
    placements = placements_of(cluster, request.target.shape, decision)
    deployment = Deployment(model, version, request.options, pinned=pinned, draft=decision.draft)
    deployment = deployment.with_placements(cluster.members[writer].incarnation, (), placements)
    return [deployment, *(unloading(cluster.deployments[key], version) for key in decision.evicted)]


def unload(cluster: Cluster, key: str, writer: str) -> Deployment:
    if key not in cluster.deployments:
        raise ModelNotFoundError("That model isn't loaded. `potluck status` shows what is.")
    return unloading(cluster.deployments[key], cluster.next_version(writer))


def satisfied(cluster: Cluster, request: LoadRequest) -> Deployment | None:
    """The model's present deployment, if planning again could only disturb it."""
    deployment = cluster.deployments.get(request.target.model.key)
    if deployment is None or not (alive := health.alive(cluster, deployment)):
        return None
    unchanged = (
        deployment.options == request.options
        and len(alive) == len(deployment.placements) == deployment.options.constraints.replicas
        and all(set(p.among) >= set(cluster.staying) and not p.recovered for p in alive)
    )
    return deployment if unchanged or not request.pinned else None


def decide(cluster: Cluster, request: LoadRequest) -> Decision:
    """Idle models that requests loaded make room, as few and as long idle as will do."""
    model = request.target.model
    # An earlier revision under the same name is replaced.
    own = {key for key, d in cluster.deployments.items() if d.model.name == model.name}
    own.add(model.key)
    idle = [deployment.model.key for deployment in capacity.evictable(cluster)]
    try:
        return plan_beside(cluster, request, own)
    except DoesNotFitError as error:
        does_not_fit = error
    if idle and (decision := _attempt(cluster, request, own | set(idle))):
        for key in reversed(idle):
            decision = _attempt(cluster, request, (decision.evicted | own) - {key}) or decision
        return decision
    in_use = capacity.unpinned(cluster)
    if in_use and _attempt(cluster, request, own | {deployment.model.key for deployment in in_use}):
        names = ", ".join(deployment.model.name for deployment in in_use)
        raise BusyError(f"{model.name} needs memory that {names} is using. Try again shortly.")
    others = [d.model.name for k, d in cluster.deployments.items() if k not in own and d.wanted]
    if others and _attempt(cluster, request, cluster.deployments.keys()):
        raise DoesNotFitError(
            f"{does_not_fit}\nOr make room with `potluck unload`: {', '.join(others)}."
        )
    jobs = sorted({job for member in cluster.members.values() for job in member.reserved})
    if jobs and _attempt(cluster, request, {*cluster.deployments, *jobs}):
        raise DoesNotFitError(
            f"{does_not_fit}\nJobs have memory too. Wait, or use `potluck jobs cancel`: "
            f"{', '.join(jobs)}."
        )
    raise does_not_fit


def declaring(cluster: Cluster, request: LoadRequest) -> list[Deployment]:
    """Deployments that ask for a model and leave its placing to recovery. None if they exist.

    Members that start together may each write them before they meet. The version depends on the
    content and not on the writer, so their copies merge, as those of a partition's halves do.
    """
    model, draft = request.target.model, request.draft.model if request.draft else None
    old = cluster.deployments.get(model.key)
    if old and old.wanted and old.pinned and old.options == request.options:
        return []
    digest = hashlib.sha256(msgspec.json.encode((request.options, draft))).hexdigest()[:16]
    version = (old.version[0] + 1 if old else 0, digest)
    revisions = [
        d for d in cluster.deployments.values() if d.model.name == model.name and d is not old
    ]
    return [
        Deployment(model, version, request.options, pinned=True, draft=draft),
        *(unloading(d, (d.version[0] + 1, digest)) for d in revisions if d.wanted),
    ]


def placements_of(cluster: Cluster, shape: ModelShape, decision: Decision) -> list[Placement]:
    drafts = decision.draft is not None
    return [placement_of(cluster, shape, p, drafts=drafts) for p in decision.proposal.replicas]


def placement_of(cluster: Cluster, shape: ModelShape, plan: Plan, *, drafts: bool) -> Placement:
    machines, links, names = capacity.machines(cluster), capacity.links(cluster), cluster.names()
    return Placement(
        "",
        plan,
        tuple(cluster.members[stage.node].incarnation for stage in plan.stages),
        tuple(names[stage.node] for stage in plan.stages),
        ring_cost(shape, machines, links, plan.stages),
        cluster.staying,
        drafts,
    )


def unloading(deployment: Deployment, version: Version) -> Deployment:
    return Deployment(deployment.model, version, deployment.options, wanted=False)


def drafting(request: LoadRequest, *, with_model: bool) -> tuple[int, Drafting | None]:
    """The memory that the head needs for a draft model, and how it drafts tokens."""
    shape = request.draft.shape if request.draft and with_model else None
    speculates = request.options.speculate and not request.target.shape.recurrent
    return draft_bytes(shape) if shape else 0, Drafting(shape) if speculates else None


def _attempt(cluster: Cluster, request: LoadRequest, ignoring: Collection[str]) -> Decision | None:
    try:
        return plan_beside(cluster, request, ignoring)
    except DoesNotFitError:
        return None


def plan_beside(cluster: Cluster, request: LoadRequest, ignoring: Collection[str]) -> Decision:
    """A plan in the memory that is left by all models but those with these keys."""
    machines, links = capacity.machines(cluster, ignoring), capacity.links(cluster)
    evicted = frozenset(ignoring) - {request.target.model.key}
    stored = capacity.presence(cluster, request.target.model.key, None)
    if not machines:
        raise DoesNotFitError("Every node is shutting down. Start one with `potluck up`.")

    def propose(with_model: bool) -> Proposal:
        shape, constraints = request.target.shape, request.options.constraints
        extra, drafts = drafting(request, with_model=with_model)
        return planner.plan(
            shape,
            machines,
            links,
            constraints,
            head_extra_bytes=extra,
            drafting=drafts,
            presence=stored,
        )

    if request.draft is None:
        return Decision(propose(False), None, evicted)
    if request.options.draft is not None:
        return Decision(propose(True), request.draft.model, evicted)
    # Nobody asked for this draft model, so it is used only if it fits and makes requests faster.
    plain = propose(False)
    try:
        drafted = propose(True)
    except DoesNotFitError:
        return Decision(plain, None, evicted)
    if _request_s(drafted) > _request_s(plain):
        return Decision(plain, None, evicted)
    return Decision(drafted, request.draft.model, evicted)


def draft_bytes(shape: ModelShape) -> int:
    context = memory.DRAFT_CONTEXT
    # A draft model goes back any distance, so it caches more than its windows.
    uncut = (replace(layer, window_cells=0) for layer in shape.layers)
    layers = sum(memory.layer_bytes(layer, context, "f16", 1) for layer in uncut)
    return layers + memory.buffer_bytes(shape, context) + memory.head_bytes(shape, whole=True)


def _request_s(proposal: Proposal) -> float:
    return max(planner.request_s(p.first_token_s, p.tokens_per_s) for p in proposal.replicas)
