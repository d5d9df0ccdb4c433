"""Turning a wish to load a model into orders: the planner, given the cluster as it is."""

import hashlib
import secrets
from collections.abc import Collection

import msgspec
from msgspec import Struct

from potluck import planner
from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, ModelRef, Placement
from potluck.core import memory
from potluck.core.errors import BusyError, DoesNotFitError
from potluck.core.plan import Drafting, LoadOptions, Plan, Proposal
from potluck.core.shape import ModelShape
from potluck.models.catalogue import DRAFT_CONTEXT
from potluck.planner.prediction import ring_cost


class ModelInfo(Struct, frozen=True):
    model: ModelRef
    shape: ModelShape


class LoadRequest(Struct, frozen=True):
    target: ModelInfo
    draft: ModelInfo | None
    options: LoadOptions
    pinned: bool  # From `potluck load`. Otherwise any running placement will do.


class Decision(Struct, frozen=True):
    proposal: Proposal
    draft: ModelRef | None
    evicted: frozenset[str]  # Keys of the other models that must go.


def satisfied(cluster: Cluster, wish: LoadRequest) -> Deployment | None:
    """The standing order, if planning again could only disturb it."""
    order = cluster.deployments.get(wish.target.model.key)
    if order is None or not (alive := health.alive(cluster, order)):
        return None
    unchanged = (
        order.options == wish.options
        and len(alive) == len(order.placements) == order.options.constraints.replicas
        and all(set(p.among) >= set(cluster.staying) and not p.recovered for p in alive)
    )
    return order if unchanged or not wish.pinned else None


def decide(cluster: Cluster, wish: LoadRequest) -> Decision:
    """Idle models that requests loaded make room, as few and as long idle as will do."""
    model = wish.target.model
    # An earlier revision under the same name is replaced.
    own = {o.model.key for o in cluster.deployments.values() if o.model.name == model.name} | {
        model.key
    }
    idle = [order.model.key for order in capacity.evictable(cluster)]
    try:
        return beside(cluster, wish, own)
    except DoesNotFitError as error:
        refusal = error
    if idle and (decision := _attempt(cluster, wish, own | set(idle))):
        for key in reversed(idle):
            decision = _attempt(cluster, wish, (decision.evicted | own) - {key}) or decision
        return decision
    in_use = capacity.unpinned(cluster)
    if in_use and _attempt(cluster, wish, own | {order.model.key for order in in_use}):
        names = ", ".join(order.model.name for order in in_use)
        raise BusyError(f"{model.name} needs memory that {names} is using. Try again shortly.")
    others = [o.model.name for k, o in cluster.deployments.items() if k not in own and o.wanted]
    if others and _attempt(cluster, wish, cluster.deployments.keys()):
        raise DoesNotFitError(
            f"{refusal}\nOr make room with `potluck unload`: {', '.join(others)}."
        )
    jobs = sorted({job for member in cluster.members.values() for job in member.reserved})
    if jobs and _attempt(cluster, wish, {*cluster.deployments, *jobs}):
        raise DoesNotFitError(
            f"{refusal}\nJobs have memory too. Wait, or use `potluck jobs cancel`: "
            f"{', '.join(jobs)}."
        )
    raise refusal


def orders_for(
    cluster: Cluster, wish: LoadRequest, decision: Decision, writer: str
) -> list[Deployment]:
    """The new order first, then those that unload what it displaces."""
    stamp, model = cluster.next_version(writer), wish.target.model
    old = cluster.deployments.get(model.key)
    pinned = wish.pinned or bool(old and old.pinned)
    placements = (
        placement_of(cluster, wish.target.shape, plan, drafts=decision.draft is not None)
        for plan in decision.proposal.replicas
    )
    order = Deployment(model, stamp, wish.options, pinned=pinned, draft=decision.draft)
    order = order.changing(cluster.members[writer].incarnation, (), placements)
    return [order, *(unloading(cluster.deployments[key], stamp) for key in decision.evicted)]


def declaring(cluster: Cluster, wish: LoadRequest) -> list[Deployment]:
    """Orders that ask for a model and leave its placing to the keeper. None if they stand.

    Members that start together may each write them before they meet. The stamp depends on the
    content and not on the writer, so their versions merge, as those of a partition's halves do.
    """
    model, draft = wish.target.model, wish.draft.model if wish.draft else None
    old = cluster.deployments.get(model.key)
    if old and old.wanted and old.pinned and old.options == wish.options:
        return []
    mark = hashlib.sha256(msgspec.json.encode((wish.options, draft))).hexdigest()[:16]
    stamp = (old.version[0] + 1 if old else 0, mark)
    revisions = [
        o for o in cluster.deployments.values() if o.model.name == model.name and o is not old
    ]
    return [
        Deployment(model, stamp, wish.options, pinned=True, draft=draft),
        *(unloading(order, (order.version[0] + 1, mark)) for order in revisions if order.wanted),
    ]


def placement_of(cluster: Cluster, shape: ModelShape, plan: Plan, *, drafts: bool) -> Placement:
    machines, links, names = capacity.machines(cluster), capacity.links(cluster), cluster.names()
    return Placement(
        secrets.token_hex(6),
        plan,
        tuple(cluster.members[stage.node].incarnation for stage in plan.stages),
        tuple(names[stage.node] for stage in plan.stages),
        ring_cost(shape, machines, links, plan.stages),
        cluster.staying,
        drafts,
    )


def unloading(order: Deployment, stamp: tuple[int, str]) -> Deployment:
    return Deployment(order.model, stamp, order.options, wanted=False)


def drafting(wish: LoadRequest, *, with_model: bool) -> tuple[int, Drafting | None]:
    """The memory that the head needs for guessing, and how it guesses."""
    shape = wish.draft.shape if wish.draft and with_model else None
    speculates = wish.options.speculate and not wish.target.shape.recurrent
    return draft_bytes(shape) if shape else 0, Drafting(shape) if speculates else None


def _attempt(cluster: Cluster, wish: LoadRequest, ignoring: Collection[str]) -> Decision | None:
    try:
        return beside(cluster, wish, ignoring)
    except DoesNotFitError:
        return None


def beside(cluster: Cluster, wish: LoadRequest, ignoring: Collection[str]) -> Decision:
    """A plan in the memory that is left by all models but those with these keys."""
    machines, links = capacity.machines(cluster, ignoring), capacity.links(cluster)
    evicted = frozenset(ignoring) - {wish.target.model.key}
    stored = capacity.presence(cluster, wish.target.model.key, None)
    if not machines:
        raise DoesNotFitError("Every node is shutting down. Start one with `potluck up`.")

    def propose(with_model: bool) -> Proposal:
        shape, constraints = wish.target.shape, wish.options.constraints
        extra, guessing = drafting(wish, with_model=with_model)
        return planner.plan(
            shape,
            machines,
            links,
            constraints,
            head_extra_bytes=extra,
            drafting=guessing,
            presence=stored,
        )

    if wish.draft is None:
        return Decision(propose(False), None, evicted)
    if wish.options.draft is not None:
        return Decision(propose(True), wish.draft.model, evicted)
    plain = propose(False)
    try:
        drafted = propose(True)
    except DoesNotFitError:
        return Decision(plain, None, evicted)
    if _request_s(drafted) > _request_s(plain):
        return Decision(plain, None, evicted)
    return Decision(drafted, wish.draft.model, evicted)


def draft_bytes(shape: ModelShape) -> int:
    context = DRAFT_CONTEXT
    layers = sum(memory.layer_bytes(layer, context, "f16", 1) for layer in shape.layers)
    return layers + memory.buffer_bytes(shape, context) + memory.head_bytes(shape, whole=True)


def _request_s(proposal: Proposal) -> float:
    return max(planner.request_s(p.first_token_s, p.tokens_per_s) for p in proposal.replicas)
