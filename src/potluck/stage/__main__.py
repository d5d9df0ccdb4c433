"""A stage's process: it reads its setup, and runs the loop for its place in the ring."""

import traceback

from potluck.core.errors import DamagedTensorError, PotluckError
from potluck.engine import native
from potluck.process.child import Inbox, Parent
from potluck.stage import protocol
from potluck.stage.confirmation import excess_of
from potluck.stage.embedding_head import EmbeddingHead
from potluck.stage.runner import Head, run_stage


def main() -> None:
    parent = Parent()
    parent.start_heartbeat()
    inbox, outbox = parent.inbox, protocol.Outbox(parent.send_bytes)
    try:
        native.start()  # This overlaps with the node's fetching of the weights.
        while True:
            message = protocol.read_message(inbox.get()[1], protocol.SETUPS)
            if isinstance(message, protocol.SizeCheck) and (excess := excess_of(message)):
                outbox.to_node(protocol.Underestimated(excess))
                break
            try:
                if isinstance(message, protocol.Setup):  # A ring's messages follow one that failed.
                    _run(message, inbox, outbox)
            except DamagedTensorError as error:
                outbox.to_node(protocol.Damaged(error.failure()))
    except PotluckError as error:
        outbox.to_node(protocol.Died(error.failure()))
    except Exception:
        traceback.print_exc()
    parent.leave()


def _run(setup: protocol.Setup, inbox: Inbox, outbox: protocol.Outbox) -> None:
    if setup.head is None:
        run_stage(setup, inbox, outbox)
    elif setup.head.embeds:
        EmbeddingHead(setup, inbox, outbox).run()
    else:
        Head(setup, setup.head, inbox, outbox).run()


if __name__ == "__main__":
    main()
