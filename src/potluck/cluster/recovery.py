"""Carrying out recovery actions, by running the planner on what is already in place."""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, pairwise

from msgspec.structs import astuple, replace

from potluck import planner
from potluck.cluster import capacity, health
from potluck.cluster import placement as placing
from potluck.cluster.placement import LoadRequest
from potluck.cluster.recovery_policy import Prepare, Recover, RecoveryAction, Retire, Review
from potluck.cluster.state import BeforePause, Cluster, Deployment, Placement, Standby
from potluck.core.errors import DoesNotFitError, InvalidRequestError, UnavailableError
from potluck.core.plan import Constraints, Plan, memory_by_pool

_CLEARLY_BETTER = 0.8  # A move must bring a request's time below this share of what it is.
_REQUESTS_TO_REPAY = 20  # A move has to win its cost back within this many requests.
_LOSSES_PREPARED_FOR = 4  # Each standby plan costs a run of the planner, and disk on its nodes.
# The tokens that a ring is taken to hold. The real number is lost with a head, and would let the
# plan after a loss differ from the standby that was loaded for it.
_USUALLY_CACHED = 8192

_REFUSALS = (DoesNotFitError, InvalidRequestError)


def carry_out(
    cluster: Cluster, action: RecoveryAction, read: placing.ReadModel, node: str
) -> list[Deployment]:
    """The deployment as it should now be, and any that make room for it. Raises a PotluckError that
    says what is missing."""
    writer, deployment = cluster.members[node].incarnation, action.deployment
    if isinstance(action, Retire):
        return [deployment.with_placements(writer, [action.old.id], ())]
    retired = [action.old.id] if action.old else []
    freed = cluster.with_deployments([deployment.with_placements(writer, retired, ())])
    standby: list[Placement] = []
    displaced: list[Deployment] = []
    old, succeeds = action.old, ""
    corrections = health.corrections_of(cluster, old) if old else {}
    request = replace(placing.request_for(deployment, read), corrections=corrections)
    if old and health.is_underestimated(cluster, old) and not (old.recovered or old.moved):
        # The load is still under way, so what the user asked for holds, and other models give way.
        available = freed.planning_on(_available_nodes(cluster, deployment, old) | old.nodes)
        one = replace(request.options, constraints=replace(request.options.constraints, replicas=1))
        try:
            decision = placing.decide(available, replace(request, options=one), read, node)
        except _REFUSALS as error:
            raise UnavailableError(
                f"{deployment.model.name} takes more memory than its header suggested. {error}"
            ) from None
        found = placing.placements_of(available, request, decision)
        new = [replace(each, crash_count=health.crash_count_of(cluster, old)) for each in found]
        displaced = placing.displaced(cluster, decision, cluster.next_version(node))
    elif isinstance(action, Recover):
        new = _recover(cluster, freed, action, request)
    elif isinstance(action, Prepare):
        new, succeeds = [], action.old.id
        with contextlib.suppress(UnavailableError):  # Having no successor ends the old one at once.
            standby = _recover(cluster, freed, Recover(*action), request)[:1]
    elif former := _before_pause(freed, request, action.old):
        new, standby, succeeds = (
            ([former], [], "") if action.idle else ([], [former], action.old.id)
        )
    else:
        new, standby = _review(cluster, freed, action, request)
    new, standby = ([replace(p, corrections=corrections) for p in each] for each in (new, standby))
    if new:
        deployment = deployment.with_placements(writer, retired, new)
    was = deployment.standby
    same = [p.plan.stages for p in standby] == [p.plan.stages for p in was.placements]
    if not same or succeeds != was.succeeds:
        version = was.version[0] + 1, node
        deployment = replace(deployment, standby=Standby(version, tuple(standby), succeeds))
    return [deployment, *displaced]


def _recover(
    cluster: Cluster, freed: Cluster, action: Recover, request: LoadRequest
) -> list[Placement]:
    """Placements to take the place of a lost one, or to make up a missing one."""
    deployment, old, refusal = action.deployment, action.old, None
    if old is None:
        available = freed.planning_on(_available_nodes(cluster, deployment, None))
        try:
            return _plan_afresh(available, deployment, request)
        except _REFUSALS as error:
            raise UnavailableError(f"{deployment.model.name} can't be loaded. {error}") from None
    crash_count = health.crash_count_of(cluster, old)
    failed = health.failed_stage(cluster, old)
    if (
        crash_count > 2
        and failed
        and (old.sends_states or failed.index == len(old.plan.stages) - 1)
    ):
        request = replace(request, draft=None)  # It may be what crashes that stage.
    former = old.before_pause
    if former is None and health.is_paused(cluster, old):
        former = BeforePause(old.plan, old.among, old.drafts, old.recovered)
    for nodes in _node_choices(cluster, deployment, old, crash_count):
        available = freed.planning_on(nodes)
        try:
            found = _replan(available, request, old) or _plan_afresh(available, deployment, request)
        except _REFUSALS as error:
            refusal = error
        else:
            past = {"crash_count": crash_count, "full_disks": health.full_disks_of(cluster, old)}
            new = [replace(each, among=cluster.staying, recovered=True, **past) for each in found]
            if former and new[0].plan.stages != former.plan.stages:
                new[0] = replace(new[0], before_pause=former)
            return new
    if health.is_paused(cluster, old):  # `health.stuck` adds who, since that may change.
        raise UnavailableError(
            f"{request.target.model.name} doesn't fit on the rest, and will be served "
            f"again when there is room. {refusal}"
        )
    why = health.failure_of(cluster, old)
    raise UnavailableError(
        f"{request.target.model.name} doesn't fit on the nodes that are left, and will be served "
        f"again when there is room. {why.message if why else 'A node is shutting down.'} {refusal}"
    )


def _node_choices(
    cluster: Cluster, deployment: Deployment, old: Placement, crash_count: int
) -> Iterator[Collection[str]]:
    """Sets of members to try in turn. A node whose stage keeps crashing is left out first."""
    everyone = _available_nodes(cluster, deployment, old) | (old.nodes & cluster.members.keys())
    by_hand = deployment.options.constraints.split is not None
    failed = health.failed_stage(cluster, old)
    node = failed and old.plan.stages[failed.index].node
    leaving = health.is_leaving(cluster, old) or health.is_paused(cluster, old)
    if by_hand and crash_count < 3 and old.nodes <= everyone and not leaving:
        yield old.nodes
    elif node and (crash_count > 1 or node in old.full_disks) and len(everyone) > 1:
        yield everyone - {node}
    yield everyone


def _available_nodes(cluster: Cluster, deployment: Deployment, old: Placement | None) -> set[str]:
    """A replica that shared another's machine would only slow both, so it waits for its own."""
    others = (p for p in health.alive(cluster, deployment) if old is None or p.id != old.id)
    return cluster.members.keys() - {node for placement in others for node in placement.nodes}


def _replan(cluster: Cluster, request: LoadRequest, old: Placement) -> list[Placement]:
    """What is quickest to get going at the old context, if anything fits."""
    shape = request.target.shape
    machines = capacity.machines(cluster, (), request.corrections, request.target.disks)
    if not machines:
        return []
    links = capacity.links(cluster)
    presence = capacity.presence(cluster, request.target.model.key, old.plan)
    for drafts in (True, False) if old.drafts and request.draft else (False,):
        extra, drafting = placing.drafting(request, with_model=drafts)
        with contextlib.suppress(DoesNotFitError):
            plan = planner.replan(
                shape,
                machines,
                links,
                old.plan,
                presence,
                head_extra_bytes=extra,
                drafting=drafting,
                cached_tokens=min(old.plan.context // 2, _USUALLY_CACHED),
            )
            return [placing.placement_of(cluster, request, plan, drafts=drafts)]
    return []


def _plan_afresh(cluster: Cluster, deployment: Deployment, request: LoadRequest) -> list[Placement]:
    """As the user asked, or with less and less of that: the split, replicas, the context."""
    asked = deployment.options.constraints
    missing = asked.replicas - len(health.alive(cluster, cluster.deployments[deployment.model.key]))
    devices = sum(len(member.offered) for member in cluster.members.values() if not member.leaving)
    # As many at once as fit, or the first could spread over machines that the rest need.
    counts = range(max(1, min(missing, devices)), 0, -1)
    *sooner, last = dict.fromkeys(
        [*(replace(asked, replicas=n) for n in counts), replace(asked, replicas=1, split=None)]
    )
    for constraints in sooner:
        with contextlib.suppress(*_REFUSALS):
            return _plan_with(cluster, request, constraints)
    try:
        return _plan_with(cluster, request, last)
    except _REFUSALS:  # Its error is the one to show, since it has the model's own context.
        if last.context:
            with contextlib.suppress(*_REFUSALS):
                return _plan_with(cluster, request, replace(last, context=None))
        raise


def _plan_with(cluster: Cluster, request: LoadRequest, constraints: Constraints) -> list[Placement]:
    options = replace(request.options, constraints=constraints)
    try:
        decision = placing.plan_beside(cluster, replace(request, options=options), ())
    except DoesNotFitError:
        if request.draft is None:
            raise
        decision = placing.plan_beside(cluster, replace(request, draft=None, options=options), ())
    relaxed = replace(request.options.constraints, replicas=constraints.replicas) != constraints
    found = placing.placements_of(cluster, request, decision)
    return [replace(placement, recovered=relaxed) for placement in found]


def _before_pause(freed: Cluster, request: LoadRequest, old: Placement) -> Placement | None:
    """The placement that a pause ended, if its devices, memory and links are all there again."""
    if not (old.before_pause and health.can_return(freed, old)):
        return None
    plan, among, drafts, recovered = astuple(old.before_pause)
    needed = memory_by_pool([plan])
    free = {machine.id: machine.memory for machine in capacity.machines(freed)}
    nodes, links = [stage.node for stage in plan.stages], capacity.links(freed)
    if any(size > free[node].get(pool, 0) for (node, pool), size in needed.items()) or any(
        one != other and (one, other) not in links for one, other in pairwise([*nodes, nodes[0]])
    ):
        return None
    placement = placing.placement_of(freed, request, plan, drafts=drafts and bool(request.draft))
    return replace(placement, among=among, recovered=recovered, moved=True)


def _review(
    cluster: Cluster, freed: Cluster, action: Review, request: LoadRequest
) -> tuple[list[Placement], list[Placement]]:
    """A placement to move to now, or else those to prepare for."""
    old, better = action.old, []
    if old.recovered or old.shrunk or not set(cluster.staying) <= set(old.among):
        with contextlib.suppress(*_REFUSALS):
            choice = action.trusted & _available_nodes(cluster, action.deployment, old)
            fresh = _plan_afresh(freed.planning_on(choice), action.deployment, request)[0]
            gain_s = _gain_s(action.deployment.options.constraints, old, fresh)
            if action.idle and gain_s > _moving_s(freed, cluster, request, old, fresh.plan):
                return [replace(fresh, moved=True, before_pause=_awaited(freed, old, fresh))], []
            better = [fresh] if gain_s > 0 else []
    if len(action.deployment.placements) > 1:  # Replicas stand by for each other.
        return [], []
    fallbacks = [
        placement
        for node in action.risky_first[:_LOSSES_PREPARED_FOR]
        for placement in _replan(freed.planning_on(freed.members.keys() - {node}), request, old)
    ]
    return [], better + fallbacks


def _awaited(cluster: Cluster, old: Placement, new: Placement) -> BeforePause | None:
    """The plan from before a pause that still lasts, unless the new one is clearly faster."""
    former = None if health.can_return(cluster, old) else old.before_pause
    if former and former.plan.tokens_per_s >= _CLEARLY_BETTER * new.plan.tokens_per_s:
        return former
    return None


def _gain_s(asked: Constraints, old: Placement, new: Placement) -> float:
    """What a move is worth. It is worth anything to give users what they asked for."""
    if new.plan.stages == old.plan.stages:
        return 0.0
    if asked.split is not None:
        named = _runs(re.split("[:=]", entry)[0].strip() for entry in asked.split)
        for placement, gain_s in ((old, 0.0), (new, math.inf)):
            if named == _runs(placement.names):
                return gain_s
    if new.plan.context >= (asked.context or 2 * old.plan.context) > old.plan.context:
        return math.inf
    old_s, new_s = (
        planner.request_s(p.plan.first_token_s, p.plan.tokens_per_s) for p in (old, new)
    )
    return _REQUESTS_TO_REPAY * (old_s - new_s) if new_s < _CLEARLY_BETTER * old_s else 0.0


def _runs(names: Iterable[str]) -> list[str]:
    """A node that is named once may hold stages on several of its devices."""
    return [name for name, _ in groupby(map(str.lower, names))]


def _moving_s(
    freed: Cluster, cluster: Cluster, request: LoadRequest, old: Placement, plan: Plan
) -> float:
    """Loading the new stages, and at worst the prefill of all that the old ones have cached."""
    presence = capacity.presence(freed, request.target.model.key, plan)
    token_s = plan.first_token_s / request.options.constraints.prompt_tokens
    loading_s = planner.load_time_s(request.target.shape, capacity.links(freed), plan, presence)
    return loading_s + health.activity_of(cluster, old).held_tokens * token_s
