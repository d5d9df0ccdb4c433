"""A stage's process."""

import traceback

import msgspec

from potluck.core.errors import PotluckError
from potluck.engine import native
from potluck.process.child import Parent
from potluck.stage import protocol
from potluck.stage.embedding_head import EmbeddingHead
from potluck.stage.head import Head
from potluck.stage.runner import relay


def main() -> None:
    parent = Parent()
    parent.start_heartbeat()
    inbox = parent.inbox
    try:
        native.start()  # The node is still writing the stage's file.
        setup = msgspec.msgpack.decode(inbox.get()[1], type=protocol.Setup)
        if setup.head and setup.head.embeds:
            EmbeddingHead(setup, parent).run()
        if setup.head:
            Head(setup, setup.head, parent).run()
        relay(setup, parent)
    except PotluckError as error:
        parent.send(protocol.Died(error.failure()))
    except Exception:
        traceback.print_exc()
    parent.leave()


if __name__ == "__main__":
    main()
