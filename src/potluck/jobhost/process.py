"""A leader or a worker, as its node sees it. Lives on the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import psutil

from potluck.control.state_sync import StateSync
from potluck.engine.host import HUGE_PAGES
from potluck.jobhost.logs import Logs
from potluck.jobhost.protocol import Begin, FromProcess, Outcome, Request
from potluck.jobhost.router import PacketRouter
from potluck.jobs.protocol import Ended, Packet
from potluck.mesh.mesh import Mesh
from potluck.process.child import Heartbeat
from potluck.process.supervisor import ChildProcess, kill_descendants, kill_group
from potluck.stage import protocol
from potluck.threads import on_loop

_CHECK_S = 2.0
_FROZEN_AFTER_S = 8.0
_SPINNING_AFTER_S = 3600.0  # Native code can hold Python's lock, and so the pulse, as it works.
_MEASURE_S = 6.0
_DECODER: "msgspec.msgpack.Decoder[FromProcess]" = msgspec.msgpack.Decoder(FromProcess)


@dataclass(frozen=True)
class HostEnvironment:
    """What the parts of a node's job service share."""

    name: str
    threads: int
    mesh: Mesh
    sync: StateSync
    switchboard: PacketRouter
    logs: Logs


class JobProcess:
    def __init__(
        self,
        premises: HostEnvironment,
        job: str,
        begin: Begin,
        on_request: Callable[[Request], None] = lambda _: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_end` is called once it is killed or has exited, whichever comes first."""
        self.address = begin.address
        self.outcome: Outcome | None = None
        self.reason: str | None = None  # Why it is gone.
        self.exited = asyncio.Event()
        self.resident_bytes = 0  # With its descendants'.
        role = "leader" if begin.spec else "worker"
        self._who = f"The {role} on {premises.name}"
        self._leader = begin.leader
        self._switchboard = premises.switchboard
        self._on_request = on_request
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._child = ChildProcess(
            "potluck.jobhost",
            self._read,
            lambda how: on_loop(self._loop, lambda: self._exit(how)),
            on_print=lambda line: premises.logs.write(job, role, line),
            secrets=("HF_TOKEN",) if begin.spec else (),
            # Or a task's `list(set(words))` would mean something else in each process.
            tuning={"PYTHONHASHSEED": "0", **({} if begin.spec else HUGE_PAGES)},
        )
        threading.Thread(target=self._bury, daemon=True).start()
        self.send(begin)
        self._switchboard.attach(self.address, self._deliver)
        self._cpu_s = 0.0
        self._moved_at = self._awake_at = self._checked_at = time.monotonic()
        self._measured_at = float("-inf")
        self._checking = self._loop.call_later(_CHECK_S, self._check)

    def send(self, message: object) -> None:
        self._child.send(protocol.encode(message))

    def kill(self, how: str, *, crashed: bool = False) -> None:
        if self.reason is None:
            if self._child.running:
                kill_descendants(self._child.pid)
            self._child.kill()
            self._end(how, crashed)

    def wait(self) -> None:
        """After `kill`, until its memory is free. Blocks."""
        self._child.wait()

    def _bury(self) -> None:
        """Those that it started would hold its pipes open, and so hide its end."""
        self._child.wait()
        kill_group(self._child.pid)

    def _deliver(self, mail: Packet, body: bytes) -> None:
        if isinstance(mail, Ended) and mail.sender == self._leader:
            on_loop(self._loop, lambda: self.kill("is no longer needed."))
        else:
            self._child.send(body)

    def _read(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Packet):
            self._switchboard.post(message, body)
        elif isinstance(message, Outcome):
            self.outcome = message
        elif not isinstance(message, Heartbeat):
            on_loop(self._loop, lambda: self._on_request(message))

    def _exit(self, how: str) -> None:
        if self.reason is None:
            if self.outcome is None:
                self._end(f"crashed with {how}", True)
            else:
                failure = self.outcome.failure
                self._end(f"failed: {failure.message}" if failure else "has finished.", True)
        self.exited.set()

    def _end(self, how: str, crashed: bool) -> None:
        self.reason = f"{self._who} {how}"
        self._checking.cancel()
        self._switchboard.detach(self.address, self.reason, crashed)
        self._on_end()

    def _check(self) -> None:
        now = time.monotonic()
        if now - self._checked_at > 2 * _CHECK_S:  # This node slept, and the process with it.
            self._awake_at = now
        self._checked_at = now
        self._checking = self._loop.call_later(_CHECK_S, self._check)
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._child.pid)
            cpu_s = sum(process.cpu_times()[:2])
            if cpu_s != self._cpu_s or process.status() == psutil.STATUS_DISK_SLEEP:
                self._cpu_s, self._moved_at = cpu_s, now
            if now - self._measured_at > _MEASURE_S:
                self._measured_at = now
                family = [process, *process.children(recursive=True)]
                self.resident_bytes = sum(each.memory_info().rss for each in family)
        silent_s = now - max(self._child.heard_at, self._awake_at)
        if min(silent_s, now - self._moved_at) > _FROZEN_AFTER_S or silent_s > _SPINNING_AFTER_S:
            self.kill("froze.", crashed=True)
