"""A child's line to its node, over standard input and output.

The child ends the moment that its input closes, even in the middle of a batch. The system closes
it however the node ends, so no child outlives its node.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import NoReturn

from potluck.node import wire
from potluck.node.pipes import listen, take_standard_input, write_message
from potluck.node.worker.inbox import Inbox, open_inbox


class Parent:
    """A child uses either `inbox` or `listen`, and does so at once."""

    def __init__(self) -> None:
        # Native code prints to standard output, which must not reach the pipe.
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._input = take_standard_input()
        self._writing = threading.Lock()

    @cached_property
    def inbox(self) -> Inbox:
        return open_inbox(self._input, self.leave)

    def listen(self, hear: Callable[[bytes], None]) -> None:
        listen(self._input, hear, self.leave)

    def send(self, message: object) -> None:
        body = wire.encode(message)
        try:
            with self._writing:
                write_message(self._output, body)
        except OSError:
            self.leave()

    def keep_pulse(self) -> None:
        def beat() -> None:
            while True:
                self.send(wire.Pulse())
                time.sleep(wire.PULSE_S)

        threading.Thread(target=beat, daemon=True).start()

    @staticmethod
    def leave() -> NoReturn:
        os._exit(0)
