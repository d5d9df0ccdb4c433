"""A stage's real process, spoken to as its node speaks to it."""

import queue

from potluck.process.supervisor import ChildProcess, Liveness
from potluck.stage import protocol


class StageChild:
    def __init__(self, setup):
        self.destination = None  # Of the message received last.
        self._received = queue.SimpleQueue()
        put = self._received.put
        self._child = ChildProcess("potluck.stage", Liveness(60), put, put)
        self.send(setup)

    def send(self, *messages):
        for message in messages:
            self._child.send(protocol.to_stage("", 0, message))

    def receive(self):
        envelope = self._received.get(timeout=80)
        assert isinstance(envelope, bytes), f"The stage ended: {envelope}"
        self.destination = protocol.read_destination(envelope)
        is_response = self.destination.kind == protocol.TO_CLIENT
        decoder = protocol.RESPONSES if is_response else protocol.STAGE_EVENTS
        message = protocol.read_message(envelope, decoder)
        assert not isinstance(message, protocol.Died), message
        return message

    def close(self):
        self._child.kill()
        self._child.wait()
