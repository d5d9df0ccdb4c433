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
from potluck.cluster.state import Deployment, ModelRef
from potluck.control.coordinator import Coordinator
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
from potluck.models.catalogue import check_draft, default_draft
from potluck.models.library import Library, Manifest, canonical_name
from potluck.models.names import is_gguf, parse_name
from potluck.models.shape import shape_of
from potluck.planner.cluster_file import parse_cluster
from potluck.threads import in_thread

_ROOM_PATIENCE_S = 120  # How long to wait for a model that is in use to give up its memory.
_STUCK_PATIENCE_S = 3.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class ModelManager:
    def __init__(
        self,
        library: Library,
        sync: StateSync,
        coordinator: Coordinator,
        contexts: Mapping[str, int],
    ) -> None:
        self._contexts = contexts
        self._library = library
        self._sync = sync
        self._coordinator = coordinator
        self._keys: dict[str, str] = {}  # Other names for loaded models, such as repo:Q8_0.

    def running(self, model: str) -> Deployment | None:
        name, orders = canonical_name(model), self._sync.cluster.deployments
        key = self._keys.get(name)
        matches = (o for o in orders.values() if o.model.name == name or o.model.key == key)
        return next((order for order in matches if order.wanted), None)

    async def load(
        self, model: str, options: LoadOptions | None, *, download: bool
    ) -> AsyncGenerator[Working | Loaded]:
        """With options, as a user asks: the model stays. Without, as a request needs it."""
        key = (await self.order(model, options, download=download)).key
        wait = ModelWait()
        while (event := self._progress(key)) and isinstance(event, Working):
            cluster = self._sync.cluster
            if failure := health.given_up(cluster, cluster.deployments[key]):
                raise failure.error()
            wait.check(cluster, cluster.deployments[key], time.monotonic(), _STUCK_PATIENCE_S)
            yield event
            await self._sync.change(timeout_s=1)
        yield event

    async def order(self, model: str, options: LoadOptions | None, *, download: bool) -> ModelRef:
        """Returns once an order for the model stands, without waiting for its stages."""
        order, cluster = self.running(model), self._sync.cluster
        served = order and (health.alive(cluster, order) or not health.stuck(cluster, order))
        if order and served and options is None:
            return await self._renewed(model, order, asked=download)
        manifest = await in_thread(lambda: self._library.resolve(model, download=download))
        self._keys[canonical_name(model)] = manifest.key
        wish = await self._wish(manifest, options, download=download)
        await self._insist(wish, options, self._place)
        return wish.target.model

    async def _renewed(self, model: str, order: Deployment, *, asked: bool) -> ModelRef:
        """A folder that has changed, as when it was trained again, takes its old model's place.

        Unless that was `asked` for, the old one serves on where the new one can't.
        """
        name = parse_name(model)
        if not name.is_path or is_gguf(name.source):
            return order.model
        try:
            newer = await in_thread(lambda: self._library.newer(model, order.model.key, ask=asked))
            if newer is None:
                return order.model
            wish = await self._wish(newer, order.options, download=asked)
            await self._insist(replace(wish, pinned=order.pinned), None, self._place)
        except PotluckError:
            if asked:
                raise
            return order.model
        self._keys[str(name)] = newer.key
        return wish.target.model

    async def declare(self, model: str, options: LoadOptions) -> None:
        """Asks for the model to be kept, now or when there is room. What runs so is left alone."""
        manifest = await in_thread(lambda: self._library.resolve(model))
        self._keys[canonical_name(model)] = manifest.key
        wish = replace(await self._wish(manifest, options, download=True), options=options)
        self._sync.order(placement.declaring(self._sync.cluster, wish))

    async def unload(self, model: str) -> str:
        order = self.running(model)
        if order is None:
            manifest = await in_thread(lambda: self._library.resolve(model, download=False))
            order = self._sync.cluster.deployments.get(manifest.key)
        if order is None or not order.wanted:
            raise ModelNotFoundError(f"{model} isn't loaded. `potluck status` shows what is.")
        await self._coordinator.unload(order.model.key)
        return order.model.name

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: tuple[str, bytes] | None
    ) -> ProposalView:
        imagined = parse_cluster(cluster_file[1], cluster_file[0]) if cluster_file else None
        manifest = await in_thread(lambda: self._library.resolve(model))
        wish = await self._wish(manifest, options, download=True)
        shape, constraints = wish.target.shape, wish.options.constraints
        if imagined:
            names = {machine.id: machine.name for machine in imagined[0]}
            extra, guessing = placement.drafting(wish, with_model=options.draft is not None)
            proposal = await in_thread(
                lambda: planner.plan(
                    shape, *imagined, options.constraints, head_extra_bytes=extra, drafting=guessing
                )
            )
        else:
            cluster = await self._coordinator.survey()
            names = cluster.names()
            decision = await self._insist(
                wish, options, lambda wish: in_thread(lambda: placement.decide(cluster, wish))
            )
            proposal = decision.proposal
        return describe.proposal(proposal, manifest.name, shape, constraints, names)

    async def _wish(
        self, manifest: Manifest, asked: LoadOptions | None, *, download: bool
    ) -> LoadRequest:
        order = self._sync.cluster.deployments.get(manifest.key)
        options = asked or (order.options if order and order.wanted else LoadOptions())
        if options.constraints.context is None:
            context = self._contexts.get(manifest.key)
            options = replace(options, constraints=replace(options.constraints, context=context))
        target = await in_thread(lambda: _candidate(manifest))
        draft = await in_thread(lambda: self._draft(manifest, options, download=download))
        return LoadRequest(target, draft, options, pinned=asked is not None)

    def _draft(self, target: Manifest, options: LoadOptions, *, download: bool) -> ModelInfo | None:
        name = options.draft or default_draft(target.name)
        if name is None or name.lower() == "none" or not options.speculate:
            return None
        try:
            manifest = self._library.resolve(name, download=download)
            check_draft(target.header, manifest.header, name)
            return _candidate(manifest)
        except PotluckError as error:
            if options.draft:
                raise
            log.info("%s runs without a draft model: %s", target.name, error)
            return None

    async def _place(self, wish: LoadRequest) -> None:
        deadline = time.monotonic() + _ROOM_PATIENCE_S
        while True:
            try:
                return await self._coordinator.load(wish)
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)

    async def _insist(
        self,
        wish: LoadRequest,
        asked: LoadOptions | None,
        attempt: Callable[[LoadRequest], Awaitable[T]],
    ) -> T:
        """What was only remembered gives way, since the nodes that it counted on may have gone."""
        try:
            return await attempt(wish)
        except (DoesNotFitError, InvalidRequestError):
            constraints = (
                asked.constraints
                if asked
                else Constraints(kv_type=wish.options.constraints.kv_type)
            )
            if constraints == wish.options.constraints:
                raise
        return await attempt(replace(wish, options=replace(wish.options, constraints=constraints)))

    def _progress(self, key: str) -> Working | Loaded:
        cluster = self._sync.cluster
        order = cluster.deployments[key]
        if not order.wanted:
            raise UnavailableError(f"{order.model.name} was unloaded while it was loading.")
        if not health.alive(cluster, order):
            return Working({order.model.name: Progress("waiting")})
        views = tuple(describe.placement(cluster, order, p) for p in order.placements)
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


def _candidate(manifest: Manifest) -> ModelInfo:
    return ModelInfo(ModelRef(manifest.key, manifest.name), shape_of(manifest.header))
