"""The stages on this node: kept in line with the cluster's orders, and within its memory."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec

from potluck.cluster.reconcile import Duty, StageId, reconcile
from potluck.cluster.state import Cluster, StageReport
from potluck.core.errors import CancelledError, DoesNotFitError, Failure
from potluck.node import wire
from potluck.node.stage_runner import StageRunner, Surroundings

_UNWANTED = CancelledError("The model was unloaded.").failure()
_STALL_S = 3.0


class Stages:
    def __init__(self, node_id: str, around: Surroundings, limits: Mapping[str, int]) -> None:
        self._node_id = node_id
        self._around = around
        self._limits = limits
        self._runners: dict[StageId, StageRunner] = {}
        self._refused: dict[StageId, Failure] = {}
        self._leaving: list[StageRunner] = []
        self._checked_at = self._awake_since = time.monotonic()
        self._decode = msgspec.msgpack.Decoder(wire.Addressed).decode
        around.mesh.on("stage", self._receive)

    def follow(self, cluster: Cluster) -> None:
        changes = reconcile(cluster, self._node_id, self._runners.keys() | self._refused.keys())
        doomed = dict(changes.fail)
        for id in changes.drop:
            self._refused.pop(id, None)
            if runner := self._runners.pop(id, None):
                runner.end(_UNWANTED)
                self._leaving.append(runner)
        for id, failure in changes.fail:
            if id in self._runners:
                self._runners[id].end(failure)
        self._leaving = [runner for runner in self._leaving if runner.has_process]
        for duty in changes.start:
            if refusal := doomed.get(duty.id) or self._overflow(duty):
                self._refused[duty.id] = refusal
                self._around.changed()
            else:
                ended = [runner for runner in self._runners.values() if runner.failure]
                self._runners[duty.id] = StageRunner(duty, self._around, self._leaving + ended)

    def reports(self) -> tuple[StageReport, ...]:
        refused = (StageReport(*id, "failed", failure=why) for id, why in self._refused.items())
        return (*(runner.report() for runner in self._runners.values()), *refused)

    def held(self) -> Counter[str]:
        """Memory that loaded stages hold, by pool."""
        return _memory(runner for runner in self._runners.values() if runner.ready)

    def check_pulses(self) -> None:
        now = time.monotonic()
        if now - self._checked_at > _STALL_S:
            self._awake_since = now
        self._checked_at = now
        for runner in self._runners.values():
            runner.check_pulse(self._awake_since)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.end(_UNWANTED)
        for runner in [*self._runners.values(), *self._leaving]:
            runner.wait()

    def _overflow(self, duty: Duty) -> Failure | None:
        """Members that couldn't hear each other may have promised the same memory twice."""
        total = _memory(self._runners.values())
        total.update(duty.placement.plan.stages[duty.position].memory)
        if all(size <= self._limits.get(pool, 0) for pool, size in total.items()):
            return None
        return DoesNotFitError(
            f"Another model took the memory on {self._around.name} first. Load this one again."
        ).failure()

    def _receive(self, _sender: str, payload: bytes) -> None:
        message = self._decode(payload)
        if runner := self._runners.get((message.placement, message.position)):
            runner.deliver(message.body)


def _memory(runners: Iterable[StageRunner]) -> Counter[str]:
    return sum((Counter(r.plan.memory) for r in runners if not r.failure), Counter[str]())
