"""The messages between an evolution job's leader and its evaluators, which arrive in order.

An evaluator answers `Build` with `Built`, and is then sent `Join`. From then on it is given `Work`,
and answers each batch with `Scores`. `Next` starts a generation, and `Export` ends the job.
"""

from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.evolution import EvolveSettings
from potluck.evolve.search import SearchState
from potluck.jobs.channel import Address
from potluck.jobs.protocol import WorkerMessage
from potluck.jobs.task import TaskSource

CHAMPION = -1  # In place of a candidate's index: the champion, on a seed that stays the same.
HEARTBEAT_S = 5.0

# The files that `Exported` may have.
MODEL = "model.safetensors"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

WorkBatch = tuple[int, ...]  # The indices of candidates that are reported together.
Memory = dict[str, int]  # Bytes of each pool.


class Build(WorkerMessage, frozen=True):
    """Runs the task file and builds its model."""

    source: TaskSource
    options: dict[str, Any]
    device: str  # The node's name for it.
    pool: str


class SendTensors(WorkerMessage, frozen=True):
    """Asks for the named fixed tensors on behalf of `to`, or else for the evolving weights."""

    to: Address | None
    names: list[str]


class Join(WorkerMessage, frozen=True):
    """Replaces the evaluator's search with the leader's."""

    settings: EvolveSettings
    state: SearchState  # It lacks the weights if the evaluator has built the same.
    champion_seed: int
    fixed: bytes = b""  # Those tensors that it has built differently.


class Next(WorkerMessage, frozen=True):
    """Advances the search by a generation, and drops the work that is still queued."""

    scores: list[float]
    genomes: dict[int, str]
    champion_seed: int


class Work(WorkerMessage, frozen=True):
    """Adds batches to the evaluator's queue."""

    batches: list[WorkBatch]


class Export(WorkerMessage, frozen=True):
    """Asks for the files of this individual's model."""

    weights: bytes
    genome: str | None


class Built(WorkerMessage, frozen=True):
    """Describes the evaluator's model, so that the leader can compare it with the others'."""

    settings: EvolveSettings  # The task's SETTINGS under the user's options.
    task_settings: dict[str, Any]
    evolving: dict[str, list[int]]  # Shapes, in the vector's order. It is empty with own genomes.
    digest: int  # Of that vector.
    fixed: dict[str, tuple[list[int], int]]  # Shapes and digests of other parameters, and buffers.
    memory: Memory
    base_ram: int  # What Python and torch take without the task.


class Tensors(WorkerMessage, frozen=True):
    """The response to `SendTensors`."""

    to: Address | None
    data: bytes


class Outcome(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One candidate's score, or the text of its failure."""

    index: int
    score: float | str
    genome: str | None = None


class Scores(WorkerMessage, frozen=True):
    """The outcomes of one batch, and which state of the search they came from."""

    joins: int  # How many `Join`s the evaluator has had.
    generation: int
    digest: int
    outcomes: list[Outcome]
    seconds: float
    memory: Memory | None  # Its new need, if that has grown.


class Exported(WorkerMessage, frozen=True):
    """The response to `Export`."""

    files: dict[str, bytes]


class Slow(WorkerMessage, frozen=True):
    """Shows where a call into the task is, which is taking long but hasn't timed out."""

    text: str


class Failed(WorkerMessage, frozen=True):
    """The evaluator can't go on."""

    text: str
    candidate: tuple[int, int] | None = None  # The generation and index that it was scoring.


class Heartbeat(WorkerMessage, frozen=True):
    """Its absence shows that native code hangs while it holds Python's lock."""


Command = Build | SendTensors | Join | Next | Work | Export
Report = Built | Tensors | Scores | Exported | Slow | Failed | Heartbeat

command_decoder: "msgspec.msgpack.Decoder[Command]" = msgspec.msgpack.Decoder(Command)
report_decoder: "msgspec.msgpack.Decoder[Report]" = msgspec.msgpack.Decoder(Report)
