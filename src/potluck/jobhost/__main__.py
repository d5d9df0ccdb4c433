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
from potluck.jobhost import protocol
from potluck.jobhost.protocol import Initialise, ProcessResult, ResourceUpdate, SpawnResult, StopJob
from potluck.jobs.channel import Address, LeaderContext, NodeResources
from potluck.jobs.protocol import Ended, Packet
from potluck.jobs.task import refuse_hub_code
from potluck.process.child import Parent
from potluck.process.supervisor import kill_descendants, kill_group

_PUBLISH_EVERY_S = 0.25
_MAX_CURVE_POINTS = 500
_MAX_NOTES = 100
_DECODER: "msgspec.msgpack.Decoder[protocol.ToProcess]" = msgspec.msgpack.Decoder(
    protocol.ToProcess
)


class PipeLeaderContext(LeaderContext):
    """A `LeaderContext` over the pipe to the node. A worker uses only its `Channel` part.

    `publish` keeps only the latest status, and a thread sends that a few times a second.
    """

    def __init__(self, send: Callable[[object], None], init: Initialise) -> None:
        super().__init__(send, init.address, init.leader, init.node, init.host, init.may_run_code)
        self.stopping = False
        self._send_to_node = send
        self._resources = ResourceUpdate([], {})
        self._has_resources = threading.Event()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Address | Failure]] = {}
        self._publishing = threading.Lock()
        self._unpublished: protocol.StatusUpdate | None = None

    def start(self) -> None:
        """Waits until the cluster's resources are known, which a leader needs before it begins."""

        def keep_publishing() -> None:
            while True:
                time.sleep(_PUBLISH_EVERY_S)
                self.flush()

        self._has_resources.wait()
        threading.Thread(target=keep_publishing, daemon=True).start()

    def on_message(self, message: Packet | ResourceUpdate | SpawnResult | StopJob) -> None:
        if isinstance(message, ResourceUpdate):
            self._resources = message
            self._has_resources.set()
        elif isinstance(message, SpawnResult):
            self._pending.pop(message.number).set_result(message.worker)
        elif isinstance(message, StopJob):
            self.stopping = True
        else:
            self.deliver(message)

    def resources(self) -> list[NodeResources]:
        return list(self._resources.resources)

    def links(self) -> Links:
        return dict(self._resources.links)

    def spawn(self, machine: str, memory: dict[str, int]) -> Address:
        return self._request(protocol.SpawnWorker(next(self._numbers), machine, _sizes(memory)))

    def resize(self, worker: Address, memory: dict[str, int]) -> None:
        self._request(protocol.ResizeWorker(next(self._numbers), worker, _sizes(memory)))

    def _request(self, request: protocol.SpawnWorker | protocol.ResizeWorker) -> Address:
        response = self._pending[request.number] = Future()
        self._send_to_node(request)
        if isinstance(worker := response.result(), Failure):
            raise worker.error()
        return worker

    def stop_worker(self, worker: Address) -> None:
        """A worker's node ends it when its leader is gone, so that is what the node is told."""
        self._send_to_node(Ended(self.address, worker, "Its leader stopped it."))
        self.deliver(Ended(worker, self.address, "It was stopped."))

    def publish(self, status: Status, *, waiting: bool = False) -> None:
        update = protocol.StatusUpdate(_presentable(status), waiting)
        with self._publishing:
            self._unpublished = update

    def flush(self) -> None:
        with self._publishing:
            if self._unpublished:
                self._send_to_node(self._unpublished)
            self._unpublished = None


def _sizes(memory: dict[str, int]) -> dict[str, int]:
    return {pool: max(0, int(size)) for pool, size in memory.items()}


def _presentable(status: Status) -> Status:
    """A copy of bounded size that shares no list with the leader, with numbers fit for JSON."""
    status = status.thinned(_MAX_CURVE_POINTS)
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
        notes=status.notes[-_MAX_NOTES:],
    )


def _finite(rate: float) -> float:
    return float(rate) if math.isfinite(rate) else 0.0


class _Node(Parent):
    """The pipe to this process's node. `initialised` is set by the first message."""

    def __init__(self) -> None:
        super().__init__()
        self.initialised: Future[tuple[Initialise, PipeLeaderContext]] = Future()
        self.listen(self._on_message)

    def _on_message(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Initialise):
            self.initialised.set_result((message, PipeLeaderContext(self.send, message)))
        else:
            self.initialised.result()[1].on_message(message)

    @staticmethod
    def leave() -> NoReturn:
        """The node may be gone, and then nobody else would end what this process started."""
        kill_descendants(os.getpid())
        kill_group(os.getpid())
        os._exit(0)


def _run(init: Initialise, context: PipeLeaderContext) -> ProcessResult:
    if init.cwd:
        with contextlib.suppress(OSError):
            os.chdir(init.cwd)
    try:
        if init.spec is None:
            import_module(f"potluck.{init.kind}.worker").work(context)
            return ProcessResult()
        context.start()
        result = import_module(f"potluck.{init.kind}.leader").lead(init.spec, context)
        # The round trip through JSON gives the result as it will be stored, with NaN as null.
        return ProcessResult(msgspec.json.decode(msgspec.json.encode(result)))
    except PotluckError as error:
        return ProcessResult(failure=error.failure())
    finally:
        context.flush()


def main() -> None:
    refuse_hub_code()
    node = _Node()
    node.start_heartbeat()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="replace")
    status = 1
    try:
        node.send(_run(*node.initialised.result()))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        kill_descendants(os.getpid())
        os._exit(status)  # Unlike `sys.exit`, this waits for no thread.


if __name__ == "__main__":
    main()
