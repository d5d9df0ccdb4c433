"""What the leader and its evaluators say to each other, all on one topic and so in order.

Begin -> Built, then Join. Before that, Give -> Given fetches weights that another one needs.
Deal -> Scores for each lot. Next starts a generation. Export -> Exported ends the job.
"""

import contextlib
from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.evolution import EvolveSettings
from potluck.evolve.search import State
from potluck.jobs.channel import Address, Channel, Gone
from potluck.jobs.task import TaskSource

TOPIC = "e"
CHECK = -1  # In place of a candidate's index: the champion, on a seed that stays the same.

Lot = tuple[int, ...]
Memory = dict[str, int]  # Bytes of each pool.


class _Letter(Struct, frozen=True, array_like=True, tag=True):
    pass


class Begin(_Letter, frozen=True):
    source: TaskSource
    options: dict[str, Any]
    device: str  # The node's name for it.
    pool: str


class Give(_Letter, frozen=True):
    to: Address | None  # Whom the named fixed tensors are for. None asks for the evolving weights.
    names: list[str] = []


class Join(_Letter, frozen=True):
    settings: EvolveSettings
    state: State  # Without the weights, if the evaluator has built the same.
    check_seed: int
    fixed: bytes = b""  # Those tensors that it has built differently.


class Next(_Letter, frozen=True):
    scores: list[float]
    genomes: dict[int, str]
    check_seed: int


class Deal(_Letter, frozen=True):
    lots: list[Lot]


class Export(_Letter, frozen=True):
    weights: bytes
    genome: str | None


class Built(_Letter, frozen=True):
    settings: EvolveSettings  # With the task's own.
    own: dict[str, Any]  # Those alone.
    evolving: dict[str, list[int]]  # Shapes, in the vector's order. None with own genomes.
    digest: int  # Of that vector.
    fixed: dict[str, tuple[list[int], int]]  # Shapes and digests of other parameters, and buffers.
    memory: Memory
    overhead: int  # The RAM of Python and torch.


class Given(_Letter, frozen=True):
    to: Address | None
    data: bytes


class Outcome(Struct, frozen=True, array_like=True, omit_defaults=True):
    index: int
    score: float | str  # Or what went wrong.
    genome: str | None = None


class Scores(_Letter, frozen=True):
    joins: int  # How many Joins the evaluator has had.
    generation: int
    digest: int  # Of its search.
    outcomes: list[Outcome]
    seconds: float
    memory: Memory | None  # If it has grown.


class Exported(_Letter, frozen=True):
    files: dict[str, bytes]


class Slow(_Letter, frozen=True):
    report: str


class Stuck(_Letter, frozen=True):
    """The evaluator can't go on."""

    report: str
    candidate: tuple[int, int] | None = None  # The generation and index that it was scoring.


class Pulse(_Letter, frozen=True):
    pass


Order = Begin | Give | Join | Next | Deal | Export
Answer = Built | Given | Scores | Exported | Slow | Stuck | Pulse
ORDERS: "msgspec.msgpack.Decoder[Order]" = msgspec.msgpack.Decoder(Order)
ANSWERS: "msgspec.msgpack.Decoder[Answer]" = msgspec.msgpack.Decoder(Answer)


def send(post: Channel, to: Address, letter: Order | Answer) -> None:
    """A lost evaluator is dealt with when the leader next looks, and a lost leader ends all."""
    with contextlib.suppress(Gone):
        post.send(to, TOPIC, msgspec.msgpack.encode(letter))
