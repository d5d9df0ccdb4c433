"""Seats in processes of their own, with real mailboxes, that stay from one test to the next."""

import itertools
import multiprocessing
import sys
import threading
from contextlib import closing

import msgspec
import torch

from potluck.jobs.channel import FragmentChannel
from potluck.jobs.protocol import Ended, Packet
from potluck.train.pipeline import build_runner
from tests.train.parts.reference import base_weights, draw_adapters

PATIENCE_S = 120


class Seats:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "potluck.train.pipeline.stage"])
        self._inboxes = [context.Queue() for _ in range(count)]
        # Apart from the inboxes, whose locks a killed seat may take with it.
        self._notices = [context.Queue() for _ in range(count)]
        self._pipes, self.processes = [], []
        self._topics = (f"part-{number}" for number in itertools.count())
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, self._inboxes, self._notices[rank], theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            self._pipes.append(ours)
            self.processes.append(process)

    def start(self, count, work, *args):
        """`work(seat, *args)` on the first `count` seats."""
        topic = next(self._topics)
        for pipe in self._pipes[:count]:
            pipe.send((topic, count, work, args))

    def result(self, rank):
        """What it returned or raised."""
        assert self._pipes[rank].poll(PATIENCE_S), f"Seat {rank} is stuck."
        return self._pipes[rank].recv()

    def run(self, count, work, *args):
        self.start(count, work, *args)
        results = [self.result(rank) for rank in range(count)]
        assert not any(isinstance(result, Raised) for result in results), results
        return results

    def announce_death(self, rank):
        for other, notices in enumerate(self._notices):
            notices.put(msgspec.msgpack.encode(Ended(str(rank), str(other), "It was killed.")))

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class Raised(msgspec.Struct):
    kind: type
    text: str


class InSeat:
    """What a test's work is given."""

    def __init__(self, post, topic, count):
        self.post, self.topic, self.rank = post, topic, int(post.address)
        self.addresses = [str(rank) for rank in range(count)]
        self.fetched, self.unpickled = [], []

    def part(self, case):
        weights = base_weights(case)

        def fetch(name):
            self.fetched.append(name)
            return weights[name]

        place = self.rank, self.addresses, self.post, self.topic
        part = build_runner(case.config, case.workload, case.group, *place, case.backend, fetch)
        draw_adapters(part)
        return closing(part)


def _serve(rank, inboxes, notices, pipe):
    torch.set_num_threads(1)
    facts = {"leader": "0", "node": f"node{rank}", "threads": 1, "may_run_code": False}
    post = FragmentChannel(
        lambda mail: inboxes[int(mail.to)].put(msgspec.msgpack.encode(mail)),
        address=str(rank),
        host="127.0.0.1",
        **facts,
    )

    def deliver(queue):
        while True:
            post.deliver(msgspec.msgpack.decode(queue.get(), type=Packet))

    def audit(event, args):
        if seat and event == "pickle.find_class":
            seat.unpickled.append(args)

    seat = None
    for queue in inboxes[rank], notices:
        threading.Thread(target=deliver, args=(queue,), daemon=True).start()
    sys.addaudithook(audit)
    while True:
        topic, count, work, args = pipe.recv()
        seat = InSeat(post, topic, count)
        try:
            result = work(seat, *args)
        except Exception as error:
            result = Raised(type(error), f"{error} (from {error.__cause__!r})")
        pipe.send(result)
