"""What a model costs in memory and work, without its weights or its name."""

from typing import Literal

from msgspec import Struct

# The kernels that most of a model's weights run on. Devices are measured for each.
Family = Literal["q4", "q8", "f16"]
KvType = Literal["f16", "q8_0", "q4_0"]
# Which sequences libllama runs in one graph: any, those with equally many rows, those of them with
# consecutive numbers, or only one.
Batching = Literal["any", "equal", "consecutive", "single"]

BATCH_ROWS = 256  # The most rows that a stage of a text generator usually computes at once.
EMBEDDING_MATRIX = "token_embd.weight"
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # Found in the names of routed experts.
TINY_TENSOR_BYTES = 64  # libllama may read a tensor this small on the host, while it loads.


class LayerShape(Struct, frozen=True):
    """What one layer holds, and the work that it does for a token."""

    weight_bytes: int  # Every tensor of the layer, experts included.
    active_params: int  # Multiply-adds for one token, with the chosen experts alone.
    kv_values: int  # Numbers cached for each token, keys and values together.
    attention_params: int  # Multiply-adds for one token against one cached token.
    expert_bytes: int = 0  # The part of weight_bytes that is routed experts.
    active_expert_bytes: int = 0  # The part of expert_bytes that one token reads.
    window: int = 0  # A sliding window's length; 0 attends to everything.
    state_bytes: int = 0  # Recurrent state for each sequence.
    index_bytes: int = 0  # Cached for each token beside `kv_values`, whatever the cache's type.
    table_bytes: int = 0  # The part of weight_bytes that is only looked up in, and lies in RAM.
    window_cells: int = 0  # What a cache of windows holds for all slots, however long the context.
    window_share: float = 1.0  # How much of what is cached for a token goes into that cache.

    @property
    def active_bytes(self) -> int:
        return self.weight_bytes - self.table_bytes - self.expert_bytes + self.active_expert_bytes


class StateReader(Struct, frozen=True):
    """How a drafter reads a model's hidden states."""

    kind: Literal["mtp", "eagle3", "dflash"]  # DSpark is a kind of DFlash.
    layers: tuple[int, ...]  # Whose inputs it reads. With none, it reads the model's last state.
    width: int  # Of those together.
    borrows: bool = True  # It looks tokens up in the model's embedding matrix, or may.
    block: int = 1  # The rows that it runs at once.
    first_row: int = 0  # The first of them that is a guess.
    causal: bool = True


class LargeBatches(Struct, frozen=True):
    """The fields of a ModelShape that change where prefill batches are large."""

    rows: int
    scratch_row_bytes: int
    scratch_token_bytes: int


class ModelShape(Struct, frozen=True):
    """All that the planner knows of a model. It comes from a dry run of libllama."""

    architecture: str
    layers: tuple[LayerShape, ...]
    cuts: tuple[int, ...]  # Layer indices, ascending, at which a later stage may begin.
    width: int  # The most numbers that cross a cut for one token.
    vocabulary: int
    trained_context: int
    family: Family
    output_bytes: int  # The output matrix, which the head holds and reads for every token.
    embedding_bytes: int
    tied: bool  # Whether those two are one tensor.
    scratch_row_bytes: int  # Compute buffers for each row of a batch, at the smallest context.
    kv_types: tuple[KvType, ...] = ("f16",)  # The cache types that this model can use.
    embeds: bool = False  # It gives a vector for a text, and no tokens. It has no cuts.
    one_pass: bool = False  # An input must fit one batch, so a batch is as long as the context.
    one_sequence: bool = False  # libllama runs it rightly only with a single slot.
    scratch_token_bytes: int = 0  # What each further token of context adds to the compute buffers.
    process_bytes: int = 0  # The RAM that a stage's process takes beside libllama's buffers.
    head_process_bytes: int = 0  # The same for the head, which has the whole tokenizer.
    speculates: bool = True  # Not where taking a draft token back would copy a whole cache.
    hidden_width: int = 0  # Of the state that one layer hands the next, as a drafter reads it.
    mtp: LayerShape | None = None  # Its layers for multi-token prediction, if libllama runs them.
    reader: StateReader | None = None  # Set if it is a trained drafter, and no model by itself.
    lends_embeddings: bool = False  # Its head holds the embedding matrix in memory, for a drafter.
    tokens_digest: str = ""  # Of the start of its vocabulary.
    batch_rows: int = BATCH_ROWS  # The scratch and process figures are for batches of this size.
    large_batches: LargeBatches | None = None
    projector_bytes: int = 0  # What the head holds for reading pictures.
    picture_params: int = 0  # The multiply-adds with which it encodes a typical one.

    def has_vocabulary_of(self, other: "ModelShape") -> bool:
        """One family's models differ in padding and in a few control tokens at the end."""
        sizes = sorted((self.vocabulary, other.vocabulary))
        return self.tokens_digest == other.tokens_digest and sizes[0] >= 0.98 * sizes[1]

    @property
    def recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def window(self) -> int:
        return max(layer.window for layer in self.layers)

    @property
    def head_bytes(self) -> int:
        return self.output_bytes + (0 if self.tied else self.embedding_bytes)

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers) + self.head_bytes


class Cut(Struct, frozen=True):
    """The part of a model that one stage of several runs: layers `first` to `end`."""

    first: int
    end: int
    layers: int
    blocks: int  # The layers, and after them any that only draft tokens.
    others: tuple[str, ...]  # The weights that it needs besides those of its own layers.


class TensorLocation(Struct, frozen=True, array_like=True):
    """Where a tensor's bytes are, and how to know that they are still the right ones."""

    path: str
    offset: int
    digest: bytes | None  # Of a stored tensor.
    modified_ns: int | None  # Of the file, for a tensor that is read in place.


class EmbeddingMatrix(Struct, frozen=True):
    """Where the head finds the rows that turn token ids into the first stage's input."""

    at: TensorLocation
    type: int  # ggml's number for it.
    width: int
    count: int


class ModelFile(Struct, frozen=True):
    """A GGUF file that need hold only the header, and where the weights to load really lie."""

    path: str
    locations: dict[str, TensorLocation]
