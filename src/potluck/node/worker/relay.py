"""A stage that isn't the head: take a batch, compute it, pass it on."""

from typing import NoReturn

import msgspec

from potluck.node import wire
from potluck.node.worker.activations import pack
from potluck.node.worker.layers import Layers
from potluck.node.worker.parent import Parent


def relay(setup: wire.Setup, parent: Parent) -> NoReturn:
    layers = Layers(setup, parent)
    decode = msgspec.msgpack.Decoder(wire.Frame | wire.Withdraw | wire.Rebind).decode
    position = setup.position
    parent.send(wire.Ready(setup.placement))
    while True:
        for arrived_s, body in parent.inbox.take(wait=not layers.queue):
            message = decode(body)
            if isinstance(message, wire.Withdraw):
                layers.withdraw(message.numbers)
            elif isinstance(message, wire.Rebind):
                position = message.position
                layers.reset()
                parent.send(wire.Ready(message.placement))
            else:
                layers.queue.append((arrived_s, message))
        if layers.queue:
            batch, output, visits = layers.run_next()
            hidden = b"" if output is None else pack(output, setup.activations)
            frame = wire.Frame(batch, hidden, visits)
            parent.send(wire.ForStage(position + 1, wire.encode(frame)))
