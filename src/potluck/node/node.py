"""A node: its parts wired together, and what the HTTP API may ask of it."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from potluck.cluster import capacity, describe, health
from potluck.cluster.describe import EventLog
from potluck.cluster.state import Cluster, Member
from potluck.control.coordinator import Coordinator
from potluck.control.inventory import Inventory, Prefetcher
from potluck.control.model_manager import ModelManager
from potluck.control.persistence import DeploymentStore
from potluck.control.state_sync import StateSync
from potluck.core.jobs import JobSpec, JobView
from potluck.core.plan import LoadOptions
from potluck.core.protocol import PROTOCOL
from potluck.core.requests import ChatEvent, ChatRequest, Embeddings, EmbedRequest
from potluck.core.views import Check, ClusterView, ModelView, ProgressEvent, ProposalView
from potluck.engine.installation import has_extra
from potluck.engine.quantise import quantise
from potluck.jobhost.processes import HostEnvironment, WorkerHost
from potluck.jobhost.router import PacketRouter
from potluck.jobhost.service import JobService, with_thinned_curves
from potluck.jobhost.store import JobLogs, JobStore
from potluck.mesh.identity import Invitation, load_identity
from potluck.mesh.mesh import Mesh, MeshSettings
from potluck.models.library import Library, Manifest
from potluck.node import hardware
from potluck.node.hardware import ENGINE, Hardware
from potluck.node.home import Home
from potluck.node.settings import Settings
from potluck.node.start_up import load_at_start
from potluck.serving.embeddings import Embedder
from potluck.serving.requests import Chats, RequestClient
from potluck.stage.manager import StageEnvironment, StageManager
from potluck.threads import in_thread

_REPORT_S = 1.0
_REPORT_WITHOUT_NEWS_S = 4.5
_QUIET_S = 0.25  # Or this for each member, so that a node never hears over four such a second.
_REPORT_WHILE_LOADING_S = 0.25
_ADVISE_AFTER_S = 5.0  # Until then, a link may only be coming up.
_UNUSED_AFTER_S = 600.0
_BAD = ("lost", "stuck")

log = logging.getLogger(__name__)


class Node:
    """Made on the event loop, and used only there."""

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
            version=f"protocol {PROTOCOL}, engine {ENGINE}",
        )
        self._mesh = Mesh(identity, mesh_settings, home.path)
        self._library = Library(home.path / "models", quantise, self._mesh, settings.disk_bytes)
        self._serials = itertools.count()
        self._started_at = time.time()
        self._stages: StageManager | None = None
        self._has_extra = has_extra()
        self._journal = EventLog()
        self._advice_since: dict[str, float] = {}  # Infinite once that line has been logged.

    async def start(self) -> None:
        mesh, library = self._mesh, self._library
        self._hardware = await in_thread(lambda: Hardware(self._settings, library.scratch()))
        settings = self._settings
        recall = DeploymentStore(self._home.path, restore=not settings.no_restore)
        self._sync = sync = StateSync(mesh.id, mesh, self._describe, recall.deployments())
        self._coordinator = coordinator = Coordinator(mesh, sync, library, self._hardware.refresh)
        self._shelf = shelf = Inventory(library, mesh, sync, coordinator.unload)
        threads = self._hardware.cores.threads
        around = StageEnvironment(
            settings.name, mesh, library, threads, sync.tell_soon, shelf.refresh
        )
        store, switchboard = JobStore(self._home.path), PacketRouter(mesh, settings.name)
        premises = HostEnvironment(
            settings.name, threads, mesh, sync, switchboard, JobLogs(store.folder)
        )
        workers = WorkerHost(premises, self._hardware.limits(), coordinator.unload)
        self._jobs = JobService(premises, workers, store)
        self._stages = StageManager(
            around, self._hardware.limits(), standby=not settings.no_standby
        )
        self._loader = ModelManager(library, sync, coordinator, recall.contexts)
        self._answers = RequestClient(mesh, sync, self._loader, settings.patience)
        self._chats = Chats(library, sync, self._answers)
        self._embedder = Embedder(library, self._answers)
        sync.watchers += [
            self._stages.follow,
            self._answers.follow,
            coordinator.watch,
            self._note,
            recall.follow,
            shelf.follow,
        ]
        shelf.refresh()
        sync.publish()
        await in_thread(mesh.start)

    async def keep_up(self) -> None:
        """Runs for as long as the node does."""
        stockist = Prefetcher(self._mesh.id, self._library, self._sync, self._shelf.refresh)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._coordinator.keep())
            for entry in self._settings.load:
                tasks.create_task(load_at_start(self._loader, entry))
            if not self._settings.no_standby:
                tasks.create_task(stockist.keep())
            await self._report()

    async def drain(self) -> None:
        """Beside `keep_up`: take no new request, and finish or hand over those under way."""
        self._answers.draining = True
        self._sync.publish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain):
                if not self._answers.busy and not self._serving(await self._coordinator.survey()):
                    return
                log.info("Finishing the answers under way. Ctrl-C stops at once.")
                while self._answers.busy or self._serving(self._sync.cluster):
                    await self._sync.change(timeout_s=0.1)

    def resume_jobs(self) -> None:
        self._jobs.resume()

    async def pause_jobs(self, grace_s: float) -> None:
        """Its own jobs save and end. Other leaders see that it is leaving, and dismiss workers."""
        ending, workers = self._jobs.stop(grace_s), self._jobs.workers
        if ending or workers.training:
            log.info("Jobs are saving their work. Ctrl-C stops at once.")
            self._answers.draining = True
            self._sync.publish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while workers.training:
                    await self._sync.change(timeout_s=0.1)
        if ending:
            await asyncio.wait(ending)

    @property
    def in_use(self) -> bool:
        """By a job, or by a model that has been asked something lately."""
        cluster = self._sync.cluster
        return self._jobs.busy or any(
            capacity.idle_s(cluster, order) < _UNUSED_AFTER_S
            for order in cluster.deployments.values()
            if any(self._mesh.id in placement.nodes for placement in health.alive(cluster, order))
        )

    def _serving(self, cluster: Cluster) -> bool:
        """A placement that takes over may need layers that only this node has."""
        return any(
            health.requests_of(cluster, placement)
            if self._mesh.id in placement.nodes
            else placement.recovered and health.state_of(cluster, placement) == "loading"
            for order in cluster.deployments.values()
            for placement in health.alive(cluster, order)
        )

    def _note(self, cluster: Cluster) -> None:
        for event in self._journal.watch(cluster, time.time()):
            if event.kind not in ("joined", "left"):  # The mesh logs those.
                log.log(logging.WARNING if event.kind in _BAD else logging.INFO, "%s", event.text)

    async def _report(self) -> None:
        """A report takes time from the stages of every node, so one without news is put off."""
        assert self._stages is not None
        told, told_at = None, -math.inf
        while True:
            stages, now = self._stages.reports(), time.monotonic()
            news = [replace(s, idle_s=0.0) for s in stages], self._stages.specs()
            quiet_s = max(_REPORT_WITHOUT_NEWS_S, len(self._sync.cluster.members) * _QUIET_S)
            if news != told or now - told_at > quiet_s or self._is_unsettled():
                told, told_at = news, now
                self._sync.publish()
                self._advise(now)
            loading = any(stage.state == "loading" for stage in stages)
            await asyncio.sleep(_REPORT_WHILE_LOADING_S if loading else _REPORT_S)

    def _is_unsettled(self) -> bool:
        cluster = self._sync.cluster
        stuck = (health.stuck(cluster, order) for order in cluster.deployments.values())
        return any(stuck) or any(map(math.isfinite, self._advice_since.values()))

    def _advise(self, now: float) -> None:
        advice = self._mesh.diagnosis().advice()
        self._advice_since = since = {line: self._advice_since.get(line, now) for line in advice}
        for line in since:
            if now - since[line] > _ADVISE_AFTER_S:
                log.info("%s", line)
                since[line] = math.inf

    def close(self) -> None:
        if self._stages:
            self._sync.watchers.clear()
            self._answers.close()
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
            tuple(self._journal.events),
            describe.stuck(cluster),
            tuple(map(with_thinned_curves, self.jobs())),
        )

    def models(self) -> list[ModelView]:
        return sorted(describe.models(self._sync.cluster).values(), key=lambda view: view.name)

    async def manifest(self, model: str) -> Manifest:
        if order := self._loader.running(model):
            return await in_thread(lambda: self._library.manifest(order.model.key))
        return await in_thread(lambda: self._library.resolve(model, download=False))

    def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        return self._chats.chat(request)

    async def count_tokens(self, request: ChatRequest) -> int:
        return await self._chats.count_tokens(request)

    async def embed(self, request: EmbedRequest) -> Embeddings:
        return await self._embedder.embed(request)

    def invitation(self) -> str:
        secret = load_identity(self._home.path, None).secret
        return f"potluck up --join {Invitation(secret, tuple(self._mesh.addresses())).code()}"

    def load(self, model: str, options: LoadOptions | None) -> AsyncGenerator[ProgressEvent]:
        return self._loader.load(model, options, download=True)

    def pull(self, model: str) -> AsyncGenerator[ProgressEvent]:
        return self._shelf.pull(model)

    async def unload(self, model: str) -> str:
        return await self._loader.unload(model)

    async def remove(self, model: str) -> int:
        return await self._shelf.remove(model)

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: tuple[str, bytes] | None
    ) -> ProposalView:
        return await self._loader.plan(model, options, cluster_file)

    async def doctor(self) -> list[Check]:
        return await in_thread(lambda: hardware.examine(self._hardware.devices, self._mesh))

    async def submit(self, spec: JobSpec) -> JobView:
        return await self._jobs.submit(spec)

    def jobs(self) -> list[JobView]:
        return self._jobs.views()

    def job(self, id: str) -> JobView:
        return self._jobs.view(id)

    async def cancel_job(self, id: str) -> JobView:
        return await self._jobs.cancel(id)

    def _describe(self) -> Member:
        assert self._stages is not None
        return Member(
            id=self._mesh.id,
            name=self._settings.name,
            incarnation=self._mesh.incarnation,
            started_at=self._started_at,
            serial=next(self._serials),
            devices=self._hardware.devices,
            memory=self._hardware.memory(self._stages.held() + self._jobs.workers.held()),
            cores=self._hardware.cores,
            links={
                id: peer.link
                for id, peer in self._mesh.peers().items()
                if id in self._sync.cluster.members
            },
            stages=self._stages.reports(),
            holdings=self._shelf.holdings,
            deployments=tuple(self._sync.cluster.deployments.values()),
            hot=self._stages.specs(),
            leaving=self._answers.draining,
            portable=self._hardware.portable,
            stuck=dict(self._coordinator.keeper.stuck),
            departures=dict(self._coordinator.keeper.departures),
            has_extra=self._has_extra,
            allows_code=self._settings.allow_code,
            reserved=self._jobs.workers.reserved(),
        )
