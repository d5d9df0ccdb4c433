"""From a model's name to a placement that serves it."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from potluck import planner
from potluck.cluster import describe, health, imagined, placement
from potluck.cluster.health import ModelWait
from potluck.cluster.placement import LoadRequest, ModelInfo
from potluck.cluster.recovery_policy import DISCOVERY_S
from potluck.cluster.state import Cluster, Deployment, ModelRef
from potluck.control.model_names import ModelNames
from potluck.control.state_sync import StateSync
from potluck.core.errors import (
    BusyError,
    DiskError,
    DoesNotFitError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.plan import Constraints, LoadOptions
from potluck.core.views import Loaded, Progress, ProposalView, Working
from potluck.engine.layout import check_states
from potluck.models.catalogue import default_draft
from potluck.models.library import Library, Manifest
from potluck.models.names import is_gguf, parse_name
from potluck.planner.cluster_file import ClusterFile, parse_cluster
from potluck.planner.solve import LEAST_CONTEXT
from potluck.threads import SingleFlight, in_thread

_ROOM_TIMEOUT_S = 120  # How long to wait for a model that is in use to give up its memory.
_STUCK_TIMEOUT_S = 3.0  # A user is watching a load, so it gives up sooner than a request does.
_MAX_BACKOFF_S = 120.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class ModelManager:
    """Resolves a model's name and options into a load request, and follows it until it serves.

    It runs on the node that was asked. The coordinator does the placing.
    """

    def __init__(
        self, library: Library, sync: StateSync, names: ModelNames, contexts: Mapping[str, int]
    ) -> None:
        self._library = library
        self._sync = sync
        self._names = names
        self._contexts = contexts  # The context last asked for with each model, by key.
        self._keys: dict[str, str] = {}  # Other names for loaded models, such as repo:Q8_0.
        self._deploying = SingleFlight[ModelRef]()
        self._extending = SingleFlight[None]()
        # Longer contexts that were tried lately, each with the state in which it was.
        self._tried = deque[object](maxlen=64)

    async def running(self, model: str) -> Deployment | None:
        return self.running_as(await self._names.spelling(model))

    def running_as(self, name: str) -> Deployment | None:
        """For a name in the cluster's spelling."""
        key, deployments = self._keys.get(name), self._sync.cluster.deployments
        matches = (d for d in deployments.values() if d.model.name == name or d.model.key == key)
        return next((deployment for deployment in matches if deployment.wanted), None)

    async def load(
        self, model: str, options: LoadOptions | None, *, download: bool
    ) -> AsyncGenerator[Working | Loaded]:
        """With options, as a user asks: the model stays. Without, as a request needs it."""
        try:
            deployed = await self.deploy(model, options, download=download)
        except DoesNotFitError as error:  # If it ran before, its recovery knows which node is gone.
            running = None if options else await self.running(model)
            failure = running and health.stuck(self._sync.cluster, running)
            raise (DoesNotFitError(failure.message) if failure else error) from None
        wait = ModelWait()
        while deployment := self._sync.cluster.wanted(deployed.key):
            cluster = self._sync.cluster
            if isinstance(event := _progress(cluster, deployment), Loaded):
                yield event
                return
            if failure := health.given_up(cluster, deployment):
                raise failure.error()
            wait.check(cluster, deployment, time.monotonic(), _STUCK_TIMEOUT_S)
            yield event
            await self._sync.wait_for_change(timeout_s=1)
        raise UnavailableError(f"{deployed.name} was unloaded while it was loading.")

    async def deploy(self, model: str, options: LoadOptions | None, *, download: bool) -> ModelRef:
        """Returns once the model has a deployment, without waiting for its stages."""
        asked = await self._names.spelling(model), options, download
        return await self._deploying.run(asked, partial(self._deploy, *asked))

    async def _deploy(self, name: str, options: LoadOptions | None, download: bool) -> ModelRef:
        deployment, cluster = await self.running(name), self._sync.cluster
        if (
            deployment
            and options is None
            and (health.alive(cluster, deployment) or not health.stuck(cluster, deployment))
        ):
            return await self._renewed(name, deployment, asked=download)
        manifest = await self._names.resolve(name, download=download)
        request = await self._load_request(manifest, options, download=download)
        try:
            await self._with_fallback(request, options, self._place)
        except DoesNotFitError as error:
            if download:  # A request mustn't wait for the hub.
                raise await in_thread(
                    partial(self._advised, error, request, self._decide)
                ) from None
            raise
        self._note_key(name, manifest.key)
        return request.target.model

    async def ensure_context(self, name: str, context: int, *, download: bool = False) -> None:
        """Loads the model as usual, and again if that gave it less than this context.

        So one client's small context never limits another. It gets no more than it was trained for.
        If that doesn't fit, or a user has loaded the model, nothing changes.
        """
        if not self.running_as(name):
            with suppress(DoesNotFitError):  # This context may be shorter than the usual least.
                await self.deploy(name, None, download=download)
        if (deployment := self.running_as(name)) and (
            deployment.pinned
            or placement.has_context(self._sync.cluster, deployment, context)
            or self._attempt(deployment, context) in self._tried
        ):
            return
        asked = name, context, download
        await self._extending.run(asked, partial(self._extend, *asked))

    async def _extend(self, name: str, context: int, download: bool) -> None:
        manifest = await self._names.resolve(name, download=download)
        request = await self._load_request(manifest, None, download=download)
        wanted = max(context, request.options.constraints.context or 0)
        wanted = min(wanted, request.target.shape.trained_context)
        try:
            await self._sync.load(replace(request, options=_with_context(request.options, wanted)))
        except BusyError:  # The next request may find the memory free.
            return
        except (DoesNotFitError, DiskError, InvalidRequestError) as error:
            log.info("%s doesn't get a context of %d. %s", name, wanted, error)
        self._note_key(name, manifest.key)
        if deployment := self.running_as(name):
            self._tried.append(self._attempt(deployment, context))

    def _attempt(self, deployment: Deployment, context: int) -> object:
        """Trying again is of no use until a member or a model has come or gone."""
        cluster = self._sync.cluster
        return (
            deployment.model.key,
            deployment.version,
            context,
            cluster.staying,
            cluster.used_keys(),
        )

    def _note_key(self, name: str, key: str) -> None:
        wanted = self._sync.cluster.wanted
        self._keys = {name: key for name, key in self._keys.items() if wanted(key)} | {name: key}

    async def _renewed(self, model: str, deployment: Deployment, *, asked: bool) -> ModelRef:
        """A folder that has changed, as when it was trained again, takes its old model's place.

        So does a link to another file, if that was `asked` for. Unless it was, the old one serves
        on where the new one can't.
        """
        name = parse_name(model)
        if not name.is_path or (
            is_gguf(name.source) and not (asked and await in_thread(Path(name.source).is_symlink))
        ):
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
        self._note_key(model, newer.key)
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
        model, options = await self.spelt_out(model, options)
        manifest = await self._names.resolve(model, download=True)
        request = await self._load_request(manifest, options, download=True)
        # A remembered context is left out, so that every member declares the same version.
        self._sync.apply(placement.declaring(self._sync.cluster, replace(request, options=options)))
        self._note_key(await self._names.spelling(model), manifest.key)

    async def spelt_out(self, model: str, options: LoadOptions) -> tuple[str, LoadOptions]:
        """A user's load with full names, and with its alias's context unless it has its own."""
        name, alias = await self._names.target_to_open(model)
        if options.draft and options.draft.lower() != "none":
            options = replace(options, draft=(await self._names.target_to_open(options.draft))[0])
        context = alias.parameters.num_ctx if alias else None
        if context and options.constraints.context is None and not options.forgets_context:
            manifest = await self._names.resolve(name, download=True)
            shape = (await in_thread(partial(self._read, manifest))).shape
            options = _with_context(options, min(context, shape.trained_context))
        return name, options

    async def manifest(self, model: str) -> Manifest:
        if deployment := await self.running(model):
            return await in_thread(lambda: self._library.manifest(deployment.model.key))
        return await self._names.resolve(model, download=False)

    async def unload(self, model: str) -> str:
        deployment = await self.running(model)
        if deployment is None:
            manifest = await self._names.resolve(model, download=False)
            deployment = self._sync.cluster.wanted(manifest.key)
        if deployment is None:
            raise ModelNotFoundError(f"{model} isn't loaded. `potluck status` shows what is.")
        await self._sync.unload(deployment.model.key)
        return deployment.model.name

    async def plan(
        self, model: str, options: LoadOptions, file: ClusterFile | None
    ) -> ProposalView:
        described = parse_cluster(file.data, file.name) if file and not file.adds else None
        manifest = await self._names.resolve(model, download=True)
        cluster = await self._sync.poll()
        if file and file.adds:
            cluster = await in_thread(partial(imagined.with_machines, cluster, file))
        request = await self._load_request(manifest, options, download=True)

        def propose(request: LoadRequest) -> placement.Decision:
            if not described:
                return placement.decide(cluster, request, self._sync.read_model)
            draft = request.draft.model if request.draft and options.draft else None
            extra, drafts = placement.drafting(request, with_model=draft is not None)
            inputs = request.target.shape, *described, options.constraints
            proposal = planner.plan(*inputs, head_extra_bytes=extra, drafting=drafts)
            return placement.Decision(proposal, draft, frozenset())

        try:
            decision = await self._with_fallback(
                request, options, lambda request: in_thread(partial(propose, request))
            )
        except DoesNotFitError as error:
            raise await in_thread(partial(self._advised, error, request, propose)) from None
        names = cluster.names()
        names |= {machine.id: machine.name for machine in described[0]} if described else {}
        shape, constraints = request.target.shape, request.options.constraints
        view = describe.proposal(decision.proposal, manifest.name, shape, constraints, names)
        return replace(view, draft=decision.draft.name if decision.draft else None)

    def _decide(self, request: LoadRequest) -> placement.Decision:
        return placement.decide(self._sync.cluster, request, self._sync.read_model)

    def _advised(
        self, error: DoesNotFitError, request: LoadRequest, plan: Callable[[LoadRequest], object]
    ) -> DoesNotFitError:
        """Adds the largest of the model's other quantisations that fits, by planning with it."""

        def fits(name: str) -> bool:
            try:
                plan(replace(request, target=self._read(self._library.resolve(name))))
            except PotluckError:
                return False
            return True

        # Most models that don't fit are far too large, so the smallest is tried first.
        names = self._library.smaller_variants(request.target.model.key)
        if not names or not fits(names[-1]):
            return error
        name = names[bisect_left(names, True, hi=len(names) - 1, key=fits)]
        return type(error)(f"{error}\nA smaller quantisation would fit: {name}")

    def _read(self, manifest: Manifest) -> ModelInfo:
        return self._sync.read_model(ModelRef(manifest.key, manifest.name))

    async def _load_request(
        self, manifest: Manifest, asked: LoadOptions | None, *, download: bool
    ) -> LoadRequest:
        deployment = self._sync.cluster.wanted(manifest.key)
        options = asked or (deployment.options if deployment else LoadOptions())
        if options.constraints.context is None and not options.forgets_context:
            context = self._contexts.get(manifest.key)
            options = _with_context(options, context)
        target = await in_thread(lambda: self._read(manifest))
        if target.shape.reader:
            raise InvalidRequestError(
                f"{manifest.name} only drafts tokens for another model. Load that model, and name "
                "this one with --draft."
            )
        draft = await self._draft(manifest, target, options, download=download)
        return LoadRequest(target, draft, options, pinned=asked is not None)

    async def _draft(
        self, manifest: Manifest, target: ModelInfo, options: LoadOptions, *, download: bool
    ) -> ModelInfo | None:
        """A model that drafts with its own MTP layer is its own draft model."""
        if (options.draft or "").lower() == "none" or not options.speculate:
            return None
        if not options.draft and target.shape.mtp:
            return target
        usual = (*manifest.drafters, default_draft(target.model.name, target.shape))
        for name in [options.draft] if options.draft else filter(None, usual):
            try:
                found = await self._names.resolve(name, download=download)
                draft = await in_thread(partial(self._read, found))
                placement.check_draft(target, draft)
                if draft.shape.reader and (layers := draft.shape.reader.layers):
                    await in_thread(partial(check_states, manifest.header, layers))
                return draft
            except PotluckError as error:
                if options.draft:
                    raise
                log.info("%s doesn't get the draft model %s: %s", target.model.name, name, error)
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
        except (DoesNotFitError, DiskError, InvalidRequestError) as error:
            first, remembered = error, request.options.constraints
        constraints = asked.constraints if asked else Constraints(kv_type=remembered.kv_type)
        if constraints == remembered:
            raise first
        try:
            options = replace(request.options, constraints=constraints)
            return await attempt(replace(request, options=options))
        except DoesNotFitError:  # The shorter of the two contexts says how little would do.
            if remembered.split is None and (remembered.context or LEAST_CONTEXT) < LEAST_CONTEXT:
                raise first from None
            raise


def _with_context(options: LoadOptions, context: int | None) -> LoadOptions:
    constraints = replace(options.constraints, context=context)
    return replace(options, constraints=constraints, forgets_context=False)


def _progress(cluster: Cluster, deployment: Deployment) -> Working | Loaded:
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
