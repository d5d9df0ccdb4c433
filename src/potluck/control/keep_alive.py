"""Unloads a model that has been idle for as long as `keep_alive` or `--keep-alive` allows."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator

from potluck.cluster import capacity
from potluck.cluster.state import Cluster, Deployment
from potluck.control.model_manager import ModelManager
from potluck.control.protocol import KEEP_ALIVE_CHANNEL, IdleLimit, IdleLimitEntries
from potluck.control.shared_map import SharedMap
from potluck.control.state_sync import StateSync
from potluck.core.errors import PotluckError
from potluck.mesh.mesh import Mesh

_CHECK_EVERY_S = 1.0
_FOREVER_S = 100 * 365 * 86_400.0  # A longer limit is none, and would overflow a date.


class KeepAlive:
    """A limit lasts until a request gives another, or the model is loaded anew.

    Every member knows it, and requests through any member count as use. The member that was given
    it unloads the model, or the coordinator if that one has gone. A pinned model has no limit.

    Until a request gives one, the limit is the shortest default among the members that hold the
    model's layers or were asked for it.
    """

    def __init__(
        self, mesh: Mesh, sync: StateSync, models: ModelManager, default_s: float | None
    ) -> None:
        self._node = mesh.id
        self._default_s = default_s
        self._sync = sync
        self._models = models
        self._limits = SharedMap(mesh, KEEP_ALIVE_CHANNEL, IdleLimitEntries)  # By model key.
        self._open = Counter[str]()  # This node's requests, by their model's name.
        self._unloading = asyncio.Lock()
        # By key: the idle time last reported, and when that began. Reports come only now and then.
        self._idle: dict[str, tuple[float, float]] = {}
        sync.watchers.append(self._follow)

    @contextlib.asynccontextmanager
    async def using(self, model: str, keep_alive_s: float | None) -> AsyncIterator[None]:
        """Surrounds a request. The limit begins after it, so that 0 can't interrupt its load."""
        async with self._unloading:
            self._open[model] += 1
        before = self._models.running_as(model)
        earlier = self._limit(before) if before else None
        try:
            yield
        finally:
            self._open -= Counter([model])
            if deployment := self._models.running_as(model):
                limit = self._limit(deployment)
                if keep_alive_s is not None:
                    self._set(deployment, keep_alive_s)
                elif earlier and not limit:  # It got a longer context.
                    self._set(deployment, earlier.seconds, is_default=earlier.is_default)
                self._set_default(deployment)

    def expiries(self) -> dict[str, float]:
        """When each model with a limit will be unloaded if it gets no request, by its name."""
        return {
            deployment.model.name: time.time() + max(0.0, self._left_s(deployment, limit))
            for deployment in self._sync.cluster.deployments.values()
            if (limit := self._limit(deployment)) and limit.seconds < math.inf
        }

    async def run(self) -> None:
        """Runs for as long as the node does."""
        while True:
            await self._sync.wait_for_change(timeout_s=_CHECK_EVERY_S)
            for running, placement in self._sync.cluster.placements():
                if self._node in placement.nodes:
                    self._set_default(running)
            for key, limit in self._limits.items():
                cluster = self._sync.cluster
                owner = limit.node if limit.node in cluster.members else cluster.coordinator
                deployment = cluster.wanted(key)
                if limit.node == self._node and not (deployment and self._limit(deployment)):
                    self._limits.set(key, None)
                elif owner == self._node and self._is_due(key):
                    await self._unload(key)

    async def _unload(self, key: str) -> None:
        await self._sync.poll()  # A request may have come since the last reports.
        try:
            async with self._unloading:
                if self._is_due(key):
                    await self._sync.unload(key)
        except PotluckError:
            await asyncio.sleep(_CHECK_EVERY_S)

    def _set_default(self, deployment: Deployment) -> None:
        seconds, limit = self._default_s, self._limit(deployment)
        if seconds is not None and (not limit or (limit.is_default and seconds < limit.seconds)):
            self._set(deployment, seconds, is_default=True)

    def _set(self, deployment: Deployment, seconds: float, *, is_default: bool = False) -> None:
        if deployment.pinned:
            return
        key, seconds = deployment.model.key, seconds if 0 <= seconds < _FOREVER_S else math.inf
        limit = IdleLimit(deployment.version, seconds, self._node, is_default)
        if limit != self._limits.get(key):
            self._limits.set(key, limit)
        # A request that only loads the model never reaches a head.
        self._idle[key] = capacity.idle_s(self._sync.cluster, deployment), time.monotonic()
        self._sync.local_change()

    def _limit(self, deployment: Deployment) -> IdleLimit | None:
        limit = self._limits.get(deployment.model.key)
        return limit if limit and limit.deployment == deployment.version else None

    def _left_s(self, deployment: Deployment, limit: IdleLimit) -> float:
        reported_s, since = self._idle.get(deployment.model.key, (0.0, 0.0))
        return limit.seconds - (time.monotonic() - since if reported_s else 0)

    def _is_due(self, key: str) -> bool:
        deployment = self._sync.cluster.wanted(key)
        if not deployment or not (limit := self._limit(deployment)):
            return False
        if any(self._models.running_as(name) is deployment for name in self._open):
            return False
        is_idle = capacity.idle_s(self._sync.cluster, deployment) > 0
        return is_idle and self._left_s(deployment, limit) <= 0

    def _follow(self, cluster: Cluster) -> None:
        before, self._idle = self._idle, {}
        for deployment in capacity.unpinned(cluster):
            key, idle_s = deployment.model.key, capacity.idle_s(cluster, deployment)
            reported_s, since = before.get(key, (None, 0.0))
            if idle_s != reported_s:
                since = max(since, time.monotonic() - idle_s)
            self._idle[key] = idle_s, since
