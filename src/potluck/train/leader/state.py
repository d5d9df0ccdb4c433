"""What a training checkpoint holds, and moving that between it and the replicas.

Its record is a `History`, whose field names are therefore a stored format. Shared tensors are
stored as KIND/NAME, and a replica's own as KIND/NAME@INDEX.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from torch import Tensor

from potluck.jobs.channel import Address, Gone
from potluck.jobs.checkpoints import Checkpoint, Checkpoints
from potluck.threads import ThreadPool
from potluck.train import protocol
from potluck.train.leader.replicas import ReplicaPool, ReplicaState
from potluck.train.protocol import FIXED, LOCAL, MOMENTS, MOMENTUM, POSITION, WEIGHTS

METRICS = "metrics.json"
_METRICS_VERSION = 1
_MAX_POINTS = 500
_MAX_RECENT_STEPS = 10
_SHARED = (WEIGHTS, MOMENTUM)
_OWN = (*MOMENTS, FIXED, POSITION)
_PARALLEL_RESTORES = 4  # Each holds a few bundles of tensors in the leader's memory.


class Curve(Struct):
    """Mean losses over runs of steps, which double in length to keep the points few."""

    width: int = 1
    sums: dict[int, tuple[float, int]] = {}  # By run: the summed loss and what it counts.

    def add(self, step: int, loss: float, counted: int) -> None:
        self._add((step - 1) // self.width, loss * counted, counted)
        if len(self.sums) > _MAX_POINTS:
            old, self.sums, self.width = self.sums, {}, 2 * self.width
            for run, (total, count) in old.items():
                self._add(run // 2, total, count)

    def points(self, last_step: int) -> list[tuple[int, float]]:
        return [
            (min((run + 1) * self.width, last_step), total / count)
            for run, (total, count) in sorted(self.sums.items())
        ]

    def _add(self, run: int, total: float, counted: int) -> None:
        before, count = self.sums.get(run, (0.0, 0))
        self.sums[run] = before + total, count + counted


class History(Struct, kw_only=True):
    """How far a job has come."""

    identity: dict[str, str]  # What a resumed job must have in common with this one.
    step: int = 0
    position: int = 0  # Rows sent to replicas, or a task's batches.
    done: int = 0  # Tokens trained on, or a task's examples.
    seconds: float = 0.0
    limit_from_s: float = 0.0  # The time limit counts from this many `seconds`.
    warmup: int | None = None
    rounds: int = 0
    round_step: int = 0  # Steps into the present round.
    round_counted: list[int] = []  # Each replica's weight in that round so far.
    machines: int = 0  # How many were at work when it was saved.
    nodes: list[str] = []  # All that have made a step.
    losses: Curve = field(default_factory=Curve)
    recent: dict[int, tuple[float, int]] = {}  # The last steps' summed losses and their counts.
    first_loss: float | None = None
    validation: list[tuple[int, float]] = []
    validated_at: int = 0
    settings: dict[
        str, Any
    ] = {}  # They let a copy of a checkpoint be run without its job's folder.

    @property
    def validation_loss(self) -> float | None:
        """That of the present weights, if they were trained and it was measured."""
        return dict(self.validation[-1:]).get(self.step) if self.step else None

    def metrics(self, **summary: object) -> bytes:
        curves = {"loss": self.losses.points(self.step), "validation": self.validation}
        points = {name: [{"step": s, "loss": x} for s, x in c] for name, c in curves.items()}
        content = {"version": _METRICS_VERSION, **summary, "curves": points}
        return msgspec.json.format(msgspec.json.encode(content)) + b"\n"

    def add_loss(self, step: int, loss: float, counted: int) -> None:
        self.losses.add(step, loss, counted)
        total, count = self.recent.get(step, (0.0, 0))
        self.recent[step] = total + loss * counted, count + counted
        if self.first_loss is None or step == 1:
            self.first_loss = self.recent[step][0] / self.recent[step][1]
        if len(self.recent) > _MAX_RECENT_STEPS:
            del self.recent[min(self.recent)]

    def final_loss(self) -> float | None:
        """The mean over the last tenth of the steps, ten at most, since one batch is noisy."""
        last = [self.recent[step] for step in sorted(self.recent)[-max(1, self.step // 10) :]]
        return sum(total for total, _ in last) / sum(n for _, n in last) if last else None


def validation_loss(checkpoint: Checkpoint) -> float | None:
    return checkpoint.record(History).validation_loss


def save(
    pool: ReplicaPool,
    checkpoints: Checkpoints,
    history: History,
    files: Mapping[str, bytes],
    *,
    exact: bool = False,
    resumable: bool = True,
) -> bool:
    """Returns False if a worker was lost meanwhile, and nothing was saved.

    An `exact` checkpoint has every replica's own state. Otherwise it has that of one replica, on
    this node if there is one, so that saving crosses no link. Unless it is `resumable`, it has only
    the model's tensors. `files` are stored beside them.
    """
    replicas = pool.active
    nearest = max(replicas, key=lambda each: each.nodes.count(pool.context.node) / len(each.nodes))
    own = [*_OWN, LOCAL] if exact else [*_OWN]
    if exact:
        counted = [0 if replica.non_finite else replica.counted for replica in replicas]
        history = replace(history, round_counted=counted)
    try:
        with checkpoints.writing(history.step, resumable=resumable) as writer:
            for index, replica in enumerate(replicas if exact else [nearest]):
                kinds = [*_SHARED, *own] if replica is nearest else own
                for bundle in _fetch_state(pool, replica, kinds if resumable else [WEIGHTS, FIXED]):
                    writer.add({_stored_key(key, index): each for key, each in bundle.items()})
            writer.record(history)
            for name, data in {**files, METRICS: history.metrics()}.items():
                writer.write(name, data)
    except Gone as gone:
        while gone.address in pool.workers:  # Otherwise the same worker would be asked again.
            pool.poll()
        return False
    return True


def restore(
    pool: ReplicaPool, replicas: list[ReplicaState], checkpoint: Checkpoint, history: History
) -> None:
    """Replicas beyond the saved ones start from the shared weights and the first one's moments."""
    topic, stored = pool.new_topic("restore"), checkpoint.names()
    saved = {int(key.rpartition("@")[2]) for key in stored if not key.startswith(_SHARED)}

    def tensors(index: int, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        for kind in (*_SHARED, LOCAL, *_OWN):
            source = index if index in saved or kind in (LOCAL, POSITION) else 0
            for key in stored:
                plain = key if kind in _SHARED else key.removesuffix(f"@{source}")
                found, _, name = plain.partition("/")
                applies = kind in _SHARED or plain != key
                if found == kind and applies and (name in names or kind in (FIXED, POSITION)):
                    yield plain, checkpoint.tensor(key)

    def send(address: Address, index: int, names: set[str]) -> None:
        with contextlib.suppress(Gone):
            protocol.send_tensors(pool.context, address, topic, tensors(index, names))

    threads = ThreadPool("restore", _PARALLEL_RESTORES, backlog=len(pool.workers))
    load = protocol.LoadState(topic, [pool.context.address], averaging=len(replicas) > 1)
    sending = []
    for index, replica in enumerate(replicas):
        replica.counted = sum(history.round_counted[index : index + 1])
        pool.broadcast(replica, load)
        for address, names in replica.trained.items():
            sending.append(threads.submit(functools.partial(send, address, index, set(names))))
    history.round_counted = []
    for future in sending:
        while not future.done():
            pool.poll()
        future.result()


def model_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """Maps the name of each tensor of the trained model to its key in the checkpoint."""
    return {
        key.partition("/")[2].removesuffix("@0"): key
        for key in checkpoint.names()
        if key.startswith(f"{WEIGHTS}/") or (key.startswith(f"{FIXED}/") and key.endswith("@0"))
    }


def _stored_key(key: str, replica: int) -> str:
    return key if key.startswith(_SHARED) else f"{key}@{replica}"


def _fetch_state(
    pool: ReplicaPool, replica: ReplicaState, kinds: list[str]
) -> Iterator[dict[str, Tensor]]:
    # The ranks are asked in turn, so that losing one leaves no other waiting to be read.
    for address in replica.addresses:
        topic = pool.new_topic("save")
        pool.send(address, protocol.SendState(topic, pool.context.address, kinds))
        for bundle in protocol.receive_tensors(pool.context, address, topic, lambda: pool.poll(0)):
            yield bundle
            pool.poll(0)
