"""The process that renders chat templates and checks schemas, neither of which can be trusted.

It doesn't use `Parent`, whose thread couldn't end a computation that never lets go of the
interpreter. It leaves when its input closes, and the system ends it if a prompt takes too long, so
it never outlives its node by more than that.
"""

import contextlib
import faulthandler
import json
import os
import signal
import sys
import traceback

import msgspec

from potluck.chat.protocol import MAX_MEMORY_BYTES, Prompt, RenderRequest
from potluck.core.errors import Failure, PotluckError
from potluck.process.child import read_message, write_message

# Exit statuses, by which the node tells what went wrong. A signal's number is negative.
if sys.platform == "win32":
    OUT_OF_TIME = 1  # The status with which faulthandler ends a process.
else:
    OUT_OF_TIME = -signal.SIGPROF
OUT_OF_MEMORY = 12
OUT_OF_STACK = (-10, -11, 0xC00000FD)  # SIGBUS on macOS, SIGSEGV, and Windows' stack overflow.
ABORTED = -6  # Rust aborts alike when llguidance runs out of stack and when it runs out of memory.
_UNEXPECTED = 70


def main() -> None:
    if sys.platform == "linux":  # Elsewhere only the node's watch bounds its memory.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # The owner has set a lower one.
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # The node imports this module, and needs no Jinja.
    from potluck.chat.prompt import build_prompt

    while (body := read_message(sys.stdin.buffer)) is not None:
        seconds, request = msgspec.convert(json.loads(body), tuple[float, RenderRequest])
        _end_after(seconds)
        try:
            reply: tuple[Prompt | None, Failure | None] = build_prompt(request), None
        except PotluckError as error:
            reply = None, error.failure()
        except RecursionError:
            reply = None, Failure("invalid_request", "A schema is nested too deeply. Flatten it.")
        write_message(sys.stdout.buffer, json.dumps(msgspec.to_builtins(reply)).encode())
        _end_after(0)
        del body, request, reply


def _end_after(seconds: float) -> None:
    """Sets a deadline, or with 0 clears it. It is in CPU time if possible, for a busy machine."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    try:
        main()
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except Exception:
        traceback.print_exc()
        sys.exit(_UNEXPECTED)
