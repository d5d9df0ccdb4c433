"""Turning a wish to load a model into orders: the planner, given the cluster as it is."""

import secrets
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from potluck import planner
from potluck.cluster import health, room
from potluck.cluster.state import Cluster, ModelRef, Order, Placement
from potluck.core import memory
from potluck.core.errors import BusyError, DoesNotFitError
from potluck.core.plan import LoadOptions, Proposal
from potluck.core.shape import ModelShape
from potluck.models.drafts import DRAFT_CONTEXT
from potluck.planner.ring import ring_cost

_DRAFT_MAY_COST = 1.03  # How much slower a plan may be for making room for an unasked draft.


class Candidate(Struct, frozen=True):
    model: ModelRef
    shape: ModelShape


class Wish(Struct, frozen=True):
    target: Candidate
    draft: Candidate | None
    options: LoadOptions
    pinned: bool  # From `potluck load`. Otherwise any running placement will do.


class Decision(Struct, frozen=True):
    proposal: Proposal
    draft: ModelRef | None
    evicted: frozenset[str]  # Keys of the other models that must go.


def satisfied(cluster: Cluster, wish: Wish) -> Order | None:
    """The standing order, if planning again could only disturb it."""
    order = cluster.orders.get(wish.target.model.key)
    if order is None or not (alive := health.alive(cluster, order)):
        return None
    unchanged = (
        order.options == wish.options
        and len(alive) == len(order.placements)
        and set(order.among) >= cluster.members.keys()
    )
    return order if unchanged or not wish.pinned else None


def decide(cluster: Cluster, wish: Wish) -> Decision:
    """Idle models that requests loaded make room, as few and as long idle as will do."""
    model = wish.target.model
    # An earlier revision under the same name is replaced.
    own = {o.model.key for o in cluster.orders.values() if o.model.name == model.name} | {model.key}
    idle = [order.model.key for order in room.evictable(cluster)]
    try:
        return _decide(cluster, wish, own)
    except DoesNotFitError as error:
        refusal = error
    if idle and (decision := _attempt(cluster, wish, own | set(idle))):
        for key in reversed(idle):
            decision = _attempt(cluster, wish, (decision.evicted | own) - {key}) or decision
        return decision
    in_use = room.unpinned(cluster)
    if in_use and _attempt(cluster, wish, own | {order.model.key for order in in_use}):
        names = ", ".join(order.model.name for order in in_use)
        raise BusyError(f"{model.name} needs memory that {names} is using. Try again shortly.")
    others = [o.model.name for k, o in cluster.orders.items() if k not in own and o.placements]
    if others and _attempt(cluster, wish, cluster.orders.keys()):
        raise DoesNotFitError(
            f"{refusal}\nOr make room with `potluck unload`: {', '.join(others)}."
        )
    raise refusal


def orders_for(cluster: Cluster, wish: Wish, decision: Decision, writer: str) -> list[Order]:
    """The new order first, then those that unload what it displaces."""
    machines, links, names = room.machines(cluster), room.links(cluster), cluster.names()
    placements = tuple(
        Placement(
            secrets.token_hex(6),
            plan,
            tuple(cluster.members[stage.node].incarnation for stage in plan.stages),
            tuple(names[stage.node] for stage in plan.stages),
            ring_cost(
                wish.target.shape,
                machines,
                links,
                plan.stages,
                room.resources(cluster, plan.stages),
            ),
        )
        for plan in decision.proposal.replicas
    )
    stamp, model = cluster.next_stamp(writer), wish.target.model
    old = cluster.orders.get(model.key)
    pinned = wish.pinned or bool(old and old.pinned)
    among = tuple(cluster.members)
    order = Order(model, stamp, wish.options, placements, pinned, decision.draft, among)
    return [order, *(unloading(cluster.orders[key], stamp) for key in decision.evicted)]


def unloading(order: Order, stamp: tuple[int, str]) -> Order:
    return replace(order, stamp=stamp, placements=(), pinned=False, draft=None, among=())


def _attempt(cluster: Cluster, wish: Wish, ignoring: Collection[str]) -> Decision | None:
    try:
        return _decide(cluster, wish, ignoring)
    except DoesNotFitError:
        return None


def _decide(cluster: Cluster, wish: Wish, ignoring: Collection[str]) -> Decision:
    machines, links = room.machines(cluster, ignoring), room.links(cluster)
    evicted = frozenset(ignoring) - {wish.target.model.key}

    def propose(extra_bytes: int) -> Proposal:
        shape, wishes = wish.target.shape, wish.options.wishes
        return planner.plan(shape, machines, links, wishes, head_extra_bytes=extra_bytes)

    if wish.draft is None:
        return Decision(propose(0), None, evicted)
    if wish.options.draft is not None:
        return Decision(propose(draft_bytes(wish.draft.shape)), wish.draft.model, evicted)
    plain = propose(0)
    try:
        drafted = propose(draft_bytes(wish.draft.shape))
    except DoesNotFitError:
        return Decision(plain, None, evicted)
    if _request_s(drafted) > _DRAFT_MAY_COST * _request_s(plain):
        return Decision(plain, None, evicted)
    return Decision(drafted, wish.draft.model, evicted)


def draft_bytes(shape: ModelShape) -> int:
    context = DRAFT_CONTEXT
    layers = sum(memory.layer_bytes(layer, context, "f16", 1) for layer in shape.layers)
    return layers + memory.buffer_bytes(shape, context) + memory.head_bytes(shape, whole=True)


def _request_s(proposal: Proposal) -> float:
    return max(planner.request_s(p.first_token_s, p.tokens_per_s) for p in proposal.replicas)
