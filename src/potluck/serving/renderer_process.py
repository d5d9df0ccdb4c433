"""The process that renders chat templates and checks schemas, neither of which can be trusted.

It doesn't use `Parent`, which would bring in the engine, and whose thread couldn't end a
computation that never lets go of the interpreter. It leaves when its input closes, and the system
ends it if a job takes too long, so it never outlives its node by more than that.
"""

import contextlib
import faulthandler
import json
import os
import signal
import sys

import msgspec

from potluck.chat.job import Prompt, RenderRequest
from potluck.chat.limits import MAX_MEMORY_BYTES
from potluck.chat.prompt import compose
from potluck.core.errors import Failure, InvalidRequestError, PotluckError
from potluck.process.pipes import read_message, write_message


def main() -> None:
    if sys.platform == "linux":  # Elsewhere only the node's watch bounds its memory.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # The owner has set a lower one.
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    write_message(sys.stdout.buffer, str(os.getpid()).encode())
    while (body := read_message(sys.stdin.buffer)) is not None:
        seconds, job = msgspec.convert(json.loads(body), tuple[float, RenderRequest])
        _end_after(seconds)
        write_message(sys.stdout.buffer, json.dumps(msgspec.to_builtins(_reply(job))).encode())
        _end_after(0)


def _reply(job: RenderRequest) -> tuple[Prompt | None, Failure | None]:
    try:
        return compose(job), None
    except PotluckError as error:
        return None, error.failure()
    except RecursionError:
        return None, InvalidRequestError("A schema is nested too deeply. Flatten it.").failure()


def _end_after(seconds: float) -> None:
    """0 cancels. Processor time, where it can be counted: the machine may be busy."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
