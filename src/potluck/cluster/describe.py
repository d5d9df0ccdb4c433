"""The cluster's state in the form that users see."""

from collections.abc import Mapping

import msgspec

from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, Placement
from potluck.core.plan import Constraints, Plan, Proposal
from potluck.core.shape import ModelShape
from potluck.core.views import (
    DeviceView,
    LinkView,
    ModelView,
    NodeView,
    PlacementView,
    PlanView,
    Prediction,
    ProposalView,
    StageView,
    UnusedView,
)


def nodes(cluster: Cluster) -> tuple[NodeView, ...]:
    names, used = cluster.names(), capacity.taken(cluster)
    return tuple(
        NodeView(
            names[member.id],
            member.id,
            tuple(
                DeviceView(
                    d.name, d.description, d.pool, member.memory[d.pool], used[member.id, d.pool]
                )
                for d in member.devices
            ),
            member.leaving,
        )
        for member in sorted(cluster.members.values(), key=lambda member: names[member.id])
    )


def links(cluster: Cluster) -> tuple[LinkView, ...]:
    names = cluster.names()
    return tuple(
        LinkView(names[sender], names[receiver], link.latency_ms, link.bytes_per_s)
        for (sender, receiver), link in capacity.links(cluster).items()
    )


def plan(plan: Plan, names: Mapping[str, str]) -> PlanView:
    stages = tuple(
        StageView(
            names[stage.node],
            stage.device,
            (stage.first, stage.end),
            sum(stage.memory.values()),
            stage.experts_in_ram,
            stage.prompt_gpu,
        )
        for stage in plan.stages
    )
    predicted = Prediction(plan.first_token_s, plan.tokens_per_s)
    return PlanView(stages, plan.context, plan.kv_type, predicted)


def placement(cluster: Cluster, order: Deployment, placement: Placement) -> PlacementView:
    ids = (stage.node for stage in placement.plan.stages)
    planned = plan(placement.plan, dict(zip(ids, placement.names, strict=True)))
    failure = health.failure_of(cluster, placement)
    state = health.state_of(cluster, placement)
    silent = "failed" if failure else "loading"
    stages = tuple(
        msgspec.structs.replace(
            stage, state=report.state if report else silent, progress=report and report.progress
        )
        for stage, report in zip(planned.stages, health.reports(cluster, placement), strict=True)
    )
    return PlacementView(
        stages,
        planned.context,
        planned.kv_cache,
        planned.predicted,
        id=placement.id,
        model=order.model.name,
        state=state,
        error=failure.message if failure else None,
        pinned=order.pinned,
        draft=order.draft.name if order.draft and placement.drafts else None,
        requests=sum(health.requests_of(cluster, placement).values()),
        activity=health.activity_of(cluster, placement),
        recovering=placement.recovered and state == "loading",
        embeds=_embeds(cluster, order),
    )


def _embeds(cluster: Cluster, order: Deployment) -> bool:
    holdings = (holding for member in cluster.members.values() for holding in member.holdings)
    return any(holding.embeds for holding in holdings if holding.model.key == order.model.key)


def stuck(cluster: Cluster) -> dict[str, str]:
    return {
        order.model.name: failure.message
        for order in cluster.deployments.values()
        if (failure := health.stuck(cluster, order))
    }


def proposal(
    proposal: Proposal,
    model: str,
    shape: ModelShape,
    constraints: Constraints,
    names: Mapping[str, str],
) -> ProposalView:
    return ProposalView(
        model,
        shape.weight_bytes,
        constraints.prompt_tokens,
        tuple(plan(replica, names) for replica in proposal.replicas),
        tuple(UnusedView(names[u.node], u.device, u.reason) for u in proposal.unused),
        plan(proposal.single, names) if proposal.single else None,
        shape.embeds,
    )


def models(cluster: Cluster) -> dict[str, ModelView]:
    """Every model that any member has part of, by key."""
    names = cluster.names()
    found: dict[str, ModelView] = {}
    for member in cluster.members.values():
        for holding in member.holdings:
            order = cluster.deployments.get(holding.model.key)
            view = ModelView(
                order.model.name if order and order.wanted else holding.model.name,
                holding.architecture,
                holding.quant,
                holding.revision,
                holding.total_bytes,
                {},
                holding.added_at,
                loaded=bool(order and health.alive(cluster, order)),
                embeds=holding.embeds,
            )
            view = found.setdefault(holding.model.key, view)
            view.held_bytes[names[member.id]] = holding.held_bytes
    return found
