"""The messages of a running ring: between a node and its stages, and from stage to stage.

A stage knows its position in the ring and nothing of the network. Its node passes each body on
without decoding it.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.plan import Activations
from potluck.core.protocol import WireMessage
from potluck.core.requests import FinishReason, Generation, Logprob
from potluck.core.timing import Activity, RingCost, StageTiming, Trace
from potluck.engine.stage import StageOptions
from potluck.scheduler.protocol import Batch

RequestKind = Literal["answer", "count", "embed", "embed truncated"]

encode = msgspec.msgpack.encode


# A stage's first message.


class EmbeddingMatrix(Struct, frozen=True):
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
    table: EmbeddingMatrix | None  # None when the head is the whole model.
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


class Forward(WireMessage, frozen=True):
    batch: Batch
    hidden: bytes  # Empty once the batch has been withdrawn.
    visits: tuple[StageTiming, ...]


class CancelBatches(WireMessage, frozen=True):
    """Sent straight to each stage, so that it overtakes the batches that it names."""

    numbers: list[int]


class StartRequest(WireMessage, frozen=True):
    request: str
    client: str  # The node that the answer goes to.
    prompt: str | tuple[int, ...]
    generation: Generation
    output_tokens: tuple[
        int, ...
    ] = ()  # What an earlier head answered. This one carries on after it.
    task: RequestKind = "answer"


class StopRequest(WireMessage, frozen=True):
    request: str


class Rebind(WireMessage, frozen=True):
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


class Accepted(WireMessage, frozen=True):
    """Comes first, and is all that a count gets."""

    request: str
    prompt_tokens: int


class TokenOutput(WireMessage, frozen=True):
    request: str
    index: int  # Counts the answer's tokens from 0, those in `Start.said` included.
    token: int
    text: bytes  # For a control token, its name.
    control: bool
    logprob: Logprob | None


class Finished(WireMessage, frozen=True):
    request: str
    length: int  # The pieces of the whole answer.
    last: TokenOutput | None  # Unless the model ended the answer itself.
    reason: FinishReason
    trace: Trace | None


class Embedded(WireMessage, frozen=True):
    request: str
    vector: bytes


class Cached(WireMessage, frozen=True):
    """Sent before the first piece."""

    request: str
    tokens: int


class Refused(WireMessage, frozen=True):
    request: str
    failure: Failure
    prompt_tokens: int | None  # Given when the prompt is too long for the context.


Response = Accepted | Cached | TokenOutput | Finished | Embedded | Refused


# From a stage to its node.


class Loading(WireMessage, frozen=True):
    fraction: float


class Ready(WireMessage, frozen=True):
    placement: str


class HeadStatus(WireMessage, frozen=True):
    requests: dict[str, int]
    activity: Activity = Activity()


class Died(WireMessage, frozen=True):
    failure: Failure


class ForStage(WireMessage, frozen=True):
    position: int
    body: bytes


class ForClient(WireMessage, frozen=True):
    client: str
    request: str
    body: bytes


FromStage = Loading | Ready | HeadStatus | Died | ForStage | ForClient
