"""A stage's process: it reads its setup, and runs the loop for its place in the ring."""

import traceback

from potluck.core.errors import PotluckError
from potluck.engine import native
from potluck.process.child import Parent
from potluck.stage import protocol
from potluck.stage.embedding_head import EmbeddingHead
from potluck.stage.runner import Head, run_stage


def main() -> None:
    parent = Parent()
    parent.start_heartbeat()
    inbox, outbox = parent.inbox, protocol.Outbox(parent.send_bytes)
    try:
        native.start()  # This overlaps with the node's writing of the stage's file.
        setup = protocol.read_message(inbox.get()[1], protocol.SETUPS)
        if setup.head is None:
            run_stage(setup, inbox, outbox)
        elif setup.head.embeds:
            EmbeddingHead(setup, inbox, outbox).run()
        else:
            Head(setup, setup.head, inbox, outbox).run()
    except PotluckError as error:
        outbox.to_node(protocol.Died(error.failure()))
    except Exception:
        traceback.print_exc()
    parent.leave()


if __name__ == "__main__":
    main()
