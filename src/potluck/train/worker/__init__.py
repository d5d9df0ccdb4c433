"""A training worker: one rank of one replica. It follows its leader's commands until stopped."""

import contextlib
import logging
import queue
import threading

import torch

from potluck.core.errors import Failure, PotluckError
from potluck.jobs.channel import Channel, Gone, Interrupted
from potluck.jobs.pool import send_report
from potluck.jobs.protocol import COMMANDS
from potluck.threads import BACKGROUND
from potluck.train import protocol
from potluck.train.protocol import Command, Report, receive_tensors, send_tensors
from potluck.train.worker.exchange import AllReduce, NonFiniteDelta
from potluck.train.worker.models import build_model
from potluck.train.worker.trainer import Trainer

# `Trainer.load` needs these keys after the others of the same tensor.
_LOADED_LAST = (f"{protocol.LOCAL}/", "step/")

_log = logging.getLogger(__name__)


def work(channel: Channel) -> None:
    commands: queue.SimpleQueue[Command | BaseException] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, commands), daemon=True).start()

    def next_command() -> Command:
        if isinstance(command := commands.get(), BaseException):
            raise command
        return command

    try:
        build = next_command()
        assert isinstance(build, protocol.Build)
        handler = _CommandHandler(channel, build)
        send_report(channel, protocol.Built(list(handler.trainer.parameters)))
        while True:
            if response := handler.handle(next_command()):
                send_report(channel, response)
    except Exception as error:
        send_report(channel, _failed(error))
        with contextlib.suppress(Gone):
            while True:  # If the worker exited now, the leader might see that before the reason.
                next_command()


def _listen(channel: Channel, commands: "queue.SimpleQueue[Command | BaseException]") -> None:
    """Runs on its own thread, so that an `Abort` can interrupt the exchange that is running."""
    try:
        while True:
            body = channel.receive(COMMANDS, channel.leader).body
            if isinstance(command := protocol.command_decoder.decode(body), protocol.Abort):
                channel.interrupt(command.topic)
            else:
                commands.put(command)
    except BaseException as error:
        commands.put(error)


def _failed(error: Exception) -> protocol.Failed:
    if isinstance(error, Gone):
        return protocol.Failed(error.failure(), peer_lost=True)
    if isinstance(error, PotluckError):
        return protocol.Failed(error.failure(), permanent=True)
    _log.exception("Training failed")
    return protocol.Failed(Failure("error", f"{type(error).__name__}: {error}"[:2000]))


class _CommandHandler:
    """Applies commands to the trainer, and keeps an exchange's result until its commit."""

    def __init__(self, channel: Channel, build: protocol.Build) -> None:
        torch.set_num_threads(build.replica.ranks[build.rank].threads)
        config = build.model.config if isinstance(build.model, protocol.ModelSpec) else {}
        vocabulary = config.get("vocab_size", 0)
        self.trainer = Trainer(build_model(channel, build), build.settings, vocabulary)
        self._channel = channel
        self._reduced: AllReduce | None = None

    def handle(self, command: Command) -> Report | None:
        trainer = self.trainer
        match command:
            case protocol.Step():
                return trainer.step(command)
            case protocol.Evaluate():
                return trainer.model.evaluate(command.batch)
            case protocol.Exchange():
                return self._exchange(command)
            case protocol.Anchor():
                trainer.set_averaging(command.averaging)
                return trainer.digest()
            case protocol.Commit():
                trainer.commit(self._reduced, command)
                self._reduced = None
                return trainer.digest()
            case protocol.SendState() if command.to == self._channel.leader:
                self._send_state(command)
            case protocol.SendState():
                BACKGROUND.post(lambda: self._send_state(command))
            case protocol.LoadState():
                self._load_state(command)
        return None

    def _exchange(self, command: protocol.Exchange) -> protocol.Exchanged:
        self._reduced = None
        if not any(command.shares):
            return protocol.Exchanged(complete=True)
        sizes = {name: tensor.numel() for name, tensor in self.trainer.parameters.items()}
        all_reduce = AllReduce(self._channel, command, sizes)
        try:
            all_reduce.run(self.trainer.contribution)
        except NonFiniteDelta:
            return protocol.Exchanged(complete=False, non_finite=True)
        except Gone as gone:
            return protocol.Exchanged(complete=False, missing=gone.address)
        except Interrupted:
            return protocol.Exchanged(complete=False)
        self._reduced = all_reduce
        return protocol.Exchanged(complete=True)

    def _send_state(self, command: protocol.SendState) -> None:
        state = self.trainer.state(command.kinds)
        if command.names is not None:
            wanted = set(command.names)
            state = ((key, value) for key, value in state if key.partition("/")[2] in wanted)
        with contextlib.suppress(Gone):
            send_tensors(self._channel, command.to, command.topic, state)

    def _load_state(self, command: protocol.LoadState) -> None:
        self.trainer.set_averaging(False)  # This drops the old anchor and its momentum.
        self.trainer.set_averaging(command.averaging)
        for sender in command.senders:
            for bundle in receive_tensors(self._channel, sender, command.topic):
                for key in sorted(bundle, key=lambda key: key.startswith(_LOADED_LAST)):
                    self.trainer.load(key, bundle[key])
