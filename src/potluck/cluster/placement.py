"""Turning loads and unloads into deployments, by running the planner on the cluster as it is."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from potluck import planner
from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, ModelRef, Placement, Version
from potluck.core import memory
from potluck.core.errors import (
    BusyError,
    DoesNotFitError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.hardware import Correction, Disk
from potluck.core.plan import Drafting, LoadOptions, Plan, Proposal, memory_by_pool
from potluck.core.shape import ModelShape
from potluck.planner.prediction import ring_cost
from potluck.planner.problem import PlanInputs
from potluck.planner.propose import resized
from potluck.planner.solve import LEAST_CONTEXT

_WORTH_A_DRAFT = 0.98  # It must take a request's time below this share, since it costs memory.


class ModelInfo(Struct, frozen=True):
    """A model, with what the planner needs to know of it."""

    model: ModelRef
    shape: ModelShape
    disks: dict[str, Disk] = {}  # Of the members that lack the room for all of it.


class LoadRequest(Struct, frozen=True):
    """Asks the coordinator to place a model."""

    target: ModelInfo
    draft: ModelInfo | None
    options: LoadOptions
    pinned: bool  # From `potluck load`. Otherwise any placement with the context will do.
    corrections: dict[str, Correction] = {}  # By node, from its stages' own measurements.


class Decision(Struct, frozen=True):
    """How a load request can be met."""

    proposal: Proposal
    draft: ModelRef | None
    evicted: frozenset[str]  # Keys of the other models that must go.
    shrunk: tuple[Deployment, ...] = ()  # The other models that get a shorter context.


ReadModel = Callable[[ModelRef], ModelInfo]  # It may block, and raise a PotluckError.


def load(
    cluster: Cluster, request: LoadRequest, writer: str, read: ReadModel | None = None
) -> list[Deployment]:
    """The model's deployment first, then those of the models that it shrinks or displaces."""
    if existing := satisfied(cluster, request):
        if request.pinned and not existing.pinned:
            return [replace(existing, pinned=True, version=cluster.next_version(writer))]
        return [existing]
    decision = decide(cluster, request, read, writer)
    version, model = cluster.next_version(writer), request.target.model
    old = cluster.deployments.get(model.key)
    pinned = request.pinned or bool(old and old.pinned)
    placements = placements_of(cluster, request, decision)
    deployment = Deployment(model, version, request.options, pinned=pinned, draft=decision.draft)
    deployment = deployment.with_placements(cluster.members[writer].incarnation, (), placements)
    return [deployment, *displaced(cluster, decision, version)]


def displaced(cluster: Cluster, decision: Decision, version: Version) -> list[Deployment]:
    unloads = (unloading(cluster.deployments[key], version) for key in sorted(decision.evicted))
    return [*decision.shrunk, *unloads]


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
    will_do = has_context(cluster, deployment, request.options.constraints.context or 0)
    return deployment if unchanged or (will_do and not request.pinned) else None


def has_context(cluster: Cluster, deployment: Deployment, context: int) -> bool:
    """Whether it runs with at least this context, or was loaded with it."""
    running = min((p.plan.context for p in health.alive(cluster, deployment)), default=0)
    return max(running, deployment.options.constraints.context or 0) >= context


def decide(
    cluster: Cluster, request: LoadRequest, read: ReadModel | None = None, writer: str = ""
) -> Decision:
    """Automatic contexts make room first, if their models can be `read`. Then idle models that
    requests loaded do, as few and as long idle as will do."""
    model = request.target.model
    # An earlier revision under the same name is replaced.
    own = {key for key, d in cluster.deployments.items() if d.model.name == model.name}
    own.add(model.key)
    idle = [deployment.model.key for deployment in capacity.evictable(cluster)]
    paused = health.pauses(cluster, cluster.members)
    try:
        return plan_beside(cluster, request, own)
    except DoesNotFitError as error:
        does_not_fit = error
    except InvalidRequestError:
        if not paused:
            raise
        _attempt(_resumed(cluster), request, own)  # It raises if the pauses aren't the cause.
        raise UnavailableError(
            f"{paused} Loading {model.name} in that way needs it, so resume it first."
        ) from None
    shrunk, smallest = [], cluster
    others_auto = list(_automatic(cluster, own, read)) if read else []
    for ceiling in _ceilings(others_auto):
        shrunk = [_shrunk(cluster, *each, ceiling, writer) for each in others_auto]
        smallest = cluster.with_deployments(shrunk)
        # The others go on halving until the new model's own automatic context is as long.
        fair = min(ceiling, request.target.shape.trained_context - memory.CONTEXT_STEP)
        if (decision := _attempt(smallest, request, own)) and (
            request.options.constraints.context
            or ceiling == LEAST_CONTEXT
            or decision.proposal.replicas[0].context >= fair
        ):
            return _with_shrunk(cluster, request, decision, shrunk)
    for state, changed in ((cluster, []), (smallest, shrunk))[: 1 + bool(shrunk)]:
        if idle and (decision := _attempt(state, request, own | set(idle))):
            for key in reversed(idle):
                decision = _attempt(state, request, (decision.evicted | own) - {key}) or decision
            return _with_shrunk(cluster, request, decision, changed)
    in_use = capacity.unpinned(cluster)
    if in_use and _attempt(smallest, request, own | {each.model.key for each in in_use}):
        raise _busy(request, in_use)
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
    if paused and _attempt(_resumed(cluster), request, own | set(idle)):
        raise UnavailableError(f"{paused} {model.name} doesn't fit on the rest. {does_not_fit}")
    raise does_not_fit


def _resumed(cluster: Cluster) -> Cluster:
    members = {id: replace(member, pauses={}) for id, member in cluster.members.items()}
    return Cluster(members, cluster.deployments)


def _automatic(
    cluster: Cluster, ignoring: Collection[str], read: ReadModel
) -> Iterator[tuple[Deployment, LoadRequest]]:
    """The running models whose contexts the planner chose, and could choose shorter."""
    for key, deployment in cluster.deployments.items():
        is_long = any(p.plan.context > LEAST_CONTEXT for p in health.alive(cluster, deployment))
        if is_long and key not in ignoring and deployment.options.constraints.context is None:
            with contextlib.suppress(PotluckError):
                yield deployment, request_for(deployment, read)


def _ceilings(models: list[tuple[Deployment, LoadRequest]]) -> list[int]:
    """The powers of two below their longest context, from the highest down."""
    longest = max((p.plan.context for each, _ in models for p in each.placements), default=1)
    return [LEAST_CONTEXT << n for n in range(((longest - 1) // LEAST_CONTEXT).bit_length())][::-1]


def _shrunk(
    cluster: Cluster, deployment: Deployment, request: LoadRequest, context: int, writer: str
) -> Deployment:
    """Each stage keeps its device and its layers, so nothing has to be fetched."""
    shape, constraints = request.target.shape, deployment.options.constraints
    new = {}
    for old in health.alive(cluster, deployment):
        machines = [m for m in capacity.machines(cluster, (), old.corrections) if m.id in old.nodes]
        whole = len(machines) == len(old.nodes) and not health.is_paused(cluster, old)
        if old.plan.context > context and whole:
            extra, drafts = drafting(request, with_model=old.drafts)
            inputs = PlanInputs(shape, machines, capacity.links(cluster), constraints, extra)
            plan = resized(inputs, old.plan, context, drafts)
            new[old.id] = replace(old, plan=plan, shrunk=True, moved=True, recovered=False)
    incarnation = cluster.members[writer or cluster.coordinator].incarnation
    return deployment.with_placements(incarnation, new, new.values())


def _with_shrunk(
    cluster: Cluster, request: LoadRequest, decision: Decision, shrunk: list[Deployment]
) -> Decision:
    """Only models that share a pool with the new one shrink, and only between requests."""
    pools, needed = _pools(decision.proposal.replicas), []
    for new in shrunk:
        old = cluster.deployments[new.model.key]
        shared = pools & _pools(placement.plan for placement in old.placements)
        if shared and new != old and new.model.key not in decision.evicted:
            if any(health.requests_of(cluster, placement) for placement in old.placements):
                raise _busy(request, [old])
            needed.append(new)
    return replace(decision, shrunk=tuple(needed))


def _pools(plans: Iterable[Plan]) -> set[tuple[str, str]]:
    return set(memory_by_pool(plans))


def _busy(request: LoadRequest, others: list[Deployment]) -> BusyError:
    name, names = request.target.model.name, ", ".join(each.model.name for each in others)
    return BusyError(f"{name} needs memory that {names} is using. Try again shortly.")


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
    version = (max(cluster.floor, old.version[0] + 1 if old else 0), digest)
    revisions = [
        d for d in cluster.deployments.values() if d.model.name == model.name and d is not old
    ]
    return [
        Deployment(model, version, request.options, pinned=True, draft=draft),
        *(unloading(d, (d.version[0] + 1, digest)) for d in revisions if d.wanted),
    ]


def placements_of(cluster: Cluster, request: LoadRequest, decision: Decision) -> list[Placement]:
    drafts = decision.draft is not None
    return [placement_of(cluster, request, p, drafts=drafts) for p in decision.proposal.replicas]


def placement_of(cluster: Cluster, request: LoadRequest, plan: Plan, *, drafts: bool) -> Placement:
    shape, reader = request.target.shape, request.draft and request.draft.shape.reader
    machines, links, names = capacity.machines(cluster), capacity.links(cluster), cluster.names()
    return Placement(
        "",
        plan,
        tuple(cluster.members[stage.node].incarnation for stage in plan.stages),
        tuple(names[stage.node] for stage in plan.stages),
        ring_cost(memory.for_batches(shape, plan.batch_rows), machines, links, plan.stages),
        cluster.staying,
        drafts,
        sends_states=bool(drafts and reader and reader.layers),
    )


def unloading(deployment: Deployment, version: Version) -> Deployment:
    return Deployment(deployment.model, version, deployment.options, wanted=False)


def check_draft(target: ModelInfo, draft: ModelInfo) -> None:
    for each in (target, draft):
        if not each.shape.speculates:
            raise InvalidRequestError(
                f"{each.model.name} can't take a rejected draft token back, so it can neither "
                "draft nor have a draft. Use --draft none."
            )
    shape, reader = target.shape, draft.shape.reader
    if reader and not (
        draft.shape.vocabulary == shape.vocabulary
        and reader.width == shape.hidden_width * max(1, len(reader.layers))
        and all(0 < layer <= len(shape.layers) for layer in reader.layers)
    ):
        raise InvalidRequestError(
            f"{draft.model.name} was trained to draft for another model than "
            f"{target.model.name}. Choose one for this model, or --draft none."
        )


def drafting(request: LoadRequest, *, with_model: bool) -> tuple[int, Drafting | None]:
    """The memory that the head needs for a draft model, and how it drafts tokens."""
    target, draft = request.target.shape, request.draft if with_model else None
    if not (request.options.speculate and target.speculates):
        return 0, None
    if draft is None:
        return 0, Drafting(None)
    is_own = draft.model.key == request.target.model.key and target.mtp
    shape = memory.own_drafter(target) if is_own else draft.shape
    extra = memory.draft_bytes(shape, target)
    if shape.reader:  # It reads the model's output matrix, unless it has one.
        return extra, Drafting(
            replace(shape, output_bytes=shape.output_bytes or target.output_bytes)
        )
    return extra, Drafting(shape, not shape.has_vocabulary_of(target))


def _attempt(cluster: Cluster, request: LoadRequest, ignoring: Collection[str]) -> Decision | None:
    try:
        return plan_beside(cluster, request, ignoring)
    except DoesNotFitError:
        return None


def plan_beside(cluster: Cluster, request: LoadRequest, ignoring: Collection[str]) -> Decision:
    """A plan in the memory that is left by all models but those with these keys."""
    evicted, links = frozenset(ignoring) - {request.target.model.key}, capacity.links(cluster)
    freed = evicted if request.corrections else ignoring  # A corrected replica's siblings stay.
    machines = capacity.machines(cluster, freed, request.corrections, request.target.disks)
    stored = capacity.presence(cluster, request.target.model.key, None)
    if not machines:
        if any(member.pauses for member in cluster.members.values()):
            raise DoesNotFitError("No other node is available. `potluck resume` ends a pause.")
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
    if _request_s(drafted) > _WORTH_A_DRAFT * _request_s(plain):
        return Decision(plain, None, evicted)
    return Decision(drafted, request.draft.model, evicted)


def _request_s(proposal: Proposal) -> float:
    return max(planner.request_s(p.first_token_s, p.tokens_per_s) for p in proposal.replicas)


def request_for(deployment: Deployment, read: ReadModel) -> LoadRequest:
    draft = None
    if deployment.draft:
        with contextlib.suppress(PotluckError):  # Its node may be the one that has gone.
            draft = read(deployment.draft)
    return LoadRequest(read(deployment.model), draft, deployment.options, deployment.pinned)
