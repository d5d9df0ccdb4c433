"""A node: its parts wired together, and what the HTTP API may ask of it."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from potluck.api.auth import CALLER
from potluck.cluster import capacity, describe, health
from potluck.cluster.state import Member
from potluck.control.aliases import Aliases
from potluck.control.inventory import Inventory, Prefetcher
from potluck.control.keep_alive import KeepAlive
from potluck.control.model_manager import ModelManager
from potluck.control.model_names import ModelNames
from potluck.control.pauses import Pauses
from potluck.control.persistence import DeploymentStore
from potluck.control.power import KeepAwake, Waker, has_work
from potluck.control.state_sync import StateSync
from potluck.core.administration import PruneView
from potluck.core.aliases import Alias
from potluck.core.hardware import CPU
from potluck.core.jobs import JobSpec, JobView
from potluck.core.plan import LoadOptions
from potluck.core.protocol import PROTOCOL
from potluck.core.requests import ChatEvent, ChatRequest, Embeddings, EmbedRequest, Tokens
from potluck.core.views import Check, ClusterView, ModelView, NodeView, ProgressEvent, ProposalView
from potluck.engine.cores import default_threads
from potluck.engine.host import keep_little_freed_memory
from potluck.engine.installation import has_extra
from potluck.engine.quantise import quantise
from potluck.ggml.location import PIN
from potluck.jobhost.processes import HostEnvironment, WorkerHost
from potluck.jobhost.router import PacketRouter
from potluck.jobhost.service import JobService, with_thinned_curves
from potluck.jobhost.store import JobStore
from potluck.jobs.nodes import check_nodes
from potluck.mesh import wake
from potluck.mesh.identity import Invitation, load_identity
from potluck.mesh.mesh import Mesh
from potluck.mesh.runtime import MeshSettings
from potluck.models.library import Library, Manifest
from potluck.node import hardware
from potluck.node.calibration import Calibration
from potluck.node.hardware import Hardware
from potluck.node.home import Home
from potluck.node.settings import Settings, parse_entry
from potluck.node.signals import MachineSignals
from potluck.planner.cluster_file import ClusterFile
from potluck.process.supervisor import family_resident_bytes
from potluck.serving.defaults import Defaults, with_defaults
from potluck.serving.embeddings import Embedder
from potluck.serving.requests import Chats, RequestClient
from potluck.stage.manager import StageManager
from potluck.stage.stage_process import StageEnvironment
from potluck.threads import in_thread

_UNUSED_AFTER_S = 600.0  # A model without a request for this long no longer keeps a node up.

log = logging.getLogger(__name__)


class Node:
    """Builds a node's parts, and starts and stops them in order. It lives on the event loop."""

    def __init__(self, settings: Settings, home: Home, secret: str | None) -> None:
        self._settings = settings
        self._home = home
        invitation = Invitation.parse(settings.join) if settings.join else None
        identity = load_identity(home.path, invitation.secret if invitation else secret)
        mesh_settings = MeshSettings(
            name=settings.name,
            bind=settings.bind,
            port=settings.mesh_port,
            peers=settings.peer + (invitation.addresses if invitation else ()),
            advertise=settings.advertise,
            discovery=not settings.no_discovery,
            version=f"protocol {PROTOCOL}, engine {PIN}",
        )
        self._mesh = Mesh(identity, mesh_settings, home.path)
        self._library = Library(home.path / "models", quantise, self._mesh, settings.disk_bytes)
        self._started_at = time.time()
        self._version = version("potluck")
        self._has_extra = has_extra()
        self._wired = False

    async def start(self) -> None:
        keep_little_freed_memory()
        mesh, library, settings = self._mesh, self._library, self._settings
        self._hardware = hardware = await in_thread(lambda: Hardware(settings))
        self._calibration = await in_thread(lambda: Calibration(self._home.path, hardware.devices))
        name, threads, limits = settings.name, hardware.cores.threads, hardware.memory.limits()
        self._limits = limits  # The stages and the workers share it, so it is changed in place.
        restore = not settings.no_restore
        store = await in_thread(lambda: DeploymentStore(self._home.path, restore=restore))
        # The stages call back into two parts that are built from them.
        stage_environment = StageEnvironment(
            name,
            mesh,
            library,
            threads,
            lambda: sync.local_change(),
            lambda: inventory.refresh(),
            self._home.path / "caches",
            settings.cache_bytes,
        )
        self._stages = StageManager(stage_environment, limits, standby=not settings.no_standby)
        self._sync = sync = StateSync(
            mesh, library, self._stages.reconciler, store, self._describe, self._refresh_room
        )
        devices = [device.name for device in hardware.devices]
        self._pauses = Pauses(mesh, sync, self._home.path, devices, self._refresh_memory)
        await self._pauses.restore()
        self._aliases = Aliases(mesh, self._home.path)
        await self._aliases.restore()
        self._names = names = ModelNames(library, sync, self._aliases, self._caller_is_local)
        self._inventory = inventory = Inventory(
            library, mesh, sync, names, store, self._home.path / "caches"
        )
        self._models = ModelManager(library, sync, names, store.contexts)
        self._keep_alive = KeepAlive(mesh, sync, self._models, settings.keep_alive_s)
        self._awake = KeepAwake(lambda s: self._jobs.busy or has_work(sync.cluster, mesh.id, s))
        self._waker = Waker(mesh, sync, names, self._models, settings.patience)
        self._cards = wake.Cards(mesh.bind)
        self._defaults = Defaults(library, self._models)
        self._requests = RequestClient(mesh, sync, self._models, settings.patience)
        self._chats = Chats(library, sync, self._requests)
        self._embedder = Embedder(self._models, self._requests)
        host = HostEnvironment(mesh, sync, PacketRouter(mesh), JobStore(self._home.path))
        self._jobs = JobService(WorkerHost(host, limits, sync.unload))
        self._wired = True
        await in_thread(inventory.refresh)
        sync.publish()
        await in_thread(mesh.start)
        library.scan(list(map(Path, settings.model_dir)), usual=not settings.no_scan)

    async def keep_up(self) -> None:
        """Runs for as long as the node does."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sync.run())
            tasks.create_task(self._pauses.run())
            if self._settings.yield_:
                signals = await in_thread(lambda: MachineSignals(self._settings.yield_below_bytes))
                quiet_s = self._settings.yield_quiet
                tasks.create_task(self._pauses.run_yielding(signals.read, quiet_s))
            tasks.create_task(self._keep_alive.run())
            tasks.create_task(self._awake.run())
            if self._settings.allow_wake:
                tasks.create_task(self._cards.run())
            for entry in self._settings.load:
                tasks.create_task(self._models.load_at_start(*parse_entry(entry)))
            if not self._settings.no_standby:
                refresh = self._inventory.refresh
                prefetcher = Prefetcher(self._mesh.id, self._library, self._sync, refresh)
                tasks.create_task(prefetcher.run())

    async def drain(self) -> None:
        """Beside `keep_up`: take no new request, and finish or hand over those under way."""
        sync, id = self._sync, self._mesh.id
        sync.leave()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain):
                if not self._requests.busy and not health.is_needed(await sync.poll(), id):
                    return
                log.info("Finishing the requests under way. Ctrl-C stops at once.")
                while self._requests.busy or health.is_needed(sync.cluster, id):
                    await sync.wait_for_change(timeout_s=0.1)
                await self._stages.hand_over()

    def resume_jobs(self) -> None:
        self._jobs.resume()

    async def pause_jobs(self, grace_s: float) -> None:
        """Its own jobs save and end. Other leaders see that it is leaving, and stop workers."""
        ending, workers = self._jobs.stop(grace_s), self._jobs.workers
        if ending or workers.training:
            log.info("Jobs are saving their work. Ctrl-C stops at once.")
            self._sync.leave()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while workers.training:
                    await self._sync.wait_for_change(timeout_s=0.1)
        if ending:
            await asyncio.wait(ending)

    @property
    def in_use(self) -> bool:
        """By a job, or by a model that has been asked something lately."""
        cluster = self._sync.cluster
        return self._jobs.busy or capacity.is_in_use(cluster, self._mesh.id, _UNUSED_AFTER_S)

    def close(self) -> None:
        if self._wired:
            self._sync.close()
            self._requests.close()
            self._jobs.close()
            self._mesh.close()
            self._stages.close()

    def cluster(self) -> ClusterView:
        cluster, id = self._sync.cluster, self._mesh.id
        return ClusterView(
            cluster.names()[id],
            tuple(self._mesh.addresses()),
            describe.nodes(cluster),
            describe.links(cluster),
            tuple(describe.placement(cluster, *entry) for entry in cluster.placements()),
            tuple(self._mesh.diagnosis().advice()),
            self._sync.events,
            describe.stuck(cluster),
            tuple(map(with_thinned_curves, self.jobs())),
        )

    def models(self) -> list[ModelView]:
        return sorted(describe.models(self._sync.cluster).values(), key=lambda view: view.name)

    def aliases(self) -> list[Alias]:
        return self._aliases.all()

    async def set_alias(self, alias: Alias) -> Alias:
        return await self._names.set_alias(alias)

    async def remove_alias(self, name: str) -> None:
        await self._aliases.remove(name)

    async def target(self, model: str) -> tuple[str, Alias | None]:
        return await self._names.target(model)

    async def defaults(self, model: str) -> Alias:
        return await self._defaults.of(*await self._names.requested(model))

    def expiries(self) -> dict[str, float]:
        return self._keep_alive.expiries()

    async def reasons(self, manifest: Manifest) -> bool:
        return await self._chats.reasons(manifest.key)

    async def manifest(self, model: str) -> Manifest:
        name, _ = await self._names.requested(model)
        return await self._models.manifest(name)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        async with self._serving(request) as full, aclosing(self._chats.chat(full)) as events:
            async for event in events:
                yield event

    async def count_tokens(self, request: ChatRequest) -> int:
        async with self._serving(request) as full:
            return await self._chats.count_tokens(full)

    async def render(self, request: ChatRequest) -> str:
        async with self._serving(request) as full:
            return await self._chats.render(full)

    async def tokenize(
        self, model: str, text: str | tuple[int, ...], *, add_special: bool
    ) -> Tokens:
        async with self._requested(model) as (name, _), self._using(name, None, None):
            return await self._chats.tokenize(name, text, add_special=add_special)

    async def embed(self, request: EmbedRequest) -> Embeddings:
        async with self._requested(request.model) as (name, alias):
            context = alias.parameters.num_ctx if alias else None
            async with self._using(name, context, request.keep_alive_s):
                return await self._embedder.embed(replace(request, model=name))

    async def prepare(self, model: str, context: int | None, keep_alive_s: float | None) -> None:
        async with self._requested(model) as (name, alias):
            context = context or (await self._defaults.of(name, alias)).parameters.num_ctx
            async with self._using(name, context, keep_alive_s):
                async for _ in self._models.load(name, None, download=False):
                    pass

    def invitation(self) -> str:
        secret = load_identity(self._home.path, None).secret
        return f"potluck up --join {Invitation(secret, tuple(self._mesh.addresses())).code()}"

    async def load(self, model: str, options: LoadOptions | None) -> AsyncGenerator[ProgressEvent]:
        async with self._awake.held(), self._waker.waking((await self._names.target(model))[0]):
            if options:
                name, options = await self._models.spelt_out(model, options)
            else:
                name, alias = await self._names.target_to_open(model)
                if alias and (context := alias.parameters.num_ctx):
                    await self._models.ensure_context(name, context, download=True)
            async with aclosing(self._models.load(name, options, download=True)) as events:
                async for event in events:
                    yield event

    async def pull(self, model: str) -> AsyncGenerator[ProgressEvent]:
        name, _ = await self._names.target_to_open(model)
        async with self._awake.held(), aclosing(self._inventory.pull(name)) as events:
            async for event in events:
                yield event

    async def unload(self, model: str) -> str:
        name, _ = await self._names.target(model)
        return await self._models.unload(name)

    async def remove(self, model: str, node: str | None = None) -> tuple[int, list[str]]:
        if node is not None:
            model, _ = await self._names.target(model)
        elif self._aliases.get(model):
            await self._aliases.remove(model)
            return 0, []
        return await self._inventory.remove(model, node)

    async def prune(self, *, last_copies: bool, dry_run: bool) -> PruneView:
        return await self._inventory.prune(last=last_copies, dry_run=dry_run)

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: ClusterFile | None
    ) -> ProposalView:
        return await self._models.plan(*await self._models.spelt_out(model, options), cluster_file)

    async def pause(self, node: str | None, device: str | None, for_s: float | None) -> NodeView:
        return await self._pauses.pause(node, device, for_s)

    async def resume(self, node: str | None, device: str | None) -> NodeView:
        return await self._pauses.resume(node, device)

    async def doctor(self) -> list[Check]:
        return await in_thread(lambda: hardware.examine(self._hardware, self._mesh))

    async def submit(self, spec: JobSpec) -> JobView:
        cluster, roster = self._sync.cluster, self._sync.roster
        away = (roster.members[id].name for id in roster.absent(cluster))
        check_nodes(spec, {*cluster.names().values(), *away})
        return await self._jobs.submit(spec)

    def jobs(self) -> list[JobView]:
        return self._jobs.views()

    def job(self, id: str) -> JobView:
        return self._jobs.view(id)

    async def cancel_job(self, id: str) -> JobView:
        return await self._jobs.cancel(id)

    @contextlib.asynccontextmanager
    async def _serving(self, request: ChatRequest) -> AsyncIterator[ChatRequest]:
        """Gives the request with its model's full name and defaults."""
        async with self._requested(request.model) as (name, alias):
            request = with_defaults(request, await self._defaults.of(name, alias))
            async with self._using(name, request.context, request.keep_alive_s):
                yield request

    @contextlib.asynccontextmanager
    async def _requested(self, model: str) -> AsyncIterator[tuple[str, Alias | None]]:
        """Gives the model's full name and its alias, once its members are awake."""
        name, alias = await self._names.requested(model)
        async with self._awake.held(), self._waker.waking(name):
            yield name, alias

    @contextlib.asynccontextmanager
    async def _using(
        self, name: str, context: int | None, keep_alive_s: float | None
    ) -> AsyncIterator[None]:
        async with self._keep_alive.using(name, keep_alive_s):
            if context and not self._sync.leaving:
                await self._models.ensure_context(name, context)
            yield

    async def _reconfigure(self, settings: Settings) -> None:
        """Runs on with another name and other caps. Stages that they rule out are placed anew."""
        self._settings, hardware = settings, self._hardware
        threads = settings.threads or default_threads()
        hardware.cores = replace(hardware.cores, threads=threads)
        hardware.memory.set_cap(settings.memory_bytes)
        self._library.set_cap(settings.disk_bytes)
        self._stages.set_cache_cap(settings.cache_bytes)
        await in_thread(self._refresh_room)
        self._limits.update(hardware.memory.limits())
        workers = sum(map(Counter, self._jobs.workers.reserved().values()), Counter[str]())
        self._stages.reconfigure(settings.name, threads, Counter(self._limits) - workers)
        self._sync.publish()

    def _caller_is_local(self) -> bool:
        return CALLER.get().local or CALLER.get().owner

    def _held(self) -> Counter[str]:
        return self._stages.held() + self._jobs.workers.held()

    def _refresh_room(self) -> None:
        self._inventory.refresh_disk()
        if self._pauses.current.keys() <= {CPU}:  # Reading a GPU opens it, which disturbs a game.
            self._refresh_memory()

    def _refresh_memory(self) -> None:
        self._hardware.memory.refresh(lambda: self._held() if self._stages.settled else None)

    def _describe(self) -> Member:
        own_bytes = self._hardware.memory.own_bytes()
        self._calibration.update(self._sync.cluster, self._mesh.id)
        return Member(
            id=self._mesh.id,
            name=self._settings.name,
            incarnation=self._mesh.incarnation,
            started_at=self._started_at,
            devices=self._calibration.devices,
            memory=self._hardware.memory.available(self._held(), own_bytes),
            cores=self._hardware.cores,
            holdings=self._inventory.holdings,
            portable=self._hardware.portable,
            has_extra=self._has_extra,
            pauses=self._pauses.current,
            allows_code=self._settings.allow_code,
            reserved=self._jobs.workers.reserved(),
            own_bytes=own_bytes,
            resident_bytes=family_resident_bytes(),
            lacking_bytes=self._hardware.memory.lacking_bytes(),
            disk_bytes=self._inventory.disk_bytes,
            store_bytes=self._inventory.store_bytes,
            cache_bytes=self._inventory.cache_bytes,
            version=self._version,
            cards=self._cards.current,
        )
