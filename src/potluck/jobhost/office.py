"""The `Office` of a job's process, over the pipe to its node."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from potluck.core.errors import Failure
from potluck.core.hardware import Links
from potluck.core.jobs import Status
from potluck.jobhost.protocol import Begin, Dismiss, Hire, Hired, Market, Publish, Resize, Stop
from potluck.jobs.channel import Address, FragmentChannel, NodeResources
from potluck.jobs.protocol import Ended, Packet

_PUBLISH_EVERY_S = 0.25
_MOST_POINTS = 500
_MOST_NOTES = 100


class PipeLeaderContext(FragmentChannel):
    def __init__(self, send: Callable[[object], None], begin: Begin) -> None:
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
        self._market = Market([], {})
        self._informed = threading.Event()
        self._numbers = itertools.count()
        self._hiring: dict[int, Future[Address | Failure]] = {}
        self._publishing = threading.Lock()
        self._unpublished: Publish | None = None

    def open(self) -> None:
        """For a leader, before it begins."""

        def keep_publishing() -> None:
            while True:
                time.sleep(_PUBLISH_EVERY_S)
                self.flush()

        self._informed.wait()
        threading.Thread(target=keep_publishing, daemon=True).start()

    def hear(self, message: Packet | Market | Hired | Stop) -> None:
        if isinstance(message, Market):
            self._market = message
            self._informed.set()
        elif isinstance(message, Hired):
            self._hiring.pop(message.number).set_result(message.worker)
        elif isinstance(message, Stop):
            self.stopping = True
        else:
            self.deliver(message)

    def resources(self) -> list[NodeResources]:
        return list(self._market.resources)

    def links(self) -> Links:
        return dict(self._market.links)

    def spawn(self, machine: str, memory: dict[str, int]) -> Address:
        return self._ask(Hire(next(self._numbers), machine, _sizes(memory)))

    def resize(self, worker: Address, memory: dict[str, int]) -> None:
        self._ask(Resize(next(self._numbers), worker, _sizes(memory)))

    def _ask(self, request: Hire | Resize) -> Address:
        answer = self._hiring[request.number] = Future()
        self._tell(request)
        if isinstance(worker := answer.result(), Failure):
            raise worker.error()
        return worker

    def stop_worker(self, worker: Address) -> None:
        self._tell(Dismiss(worker))
        self.deliver(Ended(worker, self.address, "It was dismissed."))

    def publish(self, status: Status, *, waiting: bool = False) -> None:
        publish = Publish(_presentable(status), waiting)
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
