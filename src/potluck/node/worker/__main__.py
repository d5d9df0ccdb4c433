"""A stage's process."""

import traceback

import msgspec

from potluck.core.errors import PotluckError
from potluck.engine import native
from potluck.node import wire
from potluck.node.worker.embedder import EmbeddingHead
from potluck.node.worker.head import Head
from potluck.node.worker.parent import Parent
from potluck.node.worker.relay import relay


def main() -> None:
    parent = Parent()
    parent.keep_pulse()
    inbox = parent.inbox
    try:
        native.start()  # The node is still writing the stage's file.
        setup = msgspec.msgpack.decode(inbox.get()[1], type=wire.Setup)
        if setup.head and setup.head.embeds:
            EmbeddingHead(setup, parent).run()
        if setup.head:
            Head(setup, setup.head, parent).run()
        relay(setup, parent)
    except PotluckError as error:
        parent.send(wire.Died(error.failure()))
    except Exception:
        traceback.print_exc()
    parent.leave()


if __name__ == "__main__":
    main()
