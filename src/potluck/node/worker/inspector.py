"""A short-lived process that answers one question about the machine's devices."""

from pathlib import Path

import msgspec

from potluck.core.errors import PotluckError
from potluck.engine import devices
from potluck.node.questions import Build, Kernel, Look, Question, Reply
from potluck.node.worker.parent import Parent


def answer(question: Question) -> object:
    if isinstance(question, Look):
        return devices.survey()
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
