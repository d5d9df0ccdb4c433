"""The cluster's state in the form that users see: views of it, and a log of its changes."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, Member, Placement
from potluck.core import views
from potluck.core.hardware import RAM, Device, total_bytes
from potluck.core.plan import Constraints, Plan, Proposal
from potluck.core.shape import ModelShape

_KEPT_EVENTS = 50
_STUCK_AFTER_S = 10.0  # A node that only restarts is back sooner, and raises no alarm.


def nodes(cluster: Cluster) -> tuple[views.NodeView, ...]:
    names, used = cluster.names(), capacity.taken(cluster)
    return tuple(
        views.NodeView(
            names[member.id],
            member.id,
            tuple(_device(member, d, used[member.id, d.pool]) for d in member.devices),
            member.leaving,
            paused=health.pauses(cluster, [member.id]) if member.pauses else None,
            version=member.version,
            store_bytes=member.store_bytes,
            cache_bytes=member.cache_bytes,
            disk_free_bytes=member.disk_bytes,
        )
        for member in sorted(cluster.members.values(), key=lambda member: names[member.id])
    )


def _device(member: Member, device: Device, planned: int) -> views.DeviceView:
    pool, room = device.pool, member.memory[device.pool]
    if pool == RAM:
        size, used = room + member.own_bytes, member.resident_bytes
    else:
        workers = sum(memory.get(pool, 0) for memory in member.reserved.values())
        size, used = room, workers + sum(spec.stage.memory.get(pool, 0) for spec in member.hot)
    pause = member.pauses.get(device.name)
    free = 0 if pause else max(0, room - planned)
    return views.DeviceView(device.name, device.description, pool, size, used, planned, free, pause)


def links(cluster: Cluster) -> tuple[views.LinkView, ...]:
    names = cluster.names()
    return tuple(
        views.LinkView(names[sender], names[receiver], link.latency_ms, link.bytes_per_s)
        for (sender, receiver), link in capacity.links(cluster).items()
    )


def plan(plan: Plan, names: Mapping[str, str]) -> views.PlanView:
    stages = tuple(
        views.StageView(
            names[stage.node],
            stage.device,
            (stage.first, stage.end),
            total_bytes(stage.memory),
            stage.experts_in_ram,
            stage.prompt_gpu,
            kept_experts=stage.kept_experts,
            draft_device=stage.draft_device,
        )
        for stage in plan.stages
    )
    predicted = views.Prediction(plan.first_token_s, plan.tokens_per_s)
    return views.PlanView(stages, plan.context, plan.kv_type, predicted)


def placement(
    cluster: Cluster, deployment: Deployment, placement: Placement
) -> views.PlacementView:
    ids = (stage.node for stage in placement.plan.stages)
    planned = plan(placement.plan, dict(zip(ids, placement.names, strict=True)))
    failure = health.failure_of(cluster, placement)
    state = health.state_of(cluster, placement)
    drafts = placement.drafts and not any(
        report and report.dropped_draft for report in health.reports(cluster, placement)
    )
    unreported = "failed" if failure else "loading"
    stages = tuple(
        msgspec.structs.replace(
            stage, state=report.state if report else unreported, progress=report and report.progress
        )
        for stage, report in zip(planned.stages, health.reports(cluster, placement), strict=True)
    )
    return views.PlacementView(
        stages,
        planned.context,
        planned.kv_cache,
        planned.predicted,
        id=placement.id,
        model=deployment.model.name,
        state=state,
        error=failure.message if failure else None,
        pinned=deployment.pinned,
        draft=deployment.draft.name if deployment.draft and drafts else None,
        requests=sum(health.requests_of(cluster, placement).values()),
        activity=health.activity_of(cluster, placement),
        recovering=placement.recovered and state == "loading",
        embeds=_embeds(cluster, deployment),
        context_remembered=deployment.options.constraints.context == placement.plan.context,
        cost=placement.cost,
    )


def _embeds(cluster: Cluster, deployment: Deployment) -> bool:
    holdings = (holding for member in cluster.members.values() for holding in member.holdings)
    return any(holding.embeds for holding in holdings if holding.model.key == deployment.model.key)


def stuck(cluster: Cluster) -> dict[str, str]:
    return {
        deployment.model.name: failure.message
        for deployment in cluster.deployments.values()
        if (failure := health.stuck(cluster, deployment))
    }


def proposal(
    proposal: Proposal,
    model: str,
    shape: ModelShape,
    constraints: Constraints,
    names: Mapping[str, str],
) -> views.ProposalView:
    return views.ProposalView(
        model,
        shape.weight_bytes,
        constraints.prompt_tokens,
        tuple(plan(replica, names) for replica in proposal.replicas),
        tuple(views.UnusedView(names[u.node], u.device, u.reason) for u in proposal.unused),
        plan(proposal.single, names) if proposal.single else None,
        shape.embeds,
    )


def models(cluster: Cluster) -> dict[str, views.ModelView]:
    """Every model that any member has part of, by key."""
    names = cluster.names()
    found: dict[str, views.ModelView] = {}
    for member in cluster.members.values():
        for holding in member.holdings:
            deployment = cluster.deployments.get(holding.model.key)
            view = views.ModelView(
                deployment.model.name if deployment and deployment.wanted else holding.model.name,
                holding.architecture,
                holding.quant,
                holding.revision,
                holding.total_bytes,
                {},
                holding.added_at,
                loaded=bool(deployment and health.alive(cluster, deployment)),
                embeds=holding.embeds,
            )
            view = found.setdefault(holding.model.key, view)
            view.held_bytes[names[member.id]] = holding.held_bytes
            found[holding.model.key] = replace(
                view,
                sees_pictures=view.sees_pictures or holding.projector is not None,
                found=view.found or holding.found,
            )
    return found


class EventLog:
    """The latest events as one node saw them, found by comparing each state with the last."""

    def __init__(self) -> None:
        self.events: deque[views.Event] = deque(maxlen=_KEPT_EVENTS)
        self._names: dict[str, str] = {}
        self._states: dict[str, str] = {}
        self._wanted: dict[str, str] = {}
        self._stuck_since: dict[str, float | None] = {}  # None once it has been logged.

    def watch(self, cluster: Cluster, now: float) -> list[views.Event]:
        """Gives the new events."""
        found = [*self._of_members(cluster, now), *self._of_placements(cluster, now)]
        found += self._of_deployments(cluster, now)
        self.events += found
        return found

    def _of_members(self, cluster: Cluster, now: float) -> Iterator[views.Event]:
        before, self._names = self._names, cluster.names()
        for id in before.keys() - self._names.keys():
            yield views.Event(now, "left", before[id], f"{before[id]} left.")
        for id in self._names.keys() - before.keys():
            yield views.Event(now, "joined", self._names[id], f"{self._names[id]} joined.")

    def _of_placements(self, cluster: Cluster, now: float) -> Iterator[views.Event]:
        before, self._states = self._states, {}
        for deployment, placement in cluster.placements():
            state = health.state_of(cluster, placement)
            if before.get(placement.id) in ("ready", "failed") and state != "failed":
                state = "ready"
            if state != before.get(placement.id):
                yield _change(cluster, deployment, placement, state, now)
            self._states[placement.id] = state

    def _of_deployments(self, cluster: Cluster, now: float) -> Iterator[views.Event]:
        before = self._wanted
        self._wanted = {key: d.model.name for key, d in cluster.deployments.items() if d.wanted}
        for name in map(before.__getitem__, before.keys() - self._wanted.keys()):
            yield views.Event(now, "unloaded", name, f"{name} was unloaded.")
        known, self._stuck_since = self._stuck_since, {}
        for key, deployment in cluster.deployments.items():
            if failure := health.stuck(cluster, deployment):
                since = self._stuck_since[key] = known.get(key, now)
                if since is not None and now - since >= _STUCK_AFTER_S:
                    self._stuck_since[key] = None
                    yield views.Event(now, "stuck", deployment.model.name, failure.message)


def _change(
    cluster: Cluster, deployment: Deployment, placement: Placement, state: str, now: float
) -> views.Event:
    name, where = deployment.model.name, ", ".join(dict.fromkeys(placement.names))
    if failure := health.failure_of(cluster, placement):
        kind: Literal["loading", "lost"] = "lost"
        if health.is_underestimated(cluster, placement):
            kind = "loading"
        return views.Event(now, kind, name, f"{name}: {failure.message}")
    if state == "ready":
        return views.Event(now, "ready", name, f"{name} is ready on {where}.")
    if placement.recovered:
        return views.Event(now, "recovering", name, f"{name} is recovering on {where}.")
    return views.Event(now, "loading", name, f"{name} is loading on {where}.")
