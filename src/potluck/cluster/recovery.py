"""Turning the keeper's chores into orders: the planner, given what is already in place."""

import contextlib
import math
import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from potluck import planner
from potluck.cluster import capacity, health
from potluck.cluster import placement as placing
from potluck.cluster.placement import LoadRequest
from potluck.cluster.recovery_policy import Recover, RecoveryAction, Retire, Review
from potluck.cluster.state import Cluster, Deployment, Placement, Standby
from potluck.core.errors import DoesNotFitError, InvalidRequestError, UnavailableError
from potluck.core.plan import Constraints, Plan

_CLEARLY_BETTER = 0.8  # Of a request's time.
_REQUESTS_TO_REPAY = 20  # A move has to win its cost back within this many.
_LOSSES_PREPARED_FOR = 4

_REFUSALS = (DoesNotFitError, InvalidRequestError)


def carry_out(cluster: Cluster, chore: RecoveryAction, wish: LoadRequest, node: str) -> Deployment:
    """The order as it should now be. Raises a PotluckError that says what is missing."""
    writer, order = cluster.members[node].incarnation, chore.deployment
    if isinstance(chore, Retire):
        return order.changing(writer, [chore.old.id], ())
    retired = [chore.old.id] if chore.old else []
    freed = cluster.with_deployments([order.changing(writer, retired, ())])
    standby: list[Placement] = []
    if isinstance(chore, Recover):
        new = _mend(cluster, freed, chore, wish)
    else:
        new, standby = _review(cluster, freed, chore, wish)
    if new:
        order = order.changing(writer, retired, new)
    if [p.plan.stages for p in standby] != [p.plan.stages for p in order.standby.placements]:
        order = replace(
            order, standby=Standby((order.standby.version[0] + 1, node), tuple(standby))
        )
    return order


def _mend(cluster: Cluster, freed: Cluster, chore: Recover, wish: LoadRequest) -> list[Placement]:
    old, refusal = chore.old, None
    if old is None:
        try:
            return _afresh(
                freed.using(_open_to(cluster, chore.deployment, None)), chore.deployment, wish
            )
        except _REFUSALS as error:
            raise UnavailableError(f"{wish.target.model.name} can't be loaded. {error}") from None
    crash_count = health.crash_count_of(cluster, old)
    for nodes in _choices(cluster, chore.deployment, old, crash_count):
        try:
            found = _patched(freed.using(nodes), wish, old) or _afresh(
                freed.using(nodes), chore.deployment, wish
            )
        except _REFUSALS as error:
            refusal = error
        else:
            return [
                replace(placement, among=cluster.staying, recovered=True, crash_count=crash_count)
                for placement in found
            ]
    why = health.failure_of(cluster, old)
    raise UnavailableError(
        f"{wish.target.model.name} doesn't fit on the nodes that are left, and will be served "
        f"again when there is room. {why.message if why else 'A node is shutting down.'} {refusal}"
    )


def _choices(
    cluster: Cluster, order: Deployment, old: Placement, crash_count: int
) -> Iterator[Collection[str]]:
    """Sets of members to try, in turn."""
    everyone = _open_to(cluster, order, old) | (old.nodes & cluster.members.keys())
    by_hand = order.options.constraints.split is not None
    failed_stage = health.failed_stage(cluster, old)
    if by_hand and old.nodes <= everyone and not health.is_leaving(cluster, old):
        yield old.nodes
    elif failed_stage and crash_count > 1 and len(everyone) > 1:
        yield everyone - {old.plan.stages[failed_stage.index].node}
    yield everyone


def _open_to(cluster: Cluster, order: Deployment, old: Placement | None) -> set[str]:
    """A replica that shared another's machine would only slow both, so it waits for its own."""
    others = (p for p in health.alive(cluster, order) if old is None or p.id != old.id)
    return cluster.members.keys() - {node for placement in others for node in placement.nodes}


def _patched(cluster: Cluster, wish: LoadRequest, old: Placement) -> list[Placement]:
    """What is quickest to get going at the old context, if anything fits."""
    shape, machines, links = wish.target.shape, capacity.machines(cluster), capacity.links(cluster)
    presence = capacity.presence(cluster, wish.target.model.key, old.plan)
    for drafts in dict.fromkeys([old.drafts and wish.draft is not None, False]) if machines else ():
        extra, guessing = placing.drafting(wish, with_model=drafts)
        with contextlib.suppress(DoesNotFitError):
            plan = planner.replan(
                shape,
                machines,
                links,
                old.plan,
                presence,
                head_extra_bytes=extra,
                drafting=guessing,
            )
            return [placing.placement_of(cluster, shape, plan, drafts=drafts)]
    return []


def _afresh(cluster: Cluster, order: Deployment, wish: LoadRequest) -> list[Placement]:
    """As the user asked, or with less and less of that: the split, replicas, the context."""
    asked = order.options.constraints
    missing = asked.replicas - len(health.alive(cluster, cluster.deployments[order.model.key]))
    devices = sum(len(member.devices) for member in cluster.members.values() if not member.leaving)
    # As many at once as fit, or the first could spread over machines that the rest need.
    counts = range(max(1, min(missing, devices)), 0, -1)
    *sooner, last = dict.fromkeys(
        [
            *(replace(asked, replicas=count) for count in counts),
            replace(asked, replicas=1, split=None),
            replace(asked, replicas=1, split=None, context=None),
        ]
    )
    for constraints in sooner:
        with contextlib.suppress(*_REFUSALS):
            return _planned(cluster, wish, constraints)
    return _planned(cluster, wish, last)


def _planned(cluster: Cluster, wish: LoadRequest, constraints: Constraints) -> list[Placement]:
    options = replace(wish.options, constraints=constraints)
    try:
        decision = placing.beside(cluster, replace(wish, options=options), ())
    except DoesNotFitError:
        if wish.draft is None:
            raise
        decision = placing.beside(cluster, replace(wish, draft=None, options=options), ())
    return [
        placing.placement_of(cluster, wish.target.shape, plan, drafts=decision.draft is not None)
        for plan in decision.proposal.replicas
    ]


def _review(
    cluster: Cluster, freed: Cluster, chore: Review, wish: LoadRequest
) -> tuple[list[Placement], list[Placement]]:
    """A placement to move to now, or else those to prepare for."""
    old, better = chore.old, []
    if old.recovered or not set(cluster.staying) <= set(old.among):
        with contextlib.suppress(*_REFUSALS):
            choice = chore.trusted & _open_to(cluster, chore.deployment, old)
            fresh = _afresh(freed.using(choice), chore.deployment, wish)[0]
            gain_s = _gain_s(chore.deployment.options.constraints, old, fresh)
            if chore.idle and gain_s > _moving_s(freed, cluster, wish, old, fresh.plan):
                return [replace(fresh, moved=True)], []
            better = [fresh] if gain_s > 0 else []
    if len(chore.deployment.placements) > 1:  # Replicas stand by for each other.
        return [], []
    fallbacks = [
        placement
        for node in chore.risky_first[:_LOSSES_PREPARED_FOR]
        for placement in _patched(freed.using(freed.members.keys() - {node}), wish, old)
    ]
    return [], better + fallbacks


def _gain_s(asked: Constraints, old: Placement, new: Placement) -> float:
    """What a move is worth. It is worth anything to give users what they asked for."""
    if new.plan.stages == old.plan.stages:
        return 0.0
    if asked.split is not None:
        named = [re.split("[:=]", entry)[0].strip().lower() for entry in asked.split]
        for placement, gain_s in ((old, 0.0), (new, math.inf)):
            if named == [name.lower() for name in placement.names]:
                return gain_s
    if new.plan.context >= (asked.context or 2 * old.plan.context) > old.plan.context:
        return math.inf
    old_s, new_s = (
        planner.request_s(p.plan.first_token_s, p.plan.tokens_per_s) for p in (old, new)
    )
    return _REQUESTS_TO_REPAY * (old_s - new_s) if new_s < _CLEARLY_BETTER * old_s else 0.0


def _moving_s(
    freed: Cluster, cluster: Cluster, wish: LoadRequest, old: Placement, plan: Plan
) -> float:
    """Loading the new stages, and reading again all that the old ones have cached."""
    presence = capacity.presence(freed, wish.target.model.key, plan)
    token_s = plan.first_token_s / wish.options.constraints.prompt_tokens
    loading_s = planner.load_time_s(wish.target.shape, capacity.links(freed), plan, presence)
    return loading_s + health.activity_of(cluster, old).held_tokens * token_s
