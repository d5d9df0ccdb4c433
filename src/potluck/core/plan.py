"""Where each replica of a model runs, and the load options that a user may give."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from potluck.core.options import Flag, from_options
from potluck.core.shape import BATCH_ROWS, KvType, ModelShape

TYPICAL_PROMPT_TOKENS = 512
_TOKENS = Meta(ge=1, le=1 << 24)

Activations = Literal["f32", "bf16"]  # How hidden states travel between stages.


class StagePlan(Struct, frozen=True):
    """A range of layers on one device."""

    node: str  # A machine's id.
    device: str
    first: int
    end: int  # Exclusive.
    memory: dict[str, int]  # Bytes taken from each of the machine's pools.
    experts_in_ram: bool = False  # A GPU stage whose routed experts stay in the machine's RAM.
    prompt_gpu: str | None = None  # The GPU that a CPU stage borrows for prompt batches.
    kept_experts: int = 0  # With `experts_in_ram`: so many of its last layers keep theirs even so.
    draft_device: str | None = None  # Where a head runs its draft model, if not on its own device.

    @property
    def identity(self) -> tuple[object, ...]:
        """What the search decides."""
        return self.node, self.device, self.first, self.end, self.experts_in_ram, self.prompt_gpu

    @property
    def layers_with_experts_in_ram(self) -> tuple[int, int]:
        return self.first, self.end - self.kept_experts if self.experts_in_ram else self.first


class Plan(Struct, frozen=True):
    """One replica's stages and its predicted speed."""

    stages: tuple[StagePlan, ...]  # In layer order. The last is the head.
    context: int
    kv_type: KvType
    first_token_s: float  # Predicted for the typical request.
    tokens_per_s: float
    batch_rows: int = BATCH_ROWS  # The most that any of its stages computes at once.


def memory_by_pool(plans: Iterable[Plan]) -> Counter[tuple[str, str]]:
    """The bytes that these plans take together, by node and pool."""
    total: Counter[tuple[str, str]] = Counter()
    for stage in (stage for plan in plans for stage in plan.stages):
        total.update({(stage.node, pool): size for pool, size in stage.memory.items()})
    return total


class Presence(Struct, frozen=True):
    """The parts of a model that are already in memory or on disk."""

    # Stages in memory, at the old plan's context, kv_type and batch_rows. One is reused only by a
    # stage of the same identity.
    hot: tuple[StagePlan, ...] = ()
    # By machine id, the layers that it can read from its own disk. The number of layers stands for
    # the head's tensors.
    stored: dict[str, frozenset[int]] = {}


class Drafting(Struct, frozen=True):
    """Tells the planner that the head will propose draft tokens."""

    shape: ModelShape | None  # The draft model's. With None, drafts come from the request's text.
    through_text: bool = False  # It has another vocabulary, and so is right less often.


class Unused(Struct, frozen=True):
    """A device that a proposal leaves out, and why."""

    node: str  # A machine's id.
    device: str
    reason: str


class Proposal(Struct, frozen=True):
    """The planner's result: a plan for each replica."""

    replicas: tuple[Plan, ...]
    unused: tuple[Unused, ...]
    single: Plan | None  # The best that one machine can do, if any holds the model.


class Constraints(Struct, frozen=True):
    """The load options that the planner must meet. None leaves the choice to it."""

    context: Annotated[
        int | None,
        Flag(
            "Tokens that the model's requests share. It is remembered, and `auto` forgets it.",
            "N|auto",
            default="the last given for this model while it fits, or else the most that fits",
            bounds=_TOKENS,
            word="auto",
        ),
    ] = None
    kv_type: Annotated[
        KvType,
        Flag("Quantise the cache, to about a half or a quarter of its memory.", name="kv_cache"),
    ] = "f16"
    split: Annotated[
        tuple[str, ...] | None,
        Flag(
            "Nodes in layer order; the last is the head. Each is `NODE[:DEVICE][=LAYERS]`.",
            "A,B,C",
            bounds=Meta(max_length=1024),
            repeatable=False,
        ),
    ] = None
    replicas: Annotated[int, Flag("Separate copies of the model.", bounds=Meta(ge=1, le=1024))] = 1
    prompt_tokens: Annotated[
        int, Flag("The typical prompt that the plan is chosen for.", bounds=_TOKENS)
    ] = TYPICAL_PROMPT_TOKENS


class LoadOptions(Struct, frozen=True):
    """Every option of `potluck load`, `up --load` and /v1/cluster/load. It is stored as it is."""

    constraints: Constraints = field(default=Constraints(), name="wishes")  # The stored name.
    draft: Annotated[
        str | None,
        Flag(
            "A small model, of any vocabulary, that proposes draft tokens.",
            "MODEL|none",
            default="the model's own MTP layer or else a small model, if that is faster",
        ),
    ] = None
    speculate: Annotated[
        bool, Flag("Use no draft tokens, not even from the request's text.", spelling="speculation")
    ] = True
    activations: Annotated[
        Activations, Flag("bf16 halves the traffic between stages, and is no longer exact.")
    ] = "f32"
    forgets_context: bool = False  # The context was given as `auto`.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "LoadOptions":
        """From validated values, which go by the names that `options_of` gives."""
        if values.get("context") == "auto":
            return replace(from_options(cls, {**values, "context": None}), forgets_context=True)
        return from_options(cls, values)
