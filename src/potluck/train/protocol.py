"""What the leader tells a worker, and what it hears back.

A worker obeys in order and decides nothing. Every seat of a group is given the same steps.

A worker's state is tensors named KIND/NAME, so it means the same however the model is cut.
"""

from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.train_settings import Bits, TrainSettings
from potluck.core.training import Replica, Workload
from potluck.jobs.channel import Address
from potluck.jobs.task import TaskSource

ORDERS = "orders"
REPORTS = "reports"
BASE = "base"  # A worker asks for a tensor of the base model by name, and is sent it.

# The same in every group.
WEIGHTS = "weights"
MOMENTUM = "momentum"
# A group's own, though another could go on from them: AdamW's, and a task's untrained tensors.
MOMENTS = ("exp_avg", "exp_avg_sq", "step")
FIXED = "fixed"
# One group's alone: its weights within a round, and its place in a task's batches.
LOCAL = "local"
PLACE = "place"


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class ModelPlan(_Message, frozen=True):
    config: dict[str, Any]
    workload: Workload
    shapes: dict[str, tuple[int, ...]]


class TaskPlan(_Message, frozen=True):
    source: TaskSource


class Build(_Message, frozen=True):
    topic: str
    plan: ModelPlan | TaskPlan
    settings: TrainSettings
    group: Replica
    rank: int
    addresses: list[Address]
    blank: bool  # The trained tensors will follow, so the base's needn't be sent.


class Step(_Message, frozen=True):
    batch: bytes
    lr: float
    warmup: int  # Counted in the optimiser's own steps, so that a new one warms up too.


class Evaluate(_Message, frozen=True):
    batch: bytes


class Anchor(_Message, frozen=True):
    """Starts to average from the present weights, or stops."""

    averaging: bool


class Route(Struct, frozen=True, array_like=True):
    address: Address
    tensors: list[int]  # Those that both seats have, as places in the receiver's `Built.trained`.


class Exchange(_Message, frozen=True):
    """Changes nothing, so it can be given again with other members."""

    topic: str
    member: int
    shares: list[float]  # Each member's weight in the mean.
    routes: list[list[Route]]  # To each member's seats.
    bits: Bits


class Abandon(_Message, frozen=True):
    """Ends an exchange. It alone is obeyed out of turn."""

    topic: str


class Commit(_Message, frozen=True):
    lr: float
    momentum: float
    spoilt: bool  # Its own round went wrong, so its optimiser starts again.
    last: bool  # It keeps no error to feed back, and so holds the very result.


class Give(_Message, frozen=True):
    """Sends its state to the leader, or in the background to a seat that joins."""

    topic: str
    to: Address
    kinds: list[str]
    names: list[str] | None = None


class Take(_Message, frozen=True):
    topic: str
    senders: list[Address]
    averaging: bool


class Built(_Message, frozen=True):
    trained: list[str]  # Sorted.


class Stepped(_Message, frozen=True):
    loss: float | None  # None if it or the gradient wasn't finite, and the step was skipped.
    counted: int  # What the loss is the mean of.
    done: int  # Tokens, or a task's examples.
    seconds: float


class Evaluated(_Message, frozen=True):
    total: float = 0.0
    counted: int = 0


class Gathered(_Message, frozen=True):
    whole: bool
    spoilt: bool = False  # Its own delta isn't finite.
    missing: Address | None = None


class Settled(_Message, frozen=True):
    digest: int  # Of the shared weights. A group's is the sum of its seats', modulo 2**64.


class Failed(_Message, frozen=True):
    failure: Failure
    lost: bool = False  # It is sound itself, but lost a worker that it needs.
    certain: bool = False  # It would fail in the same way again.


Order = Build | Step | Evaluate | Anchor | Exchange | Abandon | Commit | Give | Take
Answer = Built | Evaluated | Gathered | Settled
Report = Answer | Stepped | Failed

encode = msgspec.msgpack.encode
order_decoder: "msgspec.msgpack.Decoder[Order]" = msgspec.msgpack.Decoder(Order)
report_decoder: "msgspec.msgpack.Decoder[Report]" = msgspec.msgpack.Decoder(Report)
