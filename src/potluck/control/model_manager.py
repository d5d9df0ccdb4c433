"""From a model's name to a placement that serves it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from potluck import planner
from potluck.cluster import describe, health, placement
from potluck.cluster.health import ModelWait
from potluck.cluster.placement import LoadRequest, ModelInfo
from potluck.cluster.recovery_policy import DISCOVERY_S
from potluck.cluster.state import Deployment, ModelRef
from potluck.control.state_sync import StateSync
from potluck.core.errors import (
    BusyError,
    DoesNotFitError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.plan import Constraints, LoadOptions
from potluck.core.views import Loaded, Progress, ProposalView, Working
from potluck.engine.layout import shape_of
from potluck.models.catalogue import check_draft, default_draft
from potluck.models.library import Library, Manifest, canonical_name
from potluck.models.names import is_gguf, parse_name
from potluck.planner.cluster_file import parse_cluster
from potluck.threads import in_thread

_ROOM_TIMEOUT_S = 120  # How long to wait for a model that is in use to give up its memory.
_STUCK_TIMEOUT_S = 3.0  # A user is watching a load, so it gives up sooner than a request does.
_MAX_BACKOFF_S = 120.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class ModelManager:
    """Resolves a model's name and options into a load request, and follows it until it serves.

    It runs on the node that was asked. The coordinator does the placing.
    """

    def __init__(self, library: Library, sync: StateSync, contexts: Mapping[str, int]) -> None:
        self._library = library
        self._sync = sync
        self._contexts = contexts  # The context last asked for with each model, by key.
        self._keys: dict[str, str] = {}  # Other names for loaded models, such as repo:Q8_0.

    def running(self, model: str) -> Deployment | None:
        name, deployments = canonical_name(model), self._sync.cluster.deployments
        key = self._keys.get(name)
        matches = (d for d in deployments.values() if d.model.name == name or d.model.key == key)
        return next((deployment for deployment in matches if deployment.wanted), None)

    async def load(
        self, model: str, options: LoadOptions | None, *, download: bool
    ) -> AsyncGenerator[Working | Loaded]:
        """With options, as a user asks: the model stays. Without, as a request needs it."""
        try:
            key = (await self.deploy(model, options, download=download)).key
        except DoesNotFitError as error:  # If it ran before, its recovery knows which node is gone.
            running = None if options else self.running(model)
            failure = running and health.stuck(self._sync.cluster, running)
            raise (DoesNotFitError(failure.message) if failure else error) from None
        wait = ModelWait()
        while (event := self._progress(key)) and isinstance(event, Working):
            cluster = self._sync.cluster
            if failure := health.given_up(cluster, cluster.deployments[key]):
                raise failure.error()
            wait.check(cluster, cluster.deployments[key], time.monotonic(), _STUCK_TIMEOUT_S)
            yield event
            await self._sync.wait_for_change(timeout_s=1)
        yield event

    async def deploy(self, model: str, options: LoadOptions | None, *, download: bool) -> ModelRef:
        """Returns once the model has a deployment, without waiting for its stages."""
        deployment, cluster = self.running(model), self._sync.cluster
        if (
            deployment
            and options is None
            and (health.alive(cluster, deployment) or not health.stuck(cluster, deployment))
        ):
            return await self._renewed(model, deployment, asked=download)
        manifest = await in_thread(lambda: self._library.resolve(model, download=download))
        self._keys[canonical_name(model)] = manifest.key
        request = await self._load_request(manifest, options, download=download)
        await self._with_fallback(request, options, self._place)
        return request.target.model

    async def _renewed(self, model: str, deployment: Deployment, *, asked: bool) -> ModelRef:
        """A folder that has changed, as when it was trained again, takes its old model's place.

        Unless that was `asked` for, the old one serves on where the new one can't.
        """
        name = parse_name(model)
        if not name.is_path or is_gguf(name.source):
            return deployment.model
        try:
            newer = await in_thread(
                lambda: self._library.newer(model, deployment.model.key, ask=asked)
            )
            if newer is None:
                return deployment.model
            request = await self._load_request(newer, deployment.options, download=asked)
            await self._with_fallback(replace(request, pinned=deployment.pinned), None, self._place)
        except PotluckError:
            if asked:
                raise
            return deployment.model
        self._keys[str(name)] = newer.key
        return request.target.model

    async def load_at_start(self, model: str, options: LoadOptions) -> None:
        """Keeps trying, since the hub, or the member that has the file, may come up later."""
        wait_s = DISCOVERY_S  # The other members may know of the model, or run it already.
        while True:
            await asyncio.sleep(wait_s)
            try:
                return await self._declare(model, options)
            except PotluckError as error:
                wait_s = min(2 * wait_s, _MAX_BACKOFF_S)
                log.warning("%s isn't loaded, and is tried again in %d s. %s", model, wait_s, error)

    async def _declare(self, model: str, options: LoadOptions) -> None:
        """Asks for the model to be kept, now or when there is room. What runs so is left alone."""
        manifest = await in_thread(lambda: self._library.resolve(model))
        self._keys[canonical_name(model)] = manifest.key
        request = await self._load_request(manifest, options, download=True)
        # A remembered context is left out, so that every member declares the same version.
        self._sync.apply(placement.declaring(self._sync.cluster, replace(request, options=options)))

    async def manifest(self, model: str) -> Manifest:
        if deployment := self.running(model):
            return await in_thread(lambda: self._library.manifest(deployment.model.key))
        return await in_thread(lambda: self._library.resolve(model, download=False))

    async def unload(self, model: str) -> str:
        deployment = self.running(model)
        if deployment is None:
            manifest = await in_thread(lambda: self._library.resolve(model, download=False))
            deployment = self._sync.cluster.deployments.get(manifest.key)
        if deployment is None or not deployment.wanted:
            raise ModelNotFoundError(f"{model} isn't loaded. `potluck status` shows what is.")
        await self._sync.unload(deployment.model.key)
        return deployment.model.name

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: tuple[str, bytes] | None
    ) -> ProposalView:
        described = parse_cluster(cluster_file[1], cluster_file[0]) if cluster_file else None
        manifest = await in_thread(lambda: self._library.resolve(model))
        request = await self._load_request(manifest, options, download=True)
        shape, constraints = request.target.shape, request.options.constraints
        if described:
            names = {machine.id: machine.name for machine in described[0]}
            extra, drafting = placement.drafting(request, with_model=options.draft is not None)
            proposal = await in_thread(
                lambda: planner.plan(
                    shape,
                    *described,
                    options.constraints,
                    head_extra_bytes=extra,
                    drafting=drafting,
                )
            )
        else:
            cluster = await self._sync.poll()
            names, read = cluster.names(), self._sync.read_model
            decision = await self._with_fallback(
                request,
                options,
                lambda request: in_thread(lambda: placement.decide(cluster, request, read)),
            )
            proposal = decision.proposal
        return describe.proposal(proposal, manifest.name, shape, constraints, names)

    async def _load_request(
        self, manifest: Manifest, asked: LoadOptions | None, *, download: bool
    ) -> LoadRequest:
        deployment = self._sync.cluster.deployments.get(manifest.key)
        options = asked or (
            deployment.options if deployment and deployment.wanted else LoadOptions()
        )
        if options.constraints.context is None and not options.forgets_context:
            context = self._contexts.get(manifest.key)
            options = replace(options, constraints=replace(options.constraints, context=context))
        target = await in_thread(lambda: _model_info(manifest))
        draft = await in_thread(lambda: self._draft(manifest, options, download=download))
        return LoadRequest(target, draft, options, pinned=asked is not None)

    def _draft(self, target: Manifest, options: LoadOptions, *, download: bool) -> ModelInfo | None:
        name = options.draft or default_draft(target.name)
        if name is None or name.lower() == "none" or not options.speculate:
            return None
        try:
            manifest = self._library.resolve(name, download=download)
            check_draft(target.header, manifest.header, name)
            draft = _model_info(manifest)
            if draft.shape.recurrent or shape_of(target.header).recurrent:
                raise InvalidRequestError(
                    "Recurrent layers can't take back a rejected draft token, so such a model can "
                    "neither draft nor have a draft. Use --draft none."
                )
            return draft
        except PotluckError as error:
            if options.draft:
                raise
            log.info("%s runs without a draft model: %s", target.name, error)
            return None

    async def _place(self, request: LoadRequest) -> None:
        deadline = time.monotonic() + _ROOM_TIMEOUT_S
        while True:
            try:
                return await self._sync.load(request)
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)

    async def _with_fallback(
        self,
        request: LoadRequest,
        asked: LoadOptions | None,
        attempt: Callable[[LoadRequest], Awaitable[T]],
    ) -> T:
        """If the load fails, tries again without the constraints remembered from an earlier one.

        The nodes that those counted on may have gone.
        """
        try:
            return await attempt(request)
        except (DoesNotFitError, InvalidRequestError):
            constraints = (
                asked.constraints
                if asked
                else Constraints(kv_type=request.options.constraints.kv_type)
            )
            if constraints == request.options.constraints:
                raise
        return await attempt(
            replace(request, options=replace(request.options, constraints=constraints))
        )

    def _progress(self, key: str) -> Working | Loaded:
        cluster = self._sync.cluster
        deployment = cluster.deployments[key]
        if not deployment.wanted:
            raise UnavailableError(f"{deployment.model.name} was unloaded while it was loading.")
        if not health.alive(cluster, deployment):
            return Working({deployment.model.name: Progress("waiting")})
        views = tuple(describe.placement(cluster, deployment, p) for p in deployment.placements)
        if all(view.state != "loading" for view in views):
            return Loaded(views)
        return Working(
            {
                f"{s.node} {s.device}, layers {s.layers[0]}-{s.layers[1] - 1}": s.progress
                or Progress("ready" if s.state == "ready" else "waiting")
                for view in views
                for s in view.stages
            }
        )


def _model_info(manifest: Manifest) -> ModelInfo:
    return ModelInfo(ModelRef(manifest.key, manifest.name), shape_of(manifest.header))
