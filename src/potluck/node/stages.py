"""The stages on this node: their processes, and the messages that come for them."""

import time
from collections import Counter
from collections.abc import Mapping

import msgspec

from potluck.cluster.reconcile import Crew, Duty, memory_of
from potluck.cluster.state import Cluster, Role, StageReport
from potluck.node import wire
from potluck.node.stage_runner import StageRunner, Surroundings

_STALL_S = 2.0


class Stages:
    def __init__(self, around: Surroundings, limits: Mapping[str, int], *, standby: bool) -> None:
        self._around = around
        self._crew = Crew(around.mesh.id, limits, self._start, standby=standby)
        self._runners: list[StageRunner] = []  # Ended ones too, until their processes have gone.
        self._checked_at = self._awake_since = time.monotonic()
        self._decode = msgspec.msgpack.Decoder(wire.Addressed).decode
        around.mesh.on("stage", self._receive)

    def follow(self, cluster: Cluster) -> None:
        if self._crew.follow(cluster):
            self._around.changed()
        self._runners = [r for r in self._runners if not r.failure or r.has_process]

    def reports(self) -> tuple[StageReport, ...]:
        return self._crew.reports()

    def roles(self) -> tuple[Role, ...]:
        return tuple(runner.role for runner in self._crew.processes)

    def held(self) -> Counter[str]:
        """Memory that loaded stages hold, by pool."""
        return memory_of(runner for runner in self._crew.processes if runner.loaded)

    def check_pulses(self) -> None:
        now = time.monotonic()
        if now - self._checked_at > _STALL_S:
            self._awake_since = now
        self._checked_at = now
        for runner in self._runners:
            runner.check_pulse(self._awake_since)

    def close(self) -> None:
        for runner in self._runners:
            runner.end()
        for runner in self._runners:
            runner.wait()

    def _start(self, duty: Duty) -> StageRunner:
        runner = StageRunner(duty, self._around, [r for r in self._runners if r.failure])
        self._runners.append(runner)
        return runner

    def _receive(self, _sender: str, payload: bytes) -> None:
        message = self._decode(payload)
        if runner := self._crew.bound.get((message.placement, message.position)):
            runner.deliver(message.placement, message.body)
