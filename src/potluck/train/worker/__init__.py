"""A training worker: one seat of one group. It obeys its leader until it is dismissed."""

import contextlib
import logging
import queue
import threading

import torch

from potluck.core.errors import Failure, PotluckError
from potluck.jobs.channel import Channel, Gone, Interrupted
from potluck.train import protocol
from potluck.train.protocol import Order, Report
from potluck.train.streams import receive_tensors, send_tensors
from potluck.train.worker.exchange import NotFinite, Round
from potluck.train.worker.learner import Learner, Student

_log = logging.getLogger(__name__)


def work(post: Channel) -> None:
    waiting: queue.SimpleQueue[Order | BaseException] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(post, waiting), daemon=True).start()

    def next_order() -> Order:
        if isinstance(order := waiting.get(), BaseException):
            raise order
        return order

    try:
        build = next_order()
        assert isinstance(build, protocol.Build)
        seat = _Seat(post, build)
        _report(post, protocol.Built(list(seat.learner.parameters)))
        while True:
            if report := seat.obey(next_order()):
                _report(post, report)
    except Exception as error:
        with contextlib.suppress(Gone):
            _report(post, _failed(error))
            while True:  # If it ended now, the leader might hear of that before it heard why.
                next_order()


def _listen(post: Channel, waiting: "queue.SimpleQueue[Order | BaseException]") -> None:
    try:
        while True:
            order = protocol.order_decoder.decode(post.receive(protocol.ORDERS, post.leader).body)
            if isinstance(order, protocol.Abandon):
                post.interrupt(order.topic)
            else:
                waiting.put(order)
    except BaseException as error:
        waiting.put(error)


def _report(post: Channel, report: Report) -> None:
    post.send(post.leader, protocol.REPORTS, protocol.encode(report))


def _failed(error: Exception) -> protocol.Failed:
    if isinstance(error, Gone):
        return protocol.Failed(error.failure(), lost=True)
    if isinstance(error, PotluckError):
        return protocol.Failed(error.failure(), certain=True)
    _log.exception("Training failed")
    return protocol.Failed(Failure("error", f"{type(error).__name__}: {error}"[:2000]))


def _student(post: Channel, build: protocol.Build) -> Student:
    # Apart, since a task needn't wait for transformers to load.
    if isinstance(build.plan, protocol.TaskPlan):
        from potluck.train.worker.task import TaskStudent

        return TaskStudent(post, build, build.plan)
    from potluck.train.worker.language import LanguageStudent

    return LanguageStudent(post, build, build.plan)


class _Seat:
    def __init__(self, post: Channel, build: protocol.Build) -> None:
        torch.set_num_threads(build.group.ranks[build.rank].threads)
        self.learner = Learner(_student(post, build), build.settings)
        self._post = post
        self._gathered: Round | None = None

    def obey(self, order: Order) -> Report | None:
        learner = self.learner
        match order:
            case protocol.Step():
                return learner.step(order)
            case protocol.Evaluate():
                return learner.student.evaluate(order.batch)
            case protocol.Exchange():
                return self._exchange(order)
            case protocol.Give() if order.to == self._post.leader:
                self._give(order)
                return None
            case protocol.Give():
                threading.Thread(target=self._give, args=(order,), daemon=True).start()
                return None
            case protocol.Take():
                self._take(order)
                return None
            case protocol.Anchor():
                learner.anchor(order.averaging)
            case protocol.Commit():
                assert learner.outer
                learner.outer.commit(self._gathered, order)
                self._gathered = None
                if order.spoilt:
                    learner.forget()
        return protocol.Settled(learner.outer.digest() if learner.outer else 0)

    def _exchange(self, order: protocol.Exchange) -> protocol.Gathered:
        assert self.learner.outer
        self._gathered = None
        if not any(order.shares):
            return protocol.Gathered(whole=True)
        sizes = {name: tensor.numel() for name, tensor in self.learner.parameters.items()}
        exchange = Round(self._post, order, sizes)
        try:
            exchange.gather(self.learner.outer.delta)
        except NotFinite:
            return protocol.Gathered(whole=False, spoilt=True)
        except Gone as gone:
            return protocol.Gathered(whole=False, missing=gone.address)
        except Interrupted:
            return protocol.Gathered(whole=False)
        self._gathered = exchange
        return protocol.Gathered(whole=True)

    def _give(self, order: protocol.Give) -> None:
        state = self.learner.state(order.kinds)
        if order.names is not None:
            wanted = set(order.names)
            state = ((key, value) for key, value in state if key.partition("/")[2] in wanted)
        with contextlib.suppress(Gone):
            send_tensors(self._post, order.to, order.topic, state)

    def _take(self, order: protocol.Take) -> None:
        self.learner.anchor(False)  # What it had of the shared state is void.
        self.learner.anchor(order.averaging)
        for sender in order.senders:
            for bundle in receive_tensors(self._post, sender, order.topic):
                # A bundle has no order of its own.
                for key in sorted(bundle, key=lambda key: key.startswith(_LOADED_LAST)):
                    self.learner.load(key, bundle[key])


_LOADED_LAST = (f"{protocol.LOCAL}/", "step/")
