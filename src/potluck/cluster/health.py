"""How placements and deployments are doing, by members' reports, and how long to wait for one."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from potluck.cluster.state import Cluster, Deployment, Placement, StageReport, devices_of
from potluck.core.errors import DiskError, DoesNotFitError, Failure, UnavailableError
from potluck.core.hardware import Correction
from potluck.core.pauses import describe_pauses
from potluck.core.timing import Activity
from potluck.core.views import State

MAX_CRASHES = 4  # After this many in a row without serving, a model is no longer retried.
NO_ROOM = (DoesNotFitError.code, DiskError.code)
_TRANSIENT = (UnavailableError.code, *NO_ROOM)
_MIN_FAILURE_S = 2.0  # A newer failure may come from a view that is about to change.
_PLANNING_TIMEOUT_S = 30.0  # The coordinator may be out of reach, so that no failure ever arrives.


def reports(cluster: Cluster, placement: Placement) -> list[StageReport | None]:
    """Each stage's latest report, in layer order."""
    found = cluster.stage_reports
    return [found.get((placement.id, index)) for index in range(len(placement.plan.stages))]


def failed_stage(cluster: Cluster, placement: Placement) -> StageReport | None:
    """The stage that failed by its own fault, as in a crash."""
    return next((r for r in reports(cluster, placement) if r and r.at_fault), None)


def is_underestimated(cluster: Cluster, placement: Placement) -> bool:
    """Whether a stage has found that it needs more memory than was planned for it."""
    return any(report and report.excess for report in reports(cluster, placement))


def corrections_of(cluster: Cluster, placement: Placement) -> dict[str, Correction]:
    """Those that a placement which replaces this one is planned with."""
    known, plan, excess = dict(placement.corrections), placement.plan, dict[str, Counter[str]]()
    if is_proven(cluster, placement):  # Only reports in a row count towards their limit.
        known = {node: replace(each, rounds=min(each.rounds, 2)) for node, each in known.items()}
    for stage, report in zip(plan.stages, reports(cluster, placement), strict=True):
        if report and report.excess:  # Every stage of a node is planned with the largest.
            excess[stage.node] = excess.get(stage.node, Counter()) | Counter(report.excess)
    return known | {
        node: known.get(node, Correction()).raised_by(more, plan.context)
        for node, more in excess.items()
    }


def reported_failure(cluster: Cluster, placement: Placement) -> Failure | None:
    failed = [report for report in reports(cluster, placement) if report and report.failure]
    return max(failed, key=lambda report: report.at_fault).failure if failed else None


def is_present(cluster: Cluster, placement: Placement, index: int) -> bool:
    """Whether that stage's node is in reach from here, and hasn't restarted."""
    member = cluster.members.get(placement.plan.stages[index].node)
    return member is not None and member.incarnation == placement.incarnations[index]


def lost(placement: Placement, index: int) -> Failure:
    name, stages = placement.names[index], placement.plan.stages
    held = [stage for stage in stages if stage.node == stages[index].node]
    layers = " and ".join(f"{stage.first}-{stage.end - 1}" for stage in held)
    return UnavailableError(f"{name}, which held layers {layers}, has gone.").failure()


def is_paused(cluster: Cluster, placement: Placement) -> bool:
    """Whether it uses a paused device. It may still serve, until its successor can."""
    return any(
        (member := cluster.members.get(stage.node)) and member.is_paused(stage)
        for stage in placement.plan.stages
    )


def evicted(cluster: Cluster, placement: Placement) -> Failure | None:
    """Why a paused placement must stop: its time is up, or nothing can take over from it."""
    if not is_paused(cluster, placement):
        return None
    overdue = any(
        (member := cluster.members.get(stage.node)) and devices_of(stage) & set(member.vacated)
        for stage in placement.plan.stages
    )
    hopeless = any(
        deployment.standby.succeeds == placement.id and not deployment.standby.placements
        for deployment in cluster.deployments.values()
    )
    if overdue or hopeless:
        return UnavailableError(pauses(cluster, placement.nodes)).failure()
    return None


def pauses(cluster: Cluster, nodes: Collection[str]) -> str:
    """Says which of these members are paused, by whom and until when."""
    names = cluster.names()
    return " ".join(
        describe_pauses(names[id], member.pauses, [device.name for device in member.devices])
        for id, member in sorted(cluster.members.items())
        if member.pauses and id in nodes
    )


def successor_is_loaded(cluster: Cluster, deployment: Deployment, placement: Placement) -> bool:
    """Whether the plan that is to take over from this placement could serve at once."""
    if deployment.standby.succeeds != placement.id or not deployment.standby.placements:
        return False
    plan = deployment.standby.placements[0].plan
    return all(
        (member := cluster.members.get(stage.node))
        and any(
            (spec.model, spec.stage.identity) == (deployment.model.key, stage.identity)
            and spec.context == plan.context
            and spec not in member.loading
            for spec in member.hot
        )
        for stage in plan.stages
    )


def can_return(cluster: Cluster, placement: Placement) -> bool:
    """Whether the devices that it had before a pause are all on offer again."""
    return placement.before_pause is not None and all(
        (member := cluster.members.get(stage.node))
        and not member.leaving
        and devices_of(stage) <= {device.name for device in member.offered}
        for stage in placement.before_pause.plan.stages
    )


def state_of(cluster: Cluster, placement: Placement) -> State:
    return (cluster.health.get(placement.id) or _assess(cluster, placement))[0]


def failure_of(cluster: Cluster, placement: Placement) -> Failure | None:
    return (cluster.health.get(placement.id) or _assess(cluster, placement))[1]


def _assess(cluster: Cluster, placement: Placement) -> tuple[State, Failure | None]:
    failure = _find_failure(cluster, placement)
    ready = all(report and report.state == "ready" for report in reports(cluster, placement))
    cluster.health[placement.id] = "failed" if failure else "ready" if ready else "loading", failure
    return cluster.health[placement.id]


def _find_failure(cluster: Cluster, placement: Placement) -> Failure | None:
    if failure := evicted(cluster, placement) or reported_failure(cluster, placement):
        return failure
    for index, stage in enumerate(placement.plan.stages):
        if not (
            is_present(cluster, placement, index) or _is_reached_by_others(cluster, stage.node)
        ):
            return lost(placement, index)
    return None


def _is_reached_by_others(cluster: Cluster, node: str) -> bool:
    """Such a node isn't lost, or two that can't see each other would keep replacing each other."""
    return node not in cluster.members and any(node in m.links for m in cluster.members.values())


def alive(cluster: Cluster, deployment: Deployment) -> list[Placement]:
    """The deployment's placements that are loading or ready."""
    return [p for p in deployment.placements if failure_of(cluster, p) is None]


def ranked(cluster: Cluster, deployment: Deployment) -> list[Placement]:
    """Those that are alive, best first. A healed partition leaves more than were asked for."""

    def rank(placement: Placement) -> tuple[bool, bool, float]:
        loading = state_of(cluster, placement) != "ready"
        going = is_leaving(cluster, placement) or is_paused(cluster, placement)
        return going, loading, -placement.plan.tokens_per_s

    return sorted(alive(cluster, deployment), key=rank)


def is_leaving(cluster: Cluster, placement: Placement) -> bool:
    return any(cluster.members[id].leaving for id in placement.nodes & cluster.members.keys())


def is_proven(cluster: Cluster, placement: Placement) -> bool:
    """Whether it has served, or all of its stages have been ready for a while.

    One steady stage proves nothing: it may only have waited for another to load and crash.
    """
    known = [report for report in reports(cluster, placement) if report]
    return any(r.served for r in known) or (bool(known) and all(r.steady for r in known))


def crash_count_of(cluster: Cluster, placement: Placement) -> int:
    """The crash count that a placement which replaces this one starts with.

    A full disk isn't counted the first time for each node, since the next plan will know of it.
    """
    before = 0 if is_proven(cluster, placement) else placement.crash_count
    is_excused = not set(full_disks_of(cluster, placement)) <= set(placement.full_disks)
    return before + (failed_stage(cluster, placement) is not None and not is_excused)


def full_disks_of(cluster: Cluster, placement: Placement) -> tuple[str, ...]:
    known = () if is_proven(cluster, placement) else placement.full_disks
    stage = failed_stage(cluster, placement)
    if stage and stage.failure and stage.failure.code == DiskError.code:
        return tuple(sorted({*known, placement.plan.stages[stage.index].node}))
    return known


def permanent_failure(cluster: Cluster, placement: Placement) -> Failure | None:
    """Its failure, if trying again can't help before a request or a new member comes."""
    report = failed_stage(cluster, placement)
    if not report or not report.failure or not set(cluster.staying) <= set(placement.among):
        return None
    failure, crash_count = report.failure, crash_count_of(cluster, placement)
    if crash_count >= MAX_CRASHES:
        return Failure(
            failure.code, f"{failure.message} That happened {crash_count} times running."
        )
    has_worked = placement.recovered or placement.moved or is_proven(cluster, placement)
    return None if has_worked or failure.code in _TRANSIENT else failure


def given_up(cluster: Cluster, deployment: Deployment) -> Failure | None:
    """Why the model is no longer retried, if all of its placements have failed for good."""
    failures = [permanent_failure(cluster, placement) for placement in deployment.placements]
    return failures[0] if failures and all(failures) else None


def stuck(cluster: Cluster, deployment: Deployment) -> Failure | None:
    """Why a wanted model isn't running, and isn't about to."""
    if not deployment.wanted:
        return None
    if not (placements := alive(cluster, deployment)):
        reported = cluster.members[cluster.coordinator].stuck.get(deployment.model.key)
        if reported and (paused := pauses(cluster, cluster.members)):
            reported = Failure(reported.code, f"{paused} {reported.message}")
        return given_up(cluster, deployment) or reported
    unseen = [
        [name for index, name in enumerate(p.names) if not is_present(cluster, p, index)]
        for p in placements
    ]
    if not all(unseen):
        return None
    return UnavailableError(
        f"{deployment.model.name} runs on {unseen[0][0]}, "
        "which other members reach and this one can't. "
        "Check the firewalls between them with `potluck doctor`, or ask another node."
    ).failure()


def requests_of(cluster: Cluster, placement: Placement) -> dict[str, int]:
    head = reports(cluster, placement)[-1]
    return head.requests if head else {}


def activity_of(cluster: Cluster, placement: Placement) -> Activity:
    head = reports(cluster, placement)[-1]
    return head.activity if head else Activity()


def is_needed(cluster: Cluster, node: str) -> bool:
    """Whether a node that is leaving should stay for now.

    Its stages may be serving requests, or a replacement may be loading layers that only it has.
    """
    return any(
        requests_of(cluster, placement)
        if node in placement.nodes
        else placement.recovered and state_of(cluster, placement) == "loading"
        for deployment in cluster.deployments.values()
        for placement in alive(cluster, deployment)
    )


class ModelWait:
    """Times how long a request or a load has waited for a model that isn't running.

    Loading may take any time. Only the time in which no placement is loading or ready counts.
    """

    def __init__(self) -> None:
        self._stuck_at: float | None = None
        self._failed_at: float | None = None

    def restart(self) -> None:
        self._stuck_at = self._failed_at = None

    def check(self, cluster: Cluster, deployment: Deployment, now: float, timeout_s: float) -> None:
        """Raises, with the reason, once the timeout has passed."""
        failure = stuck(cluster, deployment)
        if not failure and alive(cluster, deployment):
            self.restart()
            return
        if failure and _waits_for_resume(cluster, deployment):
            raise failure.error()  # A pause lasts longer than any client would wait.
        if self._stuck_at is None:
            self._stuck_at = now
        stuck_s = now - self._stuck_at
        if not failure:
            self._failed_at = None
            if stuck_s >= max(timeout_s, _PLANNING_TIMEOUT_S):
                raise _unplanned(cluster, deployment)
            return
        if self._failed_at is None:
            self._failed_at = now
        if stuck_s >= timeout_s and now - self._failed_at >= _MIN_FAILURE_S:
            raise failure.error()


def _waits_for_resume(cluster: Cluster, deployment: Deployment) -> bool:
    if not deployment.placements:
        return any(member.pauses for member in cluster.members.values())
    return all(evicted(cluster, placement) for placement in deployment.placements)


def _unplanned(cluster: Cluster, deployment: Deployment) -> UnavailableError:
    failures = filter(None, (failure_of(cluster, p) for p in deployment.placements))
    why = next((f"{failure.message} " for failure in failures), "")
    return UnavailableError(
        f"{deployment.model.name} isn't running, and no new plan for it has reached this node. "
        f"{why}Check the links between the members with `potluck doctor`, or ask another node."
    )
