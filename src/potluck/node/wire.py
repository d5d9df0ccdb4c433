"""The messages of a running ring: between a node and its stages, and from stage to stage.

A stage knows its position in the ring and nothing of the network. Its node passes each body on
without decoding it.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.plan import Activations
from potluck.core.requests import FinishReason, Generation, Logprob
from potluck.core.timing import Activity, RingCost, Trace, Visit
from potluck.engine.stage import StageOptions
from potluck.scheduler.batch import Batch

PROTOCOL = 4  # Raise it with any change here, to what members report, or to jobs' messages.
PULSE_S = 0.5

Task = Literal["answer", "count", "embed", "embed truncated"]

encode = msgspec.msgpack.encode


class Wire(Struct, frozen=True, tag=True, array_like=True):
    pass


# A stage's first message.


class TokenTable(Struct, frozen=True):
    path: str
    offset: int
    type: int
    count: int
    scale: float


class DraftSetup(Struct, frozen=True):
    path: str
    options: StageOptions


class HeadSetup(Struct, frozen=True):
    cost: RingCost
    can_trim: bool
    speculate: bool
    table: TokenTable | None  # None when the head is the whole model.
    draft: DraftSetup | None
    embeds: bool = False  # An embedding model, which is always whole.


class Setup(Struct, frozen=True):
    placement: str
    position: int
    path: str
    options: StageOptions
    width: int
    activations: Activations
    head: HeadSetup | None


# To a stage.


class Frame(Wire, frozen=True):
    batch: Batch
    hidden: bytes  # Empty once the batch has been withdrawn.
    visits: tuple[Visit, ...]


class Withdraw(Wire, frozen=True):
    """Sent straight to each stage, so that it overtakes the batches that it names."""

    numbers: list[int]


class Start(Wire, frozen=True):
    request: str
    client: str  # The node that the answer goes to.
    prompt: str | tuple[int, ...]
    generation: Generation
    said: tuple[int, ...] = ()  # What an earlier head answered. This one carries on after it.
    task: Task = "answer"


class Stop(Wire, frozen=True):
    request: str


class Rebind(Wire, frozen=True):
    """The process is now that stage of another placement, with empty caches."""

    placement: str
    position: int
    cost: RingCost


class Addressed(Struct, frozen=True, array_like=True):
    """A message for a stage, on the mesh."""

    placement: str
    position: int
    body: bytes


# From a head to the node that the client talks to.


class Accepted(Wire, frozen=True):
    """Comes first, and is all that a count gets."""

    request: str
    prompt_tokens: int


class Piece(Wire, frozen=True):
    request: str
    index: int  # Counts the answer's tokens from 0, those in `Start.said` included.
    token: int
    text: bytes  # For a control token, its name.
    control: bool
    logprob: Logprob | None


class Finished(Wire, frozen=True):
    request: str
    length: int  # The pieces of the whole answer.
    last: Piece | None  # Unless the model ended the answer itself.
    reason: FinishReason
    trace: Trace | None


class Embedded(Wire, frozen=True):
    request: str
    vector: bytes


class Cached(Wire, frozen=True):
    """Sent before the first piece."""

    request: str
    tokens: int


class Refused(Wire, frozen=True):
    request: str
    failure: Failure
    prompt_tokens: int | None  # Given when the prompt is too long for the context.


Answer = Accepted | Cached | Piece | Finished | Embedded | Refused


# From a stage to its node.


class Loading(Wire, frozen=True):
    fraction: float


class Ready(Wire, frozen=True):
    placement: str


class Pulse(Wire, frozen=True):
    """Shows that the process isn't frozen, however long a batch takes."""


class Busy(Wire, frozen=True):
    requests: dict[str, int]
    activity: Activity = Activity()


class Died(Wire, frozen=True):
    failure: Failure


class ForStage(Wire, frozen=True):
    position: int
    body: bytes


class ForClient(Wire, frozen=True):
    client: str
    request: str
    body: bytes


FromStage = Loading | Ready | Pulse | Busy | Died | ForStage | ForClient
