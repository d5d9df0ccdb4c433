"""What the pipeline's tests have each rank do."""

import contextlib
import threading
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from potluck.train.pipeline import stage
from potluck.train.pipeline.backends import connect
from tests.train.pipeline.ranks import closing
from tests.train.pipeline.reference import gradients_of, packed_rows


def train(worker, case):
    """The step that counts comes after another and an evaluation, which must leave no trace."""
    with worker.runner(case, checks=True) as runner:
        runner.step(packed_rows(4, seed=1))
        evaluation = runner.evaluate(packed_rows(5, seed=2))
        nothing = runner.evaluate(packed_rows(0))
        loss = runner.step(packed_rows(4))
        sockets = psutil.Process().net_connections()
        return {
            "loss": loss,
            "gradients": gradients_of(runner),
            "evaluation": evaluation,
            "nothing": nothing,
            "total": runner.total(10.0**worker.rank),
            "fetched": worker.fetched,
            "unpickled": worker.unpickled,
            "listening": {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN},
        }


def train_without_declared_shapes(worker, case):
    real = stage.PipelineStage
    with (
        mock.patch.object(stage, "PipelineStage", lambda *args, **_: real(*args)),
        mock.patch.object(stage._Layers, "forward", lambda _, x, positions: x.float().exp()),
        worker.runner(case) as runner,
        contextlib.suppress(Exception),
    ):
        runner._schedule.eval(*[torch.ones(4, 1)][worker.rank :], positions=torch.ones(4))
    return worker.unpickled


def exchange(worker):
    """Rank 0 takes its messages in another order than they came in."""
    with closing(connect("mesh", worker.peers(), torch.device("cpu"))):
        if worker.rank:
            for turn, tag in enumerate((5, 6, 5)):
                dist.send(torch.tensor([worker.rank, tag, turn]), 0, tag=tag)
            return None
        wanted = [(2, 6), (1, 6), (1, 5), (2, 5), (2, 5), (1, 5)]
        found = torch.zeros(len(wanted), 3, dtype=torch.long)
        for row, (source, tag) in zip(found, wanted, strict=True):
            dist.recv(row, source, tag=tag)
        return found.tolist()


def stall(worker, case, stalled):
    """One rank stays away from the second step, and keeps its connections open."""
    with worker.runner(case) as runner:
        runner.step(packed_rows(4))
        runner.total(0)
        if worker.rank == stalled:
            for address in worker.addresses[:stalled] + worker.addresses[stalled + 1 :]:
                worker.channel.receive("freed", address)
            return None
        threading.Timer(0.3, worker.channel.interrupt, [worker.topic]).start()
        try:
            return runner.step(packed_rows(4))
        finally:
            worker.channel.send(worker.addresses[stalled], "freed", b"")


def die(worker, case, dying):
    with worker.runner(case) as runner:
        runner.step(packed_rows(4))
        runner.total(0)
        return None if worker.rank == dying else runner.step(packed_rows(4))
