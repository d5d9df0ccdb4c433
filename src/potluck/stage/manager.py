"""All of a node's stages: which processes run, and which of them an envelope is for."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping

from potluck.cluster.reconcile import Assignment, Reconciler, memory_of
from potluck.core.errors import DoesNotFitError, UnavailableError
from potluck.core.hardware import CPU
from potluck.engine.host import note_request_size
from potluck.stage import protocol
from potluck.stage.handover import Handover
from potluck.stage.stage_process import LAUNCHES, StageEnvironment, StageProcess

_QUIET_S = 0.5  # With no call for saved caches in this time, no more are coming.


class StageManager:
    """Runs the processes that the Reconciler asks for, and hands them the mesh's envelopes."""

    def __init__(self, node: StageEnvironment, limits: Mapping[str, int], *, standby: bool) -> None:
        self._node = node
        self.reconciler = Reconciler(node.mesh.id, limits, self._spawn, standby=standby)
        self._processes: list[StageProcess] = []  # Ended ones stay until they have exited.
        node.mesh.on(protocol.STAGE_CHANNEL, self._receive)
        self._handover = Handover(
            node.mesh, node.library, node.caches, node.cache_bytes, self._save_retired
        )
        self.set_cache_cap(node.cache_bytes)

    def held(self) -> Counter[str]:
        """Memory that loaded stages hold, by pool."""
        return memory_of(process for process in self.reconciler.processes if process.loaded)

    @property
    def settled(self) -> bool:
        """Whether `held` is exact, since no process is taking its memory or giving it up."""
        return all(p.loaded and not p.failure for p in self._processes if p.has_process)

    def reconfigure(self, name: str, threads: int, room: Mapping[str, int]) -> None:
        """Ends the stages that have other threads, and the newest of those that pass `room`."""
        before, self._node.name, self._node.threads = self._node.threads, name, threads
        used = Counter[str]()
        for process in self.reconciler.processes:
            stage = process.spec.stage
            total = used + Counter(stage.memory)
            uses_cpu = CPU in (stage.device, stage.draft_device) or stage.experts_in_ram
            if any(size > room.get(pool, 0) for pool, size in total.items()):
                process.make_way(DoesNotFitError, "its memory cap was lowered")
            elif uses_cpu and threads != before:
                process.make_way(UnavailableError, "its number of threads was changed")
            else:
                used = total

    def set_cache_cap(self, cap_bytes: int) -> None:
        self._handover.cap_bytes = cap_bytes
        for process in self._processes:
            process.follow_cap()
        LAUNCHES.post(self._handover.keep_to_cap)

    async def hand_over(self) -> None:
        """Returns once the nodes that took its stages over have had time to fetch their caches."""
        since = time.monotonic()
        while self._handover.cap_bytes and time.monotonic() - since < _QUIET_S:
            await asyncio.sleep(_QUIET_S / 10)
            is_saving = any(p.failure and p.has_unsaved for p in self._processes)
            since = time.monotonic() if is_saving else max(since, self._handover.asked_at)

    def close(self) -> None:
        for process in self._processes:
            process.end()
        for process in self._processes:
            process.wait()

    def _spawn(self, assignment: Assignment) -> StageProcess:
        self._processes = [p for p in self._processes if not p.failure or p.has_process]
        ended = [process for process in self._processes if process.failure]
        process = StageProcess(assignment, self._node, self._handover, ended)
        self._processes.append(process)
        return process

    def _save_retired(self, query: protocol.SavedQuery) -> None:
        for process in list(self._processes):
            stage = process.spec.stage
            overlaps = stage.first < query.end and query.first < stage.end
            if process.spec.model == query.model and overlaps:
                process.save_if_retired(query.placements)

    def _receive(self, _sender: str, envelope: bytes) -> None:
        to = protocol.read_destination(envelope)
        if process := self.reconciler.bound.get((to.placement, to.position)):
            process.deliver(to.placement, envelope)
        note_request_size(protocol.message_end(envelope))
