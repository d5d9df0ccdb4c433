"""A short-lived process that runs one query about the machine's devices.

libllama runs only in such children and in stages, so a driver's crash can't take the node down.
"""

import queue
from typing import TypeVar

import msgspec
from msgspec import Struct

from potluck.core.errors import Failure, PotluckError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.protocol import WireMessage
from potluck.engine import devices
from potluck.engine.host import cpu_tuning
from potluck.process.child import Parent
from potluck.process.supervisor import ChildProcess, Exit, Liveness

# A GPU's first start may compile its shaders, which takes minutes.
_LIVENESS = Liveness(silence_s=300, heartbeats=False)

T = TypeVar("T")


class ListDevices(WireMessage, frozen=True):
    """Which devices and memory pools there are."""


class MeasureSpeed(WireMessage, frozen=True):
    """How fast a device runs each family of tensor types."""

    device: str
    threads: int


class CheckKernel(WireMessage, frozen=True):
    """Whether a device computes correctly."""

    device: str


class CheckBuild(WireMessage, frozen=True):
    """Whether this build of libllama leaves a GPU unused."""


Query = ListDevices | MeasureSpeed | CheckKernel | CheckBuild


class _Response(Struct, frozen=True):
    """A query's result, or why it has none."""

    value: object = None
    failure: Failure | None = None


def query_devices(query: Query, result_type: type[T]) -> T | None:
    received: queue.SimpleQueue[bytes | Exit] = queue.SimpleQueue()
    tuning = {}
    if isinstance(query, MeasureSpeed) and query.device == CPU:
        tuning = cpu_tuning(query.threads)
    child = ChildProcess(
        "potluck.node.device_query", _LIVENESS, received.put, received.put, tuning=tuning
    )
    child.send(msgspec.msgpack.encode(query))
    try:
        body = received.get()
    finally:
        child.kill()
        child.wait()
    if isinstance(body, Exit):
        raise UnavailableError(
            f"libllama failed on this machine ({body}). Install a build of llama-cpp-python that "
            "matches its processor and GPU driver; docs/install.md has the commands."
        )
    response = msgspec.msgpack.decode(body, type=_Response)
    if response.failure:
        raise response.failure.error()
    return None if response.value is None else msgspec.convert(response.value, result_type)


def _run(query: Query) -> object:
    if isinstance(query, ListDevices):
        return devices.detect_devices()
    if isinstance(query, CheckKernel):
        return devices.check_kernel(query.device)
    if isinstance(query, CheckBuild):
        return devices.build_advice()
    from potluck.engine import probe  # It is slow to import, and only this query needs it.

    return probe.measure(query.device, query.threads)


def main() -> None:
    parent = Parent()
    query = msgspec.msgpack.Decoder(Query).decode(parent.inbox.get()[1])
    try:
        parent.send(_Response(value=_run(query)))
    except PotluckError as error:
        parent.send(_Response(failure=error.failure()))
    parent.leave()


if __name__ == "__main__":
    main()
