"""Ranks in processes of their own, with real channels, that stay from one test to the next."""

import itertools
import multiprocessing
import sys
import threading
from contextlib import contextmanager

import msgspec
import torch
import torch.distributed as dist

from potluck.jobs.channel import Channel
from potluck.jobs.protocol import Ended, Packet
from potluck.train.model.probe import check_loss
from potluck.train.pipeline import Peers, build_runner
from tests.train.pipeline.reference import base_weights, randomise_adapters

TIMEOUT_S = 120


class Ranks:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "potluck.train.pipeline.stage"])
        self._inboxes = [context.Queue() for _ in range(count)]
        # Apart from the inboxes, whose locks a killed rank may take with it.
        self._notices = [context.Queue() for _ in range(count)]
        self._pipes, self.processes = [], []
        self._topics = (f"runner-{number}" for number in itertools.count())
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, self._inboxes, self._notices[rank], theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            self._pipes.append(ours)
            self.processes.append(process)

    def start(self, count, work, *args):
        """`work(worker, *args)` on the first `count` ranks."""
        topic = next(self._topics)
        for pipe in self._pipes[:count]:
            pipe.send((topic, count, work, args))

    def result(self, rank):
        """What it returned or raised."""
        assert self._pipes[rank].poll(TIMEOUT_S), f"Rank {rank} is stuck."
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


class Worker:
    """What a test's work is given."""

    def __init__(self, channel, topic, count):
        self.channel, self.topic, self.rank = channel, topic, int(channel.address)
        self.addresses = [str(rank) for rank in range(count)]
        self.fetched, self.unpickled = [], []

    def peers(self):
        return Peers(self.channel, self.topic, self.addresses, self.rank)

    def runner(self, case, checks=False):
        weights = base_weights(case)

        def fetch(name):
            self.fetched.append(name)
            return weights[name]

        runner = build_runner(case.spec, case.replica, self.peers(), case.backend, fetch)
        if checks:
            check_loss(runner, case.spec)
        randomise_adapters(runner)
        return closing(runner)


@contextmanager
def closing(user_of_the_group):
    """A real worker's process group ends with its process, but these processes are used again."""
    try:
        yield user_of_the_group
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _serve(rank, inboxes, notices, pipe):
    torch.set_num_threads(1)
    facts = {"leader": "0", "node": f"node{rank}", "may_run_code": False}
    channel = Channel(
        lambda packet: inboxes[int(packet.to)].put(msgspec.msgpack.encode(packet)),
        address=str(rank),
        host="127.0.0.1",
        **facts,
    )

    def deliver(queue):
        while True:
            channel.deliver(msgspec.msgpack.decode(queue.get(), type=Packet))

    def audit(event, args):
        if worker and event == "pickle.find_class":
            worker.unpickled.append(args)

    worker = None
    for queue in inboxes[rank], notices:
        threading.Thread(target=deliver, args=(queue,), daemon=True).start()
    sys.addaudithook(audit)
    while True:
        topic, count, work, args = pipe.recv()
        worker = Worker(channel, topic, count)
        try:
            result = work(worker, *args)
        except Exception as error:
            result = Raised(type(error), f"{error} (from {error.__cause__!r})")
        pipe.send(result)
