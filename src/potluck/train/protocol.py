"""What a training leader and its workers send each other: commands, reports, rows and tensors.

A worker carries out its commands in order and decides nothing. Every rank of a replica is given
the same steps.

A worker's state is tensors named KIND/NAME, so it means the same however the model is split.
The kinds are stored in checkpoints, so their values must not change.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from torch import Tensor

from potluck.core.errors import Failure
from potluck.core.train_settings import Bits, TrainSettings
from potluck.core.training import Replica, Workload
from potluck.core.units import MIB
from potluck.jobs.channel import Address, Channel
from potluck.jobs.protocol import WorkerMessage
from potluck.jobs.pytorch import pack, unpack
from potluck.jobs.task import TaskSource
from potluck.train.rows import Rows

BASE = "base"  # The topic on which a worker asks for a tensor of the base model, and gets it.

# These kinds of state are the same in every replica.
WEIGHTS = "weights"
MOMENTUM = "momentum"
# Each replica has its own optimiser state and untrained tensors, but could continue from another's.
VELOCITY = "velocity"  # Muon's momentum.
MOMENTS = ("exp_avg", "exp_avg_sq", VELOCITY, "step")
FIXED = "fixed"
# These fit one replica only: its weights within a round, and its position in a task's batches.
LOCAL = "local"
POSITION = "place"

_NEXT_TOKEN = -1  # In packed rows, this stands for a target that is the row's next token.
_BUNDLE_BYTES = 16 * MIB
_MAX_UNREAD_BUNDLES = 2
_POLL_S = 0.2


class Anatomy(Struct, frozen=True, kw_only=True):
    """What probing a language model found."""

    before: tuple[str, ...] = ()  # The tensors outside its layers that the first rank holds.
    after: tuple[str, ...] = ()  # Those that the last rank holds.
    divisible: bool = True  # Its layers pass on only hidden states, so it can be cut anywhere.
    layer_outputs: int = 0  # The length of the tuple that a layer returns, or 0 for a tensor.
    packs: bool = False  # Examples that share a row don't see each other.
    sample: bytes = b""  # A few packed rows.
    sample_loss: float = 0.0  # The whole model's mean loss on them.


class ModelSpec(WorkerMessage, frozen=True):
    """What a worker needs in order to build its layers of a language model."""

    config: dict[str, Any]
    workload: Workload
    anatomy: Anatomy = Anatomy()


class TaskSpec(WorkerMessage, frozen=True):
    """What a worker needs in order to build a task file's model."""

    source: TaskSource


class Build(WorkerMessage, frozen=True):
    """A worker's first command, which it answers with `Built`."""

    topic: str  # For the messages between the ranks of its replica.
    model: ModelSpec | TaskSpec
    settings: TrainSettings
    replica: Replica
    rank: int
    addresses: list[Address]
    blank: bool  # The trained tensors will follow, so the base model's needn't be sent.


class Step(WorkerMessage, frozen=True):
    """Makes one optimiser step, and is answered with `Stepped`."""

    batch: bytes
    lr: float
    warmup: int  # Counted in the optimiser's own steps, so that a new one warms up too.
    sync: bool = False  # It only computes the gradient. A `Commit` then applies the replicas' mean.


class Evaluate(WorkerMessage, frozen=True):
    """Computes a validation loss, and is answered with `Evaluated`."""

    batch: bytes


class Anchor(WorkerMessage, frozen=True):
    """Starts to average from the present weights, or stops. It is answered with `Digest`."""

    averaging: bool


class Route(Struct, frozen=True, array_like=True):
    """A rank of another replica, and the tensors that it has in common with the receiver."""

    address: Address
    tensors: list[int]  # Indices into the receiver's `Built.trained`.


class Exchange(WorkerMessage, frozen=True):
    """Computes the replicas' mean delta, and is answered with `Exchanged`.

    It changes nothing until a `Commit`, so it can be repeated with other members.
    """

    topic: str
    member: int  # The index of the receiver's replica.
    shares: list[float]  # Each member's weight in the mean.
    routes: list[list[Route]]  # To each member's ranks.
    bits: Bits


class Abort(WorkerMessage, frozen=True):
    """Ends an exchange. It is the only command that doesn't wait for earlier ones."""

    topic: str


class Commit(WorkerMessage, frozen=True):
    """Applies the outer step to the last exchange's mean, and is answered with `Digest`."""

    lr: float
    momentum: float
    non_finite: bool  # The receiver's own round wasn't finite, so it resets its optimiser.
    last: bool  # It keeps no quantisation error to feed back, and so holds exactly the result.


class SendState(WorkerMessage, frozen=True):
    """Streams the worker's state to the leader, or in the background to a rank that joins."""

    topic: str
    to: Address
    kinds: list[str]
    names: list[str] | None = None


class LoadState(WorkerMessage, frozen=True):
    """Replaces the worker's state with what the senders stream to it."""

    topic: str
    senders: list[Address]
    averaging: bool


class Built(WorkerMessage, frozen=True):
    """The worker is ready."""

    trained: list[str]  # The names of its trainable tensors, sorted.


class Stepped(WorkerMessage, frozen=True):
    """The result of one step."""

    loss: float | None  # None if it or the gradient wasn't finite, and the step was skipped.
    counted: int  # How many tokens or examples the loss is the mean of.
    done: int  # How many were processed.
    seconds: float


class Evaluated(WorkerMessage, frozen=True):
    """A summed validation loss. Only a replica's last rank has one."""

    total: float = 0.0
    counted: int = 0


class Exchanged(WorkerMessage, frozen=True):
    """Whether the worker has the whole mean, and if not, why."""

    complete: bool
    non_finite: bool = False  # Its own delta isn't finite.
    missing: Address | None = None  # It couldn't reach this worker.


class Digest(WorkerMessage, frozen=True):
    """A hash of the shared weights. A replica's is the sum of its ranks', modulo 2**64."""

    value: int


class Failed(WorkerMessage, frozen=True):
    """The worker can't go on, and waits to be stopped."""

    failure: Failure
    peer_lost: bool = False  # It is healthy itself, but lost a worker that it needs.
    permanent: bool = False  # It would fail in the same way again.


Command = Build | Step | Evaluate | Anchor | Exchange | Abort | Commit | SendState | LoadState
Response = Evaluated | Exchanged | Digest  # The leader waits for these.
Report = Response | Built | Stepped | Failed

command_decoder: "msgspec.msgpack.Decoder[Command]" = msgspec.msgpack.Decoder(Command)
report_decoder: "msgspec.msgpack.Decoder[Report]" = msgspec.msgpack.Decoder(Report)


def pack_rows(rows: Rows) -> bytes:
    """Takes about two bytes a token, since nearly all targets and positions are implied."""
    next_tokens = np.roll(rows.tokens, -1, axis=1)
    targets = np.where(rows.targets == next_tokens, _NEXT_TOKEN, rows.targets)
    strides = np.diff(rows.positions, axis=1, prepend=0)
    return zlib.compress(np.stack([rows.tokens, targets, strides]).astype("<i4").tobytes(), 3)


def unpack_rows(body: bytes, length: int) -> Rows:
    values = np.frombuffer(zlib.decompress(body), "<i4").astype(np.int32)
    tokens, targets, strides = values.reshape(3, -1, length)
    targets = np.where(targets == _NEXT_TOKEN, np.roll(tokens, -1, axis=1), targets)
    return Rows(tokens, targets, np.cumsum(strides, axis=1, dtype=np.int32))


def send_tensors(
    channel: Channel, to: Address, topic: str, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Streams any number of tensors in bundles, and ends with an empty message.

    The receiver confirms each bundle once it has used it, so only a few are in memory at a time.
    """
    sent = 0
    for sent, bundle in enumerate(_bundles(tensors), 1):
        if sent > _MAX_UNREAD_BUNDLES:
            channel.receive(f"{topic}/read", to)
        channel.send(to, topic, pack(bundle))
    channel.send(to, topic, b"")
    for _ in range(min(sent, _MAX_UNREAD_BUNDLES)):
        channel.receive(f"{topic}/read", to)


def receive_tensors(
    channel: Channel, sender: Address, topic: str, on_idle: Callable[[], object] = lambda: None
) -> Iterator[dict[str, Tensor]]:
    """`on_idle` is called several times a second while nothing arrives."""
    while True:
        try:
            body = channel.receive(topic, sender, _POLL_S).body
        except TimeoutError:
            on_idle()
            continue
        if not body:
            return
        yield unpack(body)
        channel.send(sender, f"{topic}/read", b"")


def _bundles(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bundle: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bundle and size + tensor.nbytes > _BUNDLE_BYTES:
            yield bundle
            bundle, size = {}, 0
        bundle[name] = tensor
        size += tensor.nbytes
    if bundle:
        yield bundle
