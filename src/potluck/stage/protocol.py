"""The messages of a running ring, and the one envelope in which they all travel.

    | routing header, 40 bytes | message, in msgpack | padding | tensor | padding | tensor ...

The sender writes an envelope once, and only its last receiver decodes the message. A node reads
the header alone, and hands the very same bytes to the mesh or to a stage's pipe. So a stage knows
its position in the ring, and a node nothing of tensors. `links.py` has the way round the nodes.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.msgpack import Decoder
from numpy.typing import NDArray

from potluck.core.errors import Failure
from potluck.core.plan import Activations
from potluck.core.protocol import Method, WireMessage
from potluck.core.requests import FinishReason, Generation, Logprob, Tokens
from potluck.core.shape import EmbeddingMatrix, ModelFile
from potluck.core.timing import Activity, RingCost, StageTiming, Trace
from potluck.engine.stage import StageOptions
from potluck.process.child import Buffer
from potluck.scheduler.protocol import Batch, Held

STAGE_CHANNEL = "stage"  # The mesh's channel for envelopes to a stage.
CLIENT_CHANNEL = "response"  # Its channel for envelopes to the node that a client talks to.
# A head tokenises this far past the longest context, since more text can merge the last tokens.
UNSETTLED_TOKENS = 1024

RequestKind = Literal[
    "generate", "count", "tokenize", "tokenize as a prompt", "embed", "embed truncated"
]
Tensor = NDArray[Any]
TensorType = Literal["f32", "bf16", "f16", "i32", "i64", "bytes"]
T = TypeVar("T")

encode = msgspec.msgpack.encode


# A stage's first messages.


class SizeCheck(WireMessage, frozen=True):
    """Has the process measure its stage while the weights are fetched. Only a failure is said."""

    models: tuple[tuple[ModelFile, StageOptions], ...]  # The stage, and any draft model.
    pooled: bool
    budget: dict[str, int]  # By pool, the most that it may hold once it has loaded.


class DraftSetup(Struct, frozen=True):
    """The draft model that runs beside a head."""

    file: ModelFile
    options: StageOptions
    through_text: bool = False  # It has another vocabulary than the model that it drafts for.
    named: bool = False  # The user chose it, so the load fails without it.


class HeadSetup(Struct, frozen=True):
    """What only the last stage needs."""

    cost: RingCost
    rollback: int | None  # How far a sequence can go back, if that has a limit.
    speculate: bool
    embedding_matrix: EmbeddingMatrix | None  # None when the head is the whole model.
    draft: DraftSetup | None
    embeds: bool = False  # It is an embedding model, which is always whole.
    trained_context: int = 1 << 31  # A longer prompt is refused before it is tokenised whole.
    projector: str | None = None  # The file of the one that reads pictures for it.


class Saving(Struct, frozen=True):
    """Where a stage saves its sequences. `saved.py` has the format."""

    folder: str  # Its model's.
    variant: str
    cap_bytes: int  # For all models' folders together. With 0, nothing is saved.


class Setup(WireMessage, frozen=True):
    """What a stage's process loads, and where in which ring it starts."""

    placement: str
    position: int
    file: ModelFile
    options: StageOptions
    activations: Activations
    head: HeadSetup | None
    kept_bytes: int = 0  # For its outputs.
    saving: Saving | None = None


# To a stage.


class TensorSpec(Struct, frozen=True, array_like=True):
    """One tensor of an envelope. Its numbers are little-endian, in row-major order."""

    type: TensorType
    shape: tuple[int, ...]


class Forward(WireMessage, frozen=True):
    """A batch on its way round the ring. Its activations follow it in the envelope."""

    batch: Batch
    timings: tuple[StageTiming, ...]  # Of the stages that have computed it.
    tensors: tuple[TensorSpec, ...]  # There are none once the batch has been cancelled.
    oldest: int = 0  # The first batch that was still in the ring when this one entered it.
    states: tuple[int, ...] = ()  # Names the last of the tensors, which are for a drafter.
    held: tuple[Held, ...] = ()  # The earlier stages' answers, if the batch has a Load.


class Offer(WireMessage, frozen=True):
    """The next stage listens on this port, for a moment, for a direct connection."""

    port: int
    key: bytes


class FallBack(WireMessage, frozen=True):
    """The ring has stalled, so what was sent directly is to be sent again through the mesh."""


class Route(Struct, frozen=True):
    """What a stage needs to connect to its neighbours directly."""

    stages: int
    bind: str
    next_host: str


class CancelBatches(WireMessage, frozen=True):
    """Sent straight to each stage, so that it overtakes the batches that it names."""

    numbers: list[int]


class StartRequest(WireMessage, frozen=True):
    """Gives a head a request. A repeat of one that it has is ignored."""

    request: str
    client: str  # The node that the responses go to.
    prompt: str | tuple[int, ...]
    generation: Generation
    output_tokens: tuple[int, ...] = ()  # What earlier heads generated, to carry on after.
    task: RequestKind = "generate"
    resumed: bool = False  # An earlier head accepted it, so a full queue is no reason to refuse it.
    pictures: tuple[bytes, ...] = ()  # The files whose marks the prompt has.
    suffix: str | None = None  # The output is to lead from the prompt to this.


class StopRequest(WireMessage, frozen=True):
    """Has a head drop a request, without a response."""

    request: str


class Rebind(WireMessage, frozen=True):
    """The process is now that stage of another placement, and its sequences are leftovers."""

    placement: str
    position: int
    cost: RingCost
    route: Route | None = None


class Save(WireMessage, frozen=True):
    """Has a stage save its leftovers to disk, and then say Saved."""


class SetCap(WireMessage, frozen=True):
    """Changes `Saving.cap_bytes`."""

    cap_bytes: int


StageInput = (
    Forward | Offer | FallBack | CancelBatches | StartRequest | StopRequest | Rebind | Save | SetCap
)


# From a head to the node that the client talks to.


class Accepted(WireMessage, frozen=True):
    """Comes first, and is all that a count gets."""

    request: str
    prompt_tokens: int


class Cached(WireMessage, frozen=True):
    """How much of the prompt was in the prefix cache. Sent before the first token."""

    request: str
    tokens: int


class TokenOutput(WireMessage, frozen=True):
    """One generated token."""

    request: str
    index: int  # Counts from 0, with `StartRequest.output_tokens` included.
    token: int
    text: bytes  # For a control token, its name.
    control: bool
    logprob: Logprob | None


class Finished(WireMessage, frozen=True):
    """Ends a generation."""

    request: str
    length: int  # All of its output tokens, whichever head sampled them.
    last: TokenOutput | None  # None if the model sampled an end token.
    reason: FinishReason
    trace: Trace | None


class Embedded(WireMessage, frozen=True):
    """Ends a request to an embedding model."""

    request: str
    vector: bytes


class Tokenized(WireMessage, frozen=True):
    """Ends a request to tokenize."""

    request: str
    tokens: Tokens


class Refused(WireMessage, frozen=True):
    """Ends a request that failed."""

    request: str
    failure: Failure
    prompt_tokens: int | None  # Given when the prompt is too long for the context.


Response = Accepted | Cached | TokenOutput | Finished | Embedded | Tokenized | Refused


# From a stage to its own node.


class LoadProgress(WireMessage, frozen=True):
    """How much of its weights the stage has read."""

    done_bytes: int
    total_bytes: int


class Ready(WireMessage, frozen=True):
    """Confirms a Setup or a Rebind. Whatever the stage sends afterwards is for that placement."""

    placement: str


class Damaged(WireMessage, frozen=True):
    """A stored tensor failed its digest, and the stage waits for another Setup."""

    failure: Failure


class Underestimated(WireMessage, frozen=True):
    """The stage would pass its budget by this much in each pool, so it has allocated nothing."""

    excess: dict[str, int]


class HeadStatus(WireMessage, frozen=True):
    """A head's load."""

    requests: dict[str, int]  # How many it has from each node.
    activity: Activity = Activity()
    draft_failure: str | None = None  # Why it no longer uses its draft model.
    measured: RingCost | None = None  # As of its last request's end.


class Saved(WireMessage, frozen=True):
    """Answers a Save."""


class Died(WireMessage, frozen=True):
    """Why the process is about to exit."""

    failure: Failure


StageEvent = LoadProgress | Ready | Damaged | Underestimated | HeadStatus | Saved | Died

SETUPS: Decoder[SizeCheck | Setup | StageInput] = Decoder(SizeCheck | Setup | StageInput)
STAGE_INPUTS: Decoder[StageInput] = Decoder(StageInput)
RESPONSES: Decoder[Response] = Decoder(Response)
STAGE_EVENTS: Decoder[StageEvent] = Decoder(StageEvent)


# Between nodes, about saved caches.


class SavedQuery(Struct, frozen=True):
    """From a node that has taken over layers `first` to `end` of a model."""

    model: str
    variant: str
    first: int
    end: int
    placements: tuple[str, ...]  # The model's present ones. A stage of any other has been retired.


class SavedEntry(NamedTuple):
    """One saved sequence."""

    name: str
    unused_s: float
    files: dict[str, int]  # With their sizes.


class SavedChunk(Struct, frozen=True):
    """A part of one of its files."""

    model: str
    entry: str
    file: str
    offset: Annotated[int, msgspec.Meta(ge=0)]


LIST_SAVED = Method[SavedQuery, list[SavedEntry]]("caches.list", SavedQuery, list[SavedEntry], 20)
READ_SAVED = Method[SavedChunk, bytes]("caches.read", SavedChunk, bytes, 30, bulk=True)


# The envelope. No struct describes its header, so raise PROTOCOL by hand with any change to it.

TO_NODE, TO_STAGE, TO_CLIENT = range(3)

_ID_BYTES = 16  # A node's id has 16 characters, and a placement's 12. Zeros pad them.
_HEADER = struct.Struct(f"<IHH{_ID_BYTES}s{_ID_BYTES}s")  # The message's length, and the route.
# Each tensor starts at a multiple of this, as the data of a `bytes` object does in memory.
_ALIGNMENT = 16
# numpy has no bfloat16, so those numbers are held as their bits.
_DTYPES: dict[TensorType, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "bf16": np.dtype("<u2"),
    "f16": np.dtype("<f2"),
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
    "bytes": np.dtype("u1"),
}
_TYPES = {dtype: name for name, dtype in _DTYPES.items()}


class Destination(NamedTuple):
    """What the routing header says."""

    kind: int  # TO_NODE, TO_STAGE or TO_CLIENT.
    placement: str  # The placement that the message belongs to.
    position: int = 0  # Of the stage, with TO_STAGE.
    client: str = ""  # The client's node, with TO_CLIENT.


def pack(to: Destination, message: Struct, tensors: Sequence[Tensor] = ()) -> list[Buffer]:
    """An envelope in parts, for one gathering write. The tensors are viewed and not copied."""
    placement, client, body = to.placement.encode(), to.client.encode(), encode(message)
    if max(len(placement), len(client)) > _ID_BYTES:
        raise ValueError(f"An id in {to} has more than {_ID_BYTES} bytes.")
    parts: list[Buffer] = [_HEADER.pack(len(body), to.kind, to.position, placement, client), body]
    end = _HEADER.size + len(body)
    for tensor in tensors:
        padding = -end % _ALIGNMENT
        parts += bytes(padding), tensor.ravel().view(np.uint8).data
        end += padding + tensor.nbytes
    return parts


def pack_forward(
    placement: str,
    position: int,
    batch: Batch,
    timings: tuple[StageTiming, ...],
    tensors: Sequence[Tensor],
    oldest: int = 0,
    states: Mapping[int, Tensor] = {},
    held: tuple[Held, ...] = (),
) -> list[Buffer]:
    tensors = [*tensors, *states.values()]
    specs = tuple([TensorSpec(_TYPES[tensor.dtype], tensor.shape) for tensor in tensors])
    message = Forward(batch, timings, specs, oldest, tuple(states), held)
    return pack(Destination(TO_STAGE, placement, position), message, tensors)


def to_stage(placement: str, position: int, message: SizeCheck | Setup | StageInput) -> bytes:
    """The envelope for a message that a node itself sends to a stage."""
    return b"".join(pack(Destination(TO_STAGE, placement, position), message))


def read_destination(envelope: bytes) -> Destination:
    _check_length(envelope, _HEADER.size)
    _, kind, position, placement, client = _HEADER.unpack_from(envelope)
    return Destination(
        kind, placement.rstrip(b"\0").decode(), position, client.rstrip(b"\0").decode()
    )


def read_message(envelope: bytes, decoder: Decoder[T]) -> T:
    return decoder.decode(memoryview(envelope)[_HEADER.size : message_end(envelope)])


def read_tensors(envelope: bytes, specs: Sequence[TensorSpec]) -> list[Tensor]:
    """Read-only views of the envelope's own bytes."""
    tensors, end = [], message_end(envelope)
    for spec in specs:
        dtype, count = _DTYPES[spec.type], prod(spec.shape)
        start = end + -end % _ALIGNMENT
        end = start + count * dtype.itemsize
        _check_length(envelope, end)
        tensors.append(np.frombuffer(envelope, dtype, count, start).reshape(spec.shape))
    return tensors


def message_end(envelope: bytes) -> int:
    """How long the envelope is without its tensors."""
    _check_length(envelope, _HEADER.size)
    end: int = _HEADER.size + _HEADER.unpack_from(envelope)[0]
    _check_length(envelope, end)
    return end


def _check_length(envelope: bytes, needed: int) -> None:
    if len(envelope) < needed:
        raise ValueError(f"An envelope is truncated: it has {len(envelope)} of {needed} bytes.")


def narrow(values: Tensor, precision: Activations) -> Tensor:
    """The values as they travel."""
    if precision == "f32" or values.dtype != np.float32:
        return values
    bits = values.view(np.uint32)
    to_nearest_even = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
    return (to_nearest_even >> 16).astype(np.uint16)


def widen(tensor: Tensor) -> Tensor:
    """The values of a tensor that has travelled."""
    if tensor.dtype != np.uint16:
        return tensor
    return (tensor.astype(np.uint32) << 16).view(np.float32)


class Outbox:
    """Everything that a stage sends, each envelope marked with the placement that it serves."""

    def __init__(self, write: Callable[..., None]) -> None:
        """`write` sends its arguments to the node as one message."""
        self.placement = ""
        self.write = write

    def bind(self, placement: str) -> None:
        """Call it once nothing of the earlier placement is left in the process."""
        self.placement = placement
        self.to_node(Ready(placement))

    def to_node(self, event: StageEvent) -> None:
        self.write(*pack(Destination(TO_NODE, self.placement), event))

    def to_client(self, client: str, response: Response) -> None:
        self.write(*pack(Destination(TO_CLIENT, self.placement, 0, client), response))

    def to_stage(self, position: int, message: StageInput) -> None:
        self.write(*pack(Destination(TO_STAGE, self.placement, position), message))

    def report_loading(self, done_bytes: int, total_bytes: int) -> None:
        self.to_node(LoadProgress(done_bytes, total_bytes))
