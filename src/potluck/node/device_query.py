"""A short-lived process that answers one question about the machine's devices."""

import queue
from pathlib import Path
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


class Look(WireMessage, frozen=True):
    pass


class Measure(WireMessage, frozen=True):
    device: str
    threads: int
    scratch: str


class Kernel(WireMessage, frozen=True):
    device: str


class Build(WireMessage, frozen=True):
    pass


Question = Look | Measure | Kernel | Build


class Reply(Struct, frozen=True):
    value: object = None
    failure: Failure | None = None


def ask(question: Question, answer_type: type[T]) -> T | None:
    heard: queue.SimpleQueue[bytes | Exit] = queue.SimpleQueue()
    tuning = {}
    if isinstance(question, Measure) and question.device == CPU:
        tuning = cpu_tuning(question.threads)
    child = ChildProcess(
        "potluck.node.device_query", _LIVENESS, heard.put, heard.put, tuning=tuning
    )
    child.send(msgspec.msgpack.encode(question))
    try:
        body = heard.get()
    finally:
        child.kill()
        child.wait()
    if isinstance(body, Exit):
        raise UnavailableError(
            f"libllama failed on this machine ({body}). Install a build of llama-cpp-python that "
            "matches its processor and GPU driver; docs/install.md has the commands."
        )
    reply = msgspec.msgpack.decode(body, type=Reply)
    if reply.failure:
        raise reply.failure.error()
    return None if reply.value is None else msgspec.convert(reply.value, answer_type)


def answer(question: Question) -> object:
    if isinstance(question, Look):
        return devices.detect_devices()
    if isinstance(question, Kernel):
        return devices.check_kernel(question.device)
    if isinstance(question, Build):
        return devices.build_advice()
    from potluck.engine import probe  # Slow to import, and every node's start waits for a Look.

    return probe.measure(question.device, question.threads, Path(question.scratch))


def main() -> None:
    parent = Parent()
    question = msgspec.msgpack.Decoder(Question).decode(parent.inbox.get()[1])
    try:
        parent.send(Reply(value=answer(question)))
    except PotluckError as error:
        parent.send(Reply(failure=error.failure()))
    parent.leave()


if __name__ == "__main__":
    main()
