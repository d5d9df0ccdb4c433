"""Where one copy of a model runs."""

from typing import Literal

from msgspec import Struct, field

from potluck.core.shape import KvType, ModelShape

TYPICAL_PROMPT_TOKENS = 512

Activations = Literal["f32", "bf16"]  # How hidden states travel between stages.


class StagePlan(Struct, frozen=True):
    node: str  # A machine's id.
    device: str
    first: int
    end: int  # Exclusive.
    memory: dict[str, int]  # Bytes taken from each of the machine's pools.
    experts_in_ram: bool = False  # A GPU stage whose routed experts stay in the machine's RAM.
    prompt_gpu: str | None = None  # The GPU that a CPU stage borrows for prompt batches.


class Plan(Struct, frozen=True):
    stages: tuple[StagePlan, ...]  # In layer order. The last is the head.
    context: int
    kv_type: KvType
    first_token_s: float  # Predicted for the typical request.
    tokens_per_s: float


class Presence(Struct, frozen=True):
    """What of a model is already in place."""

    # Stages in memory, at the old plan's context and kv_type. One is reused only if node, device,
    # first, end, experts_in_ram and prompt_gpu are all the same.
    hot: tuple[StagePlan, ...] = ()
    # By machine id, the layers that it can read from its own disk. The number of layers stands for
    # the head's tensors.
    stored: dict[str, frozenset[int]] = {}


class Drafting(Struct, frozen=True):
    """That the head will guess tokens."""

    shape: ModelShape | None  # The draft model's. None guesses from the request's text alone.


class Constraints(Struct, frozen=True):
    """What a user may ask of a plan. None leaves the choice to the planner."""

    context: int | None = None
    kv_type: KvType = "f16"
    split: tuple[str, ...] | None = None  # `NODE[:DEVICE][=LAYERS]`, by name, in layer order.
    replicas: int = 1
    prompt_tokens: int = TYPICAL_PROMPT_TOKENS


class Unused(Struct, frozen=True):
    node: str  # A machine's id.
    device: str
    reason: str


class Proposal(Struct, frozen=True):
    replicas: tuple[Plan, ...]
    unused: tuple[Unused, ...]
    single: Plan | None  # The best that one machine can do, if any holds the model.


class LoadOptions(Struct, frozen=True):
    constraints: Constraints = field(default=Constraints(), name="wishes")  # The stored name.
    draft: str | None = None  # A model's name, "none", or None for the family's usual one.
    speculate: bool = True
    activations: Activations = "f32"
