"""A leader or a worker, as its node sees it. Lives on the event loop."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from potluck.control.state_sync import StateSync
from potluck.engine.host import HUGE_PAGES
from potluck.jobhost.logs import Logs
from potluck.jobhost.protocol import Begin, FromProcess, Outcome, Request
from potluck.jobhost.router import PacketRouter
from potluck.jobs.protocol import Ended, Packet
from potluck.mesh.mesh import Mesh
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.stage import protocol
from potluck.threads import on_loop

_LIVENESS = Liveness(silence_s=8.0, working_silence_s=3600.0, check_s=2.0)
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
        role = "leader" if begin.spec else "worker"
        self._who = f"The {role} on {premises.name}"
        self._leader = begin.leader
        self._switchboard = premises.switchboard
        self._on_request = on_request
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._child = ChildProcess(
            "potluck.jobhost",
            _LIVENESS,
            self._read,
            lambda how: on_loop(self._loop, lambda: self._exit(how)),
            owns_descendants=True,
            on_stderr=lambda line: premises.logs.write(job, role, line),
            secrets=("HF_TOKEN",) if begin.spec else (),
            # Or a task's `list(set(words))` would mean something else in each process.
            tuning={"PYTHONHASHSEED": "0", **({} if begin.spec else HUGE_PAGES)},
        )
        self.send(begin)
        self._switchboard.attach(self.address, self._deliver)

    @property
    def resident_bytes(self) -> int:
        return self._child.resident_bytes

    def send(self, message: object) -> None:
        self._child.send(protocol.encode(message))

    def kill(self, how: str) -> None:
        if self.reason is None:
            self._child.kill()
            self._end(how, False)

    def wait(self) -> None:
        """After `kill`, until its memory is free. Blocks."""
        self._child.wait()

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
        else:
            on_loop(self._loop, lambda: self._on_request(message))

    def _exit(self, how: Exit) -> None:
        if self.reason is None:
            if how.cause == "frozen":
                self._end("froze.", True)
            elif self.outcome is None:
                self._end(f"crashed with {how}", True)
            else:
                failure = self.outcome.failure
                self._end(f"failed: {failure.message}" if failure else "has finished.", True)
        self.exited.set()

    def _end(self, how: str, crashed: bool) -> None:
        self.reason = f"{self._who} {how}"
        self._switchboard.detach(self.address, self.reason, crashed)
        self._on_end()
