"""A job's process: its leader, or one of its workers."""

import contextlib
import io
import itertools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from potluck.core.errors import Failure, PotluckError
from potluck.core.hardware import Links
from potluck.core.jobs import Status
from potluck.jobhost.protocol import (
    Initialise,
    ProcessResult,
    ResizeWorker,
    ResourceUpdate,
    SpawnResult,
    SpawnWorker,
    StatusUpdate,
    StopJob,
    StopWorker,
    ToProcess,
)
from potluck.jobs.channel import Address, LeaderContext, NodeResources
from potluck.jobs.protocol import Ended, Packet
from potluck.jobs.task import refuse_hub_code
from potluck.process.child import Parent
from potluck.process.supervisor import kill_descendants, kill_group

# JOINED: The `Office` of a job's process, over the pipe to its node.

_PUBLISH_EVERY_S = 0.25
_MOST_POINTS = 500
_MOST_NOTES = 100


class PipeLeaderContext(LeaderContext):
    def __init__(self, send: Callable[[object], None], begin: Initialise) -> None:
        super().__init__(
            send,
            address=begin.address,
            leader=begin.leader,
            node=begin.node,
            host=begin.host,
            threads=begin.threads,
            may_run_code=begin.may_run_code,
        )
        self.stopping = False
        self._tell = send
        self._market = ResourceUpdate([], {})
        self._informed = threading.Event()
        self._numbers = itertools.count()
        self._hiring: dict[int, Future[Address | Failure]] = {}
        self._publishing = threading.Lock()
        self._unpublished: StatusUpdate | None = None

    def open(self) -> None:
        """For a leader, before it begins."""

        def keep_publishing() -> None:
            while True:
                time.sleep(_PUBLISH_EVERY_S)
                self.flush()

        self._informed.wait()
        threading.Thread(target=keep_publishing, daemon=True).start()

    def hear(self, message: Packet | ResourceUpdate | SpawnResult | StopJob) -> None:
        if isinstance(message, ResourceUpdate):
            self._market = message
            self._informed.set()
        elif isinstance(message, SpawnResult):
            self._hiring.pop(message.number).set_result(message.worker)
        elif isinstance(message, StopJob):
            self.stopping = True
        else:
            self.deliver(message)

    def resources(self) -> list[NodeResources]:
        return list(self._market.resources)

    def links(self) -> Links:
        return dict(self._market.links)

    def spawn(self, machine: str, memory: dict[str, int]) -> Address:
        return self._ask(SpawnWorker(next(self._numbers), machine, _sizes(memory)))

    def resize(self, worker: Address, memory: dict[str, int]) -> None:
        self._ask(ResizeWorker(next(self._numbers), worker, _sizes(memory)))

    def _ask(self, request: SpawnWorker | ResizeWorker) -> Address:
        answer = self._hiring[request.number] = Future()
        self._tell(request)
        if isinstance(worker := answer.result(), Failure):
            raise worker.error()
        return worker

    def stop_worker(self, worker: Address) -> None:
        self._tell(StopWorker(worker))
        self.deliver(Ended(worker, self.address, "It was dismissed."))

    def publish(self, status: Status, *, waiting: bool = False) -> None:
        publish = StatusUpdate(_presentable(status), waiting)
        with self._publishing:
            self._unpublished = publish

    def flush(self) -> None:
        with self._publishing:
            if self._unpublished:
                self._tell(self._unpublished)
            self._unpublished = None


def _sizes(memory: dict[str, int]) -> dict[str, int]:
    return {pool: max(0, int(size)) for pool, size in memory.items()}


def _presentable(status: Status) -> Status:
    """Bounded, apart from the leader's own lists, and with numbers that JSON can hold."""
    status = status.thinned(_MOST_POINTS)
    left_s = status.left_s
    return replace(
        status,
        step=int(status.step),
        steps=int(status.steps),
        rate=_finite(status.rate),
        left_s=float(left_s) if left_s is not None and math.isfinite(left_s) else None,
        curves={
            name: [(int(step), float(value)) for step, value in points if math.isfinite(value)]
            for name, points in status.curves.items()
        },
        shares=tuple(replace(s, done=int(s.done), rate=_finite(s.rate)) for s in status.shares),
        notes=status.notes[-_MOST_NOTES:],
    )


def _finite(rate: float) -> float:
    return float(rate) if math.isfinite(rate) else 0.0


_DECODER: "msgspec.msgpack.Decoder[ToProcess]" = msgspec.msgpack.Decoder(ToProcess)


class _Node(Parent):
    def __init__(self) -> None:
        super().__init__()
        self.begun: Future[tuple[Initialise, PipeLeaderContext]] = Future()
        self.listen(self._arrive)

    def _arrive(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Initialise):
            self.begun.set_result((message, PipeLeaderContext(self.send, message)))
        else:
            self.begun.result()[1].hear(message)

    @staticmethod
    def leave() -> NoReturn:
        """The node may be gone, and then nobody else would end what this process started."""
        kill_descendants(os.getpid())
        kill_group(os.getpid())
        os._exit(0)


def _perform(begin: Initialise, office: PipeLeaderContext) -> ProcessResult:
    if begin.cwd:
        with contextlib.suppress(OSError):
            os.chdir(begin.cwd)
    try:
        if begin.spec is None:
            import_module(f"potluck.{begin.kind}.worker").work(office)
            return ProcessResult()
        office.open()
        result = import_module(f"potluck.{begin.kind}.leader").lead(begin.spec, office)
        return ProcessResult(
            msgspec.json.decode(msgspec.json.encode(result))
        )  # As it will be stored.
    except PotluckError as error:
        return ProcessResult(failure=error.failure())
    finally:
        office.flush()


def main() -> None:
    refuse_hub_code()
    node = _Node()
    node.start_heartbeat()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="replace")
    status = 1
    try:
        node.send(_perform(*node.begun.result()))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        kill_descendants(os.getpid())
        os._exit(status)  # It waits for no thread.


if __name__ == "__main__":
    main()
