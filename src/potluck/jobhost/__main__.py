"""A job's process: its leader, or one of its workers."""

import contextlib
import io
import os
import sys
import traceback
from concurrent.futures import Future
from importlib import import_module
from typing import NoReturn

import msgspec

from potluck.core.errors import PotluckError
from potluck.jobhost.office import PipeLeaderContext
from potluck.jobhost.protocol import Begin, Outcome, ToProcess
from potluck.jobs.task import refuse_hub_code
from potluck.process.child import Parent
from potluck.process.supervisor import kill_descendants, kill_group

_DECODER: "msgspec.msgpack.Decoder[ToProcess]" = msgspec.msgpack.Decoder(ToProcess)


class _Node(Parent):
    def __init__(self) -> None:
        super().__init__()
        self.begun: Future[tuple[Begin, PipeLeaderContext]] = Future()
        self.listen(self._arrive)

    def _arrive(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Begin):
            self.begun.set_result((message, PipeLeaderContext(self.send, message)))
        else:
            self.begun.result()[1].hear(message)

    @staticmethod
    def leave() -> NoReturn:
        """The node may be gone, and then nobody else would end what this process started."""
        kill_descendants(os.getpid())
        kill_group(os.getpid())
        os._exit(0)


def _perform(begin: Begin, office: PipeLeaderContext) -> Outcome:
    if begin.cwd:
        with contextlib.suppress(OSError):
            os.chdir(begin.cwd)
    try:
        if begin.spec is None:
            import_module(f"potluck.{begin.kind}.worker").work(office)
            return Outcome()
        office.open()
        result = import_module(f"potluck.{begin.kind}.leader").lead(begin.spec, office)
        return Outcome(msgspec.json.decode(msgspec.json.encode(result)))  # As it will be stored.
    except PotluckError as error:
        return Outcome(failure=error.failure())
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
