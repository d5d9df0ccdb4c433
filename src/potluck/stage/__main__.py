"""A stage's process: it reads its setup, and runs the loop for its place in the ring."""

import time
import traceback

import psutil

from potluck.core.errors import DamagedTensorError, PotluckError, UnavailableError
from potluck.engine import native
from potluck.process.child import HEARTBEAT_S, Inbox, Parent
from potluck.stage import protocol
from potluck.stage.confirmation import excess_of
from potluck.stage.embedding_head import EmbeddingHead
from potluck.stage.runner import Head, run_stage
from potluck.stage.watchdog import Watchdog

_HEARTBEAT_CPU_S = 0.005  # A heartbeat alone takes less.


def main() -> None:
    parent, watchdog = Parent(), Watchdog()
    inbox, outbox = parent.inbox, protocol.Outbox(parent.send_bytes)
    cpu_s = 0.0

    def is_working() -> bool:
        nonlocal cpu_s
        before_s, cpu_s = cpu_s, time.process_time()
        uses_cpu = cpu_s - before_s > _HEARTBEAT_CPU_S
        return uses_cpu or psutil.Process().status() == psutil.STATUS_DISK_SLEEP

    def watch() -> None:
        if why := watchdog.tick(HEARTBEAT_S, is_working):
            outbox.to_node(protocol.Died(UnavailableError(why).failure()))

    try:
        native.load()  # Before the first heartbeat, or a cold disk would look like a freeze.
        parent.start_heartbeat(watch)
        native.start()  # This overlaps with the node's fetching of the weights.
        while True:
            envelope = inbox.get()[1]
            message = envelope and protocol.read_message(envelope, protocol.SETUPS)
            if isinstance(message, protocol.SizeCheck) and (excess := excess_of(message)):
                outbox.to_node(protocol.Underestimated(excess))
                break
            try:
                if isinstance(message, protocol.Setup):  # A ring's messages follow one that failed.
                    _run(message, inbox, outbox, watchdog)
            except DamagedTensorError as error:
                outbox.to_node(protocol.Damaged(error.failure()))
    except PotluckError as error:
        outbox.to_node(protocol.Died(error.failure()))
    except Exception:
        traceback.print_exc()
    parent.leave()


def _run(setup: protocol.Setup, inbox: Inbox, outbox: protocol.Outbox, watchdog: Watchdog) -> None:
    if setup.head is None:
        run_stage(setup, inbox, outbox, watchdog)
    elif setup.head.embeds:
        EmbeddingHead(setup, setup.head, inbox, outbox, watchdog).run()
    else:
        Head(setup, setup.head, inbox, outbox, watchdog).run()


if __name__ == "__main__":
    main()
