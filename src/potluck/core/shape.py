"""What a model costs in memory and work, without its weights or its name."""

from typing import Literal

from msgspec import Struct

# The kernels that most of a model's weights run on. Devices are measured for each.
Family = Literal["q4", "q8", "f16"]
KvType = Literal["f16", "q8_0", "q4_0"]


class LayerShape(Struct, frozen=True):
    weight_bytes: int  # Every tensor of the layer, experts included.
    active_params: int  # Multiply-adds for one token, with the chosen experts alone.
    kv_values: int  # Numbers cached for each token, keys and values together.
    attention_params: int  # Multiply-adds for one token against one cached token.
    expert_bytes: int = 0  # The part of weight_bytes that is routed experts.
    active_expert_bytes: int = 0  # The part of expert_bytes that one token reads.
    window: int = 0  # A sliding window's length; 0 attends to everything.
    state_bytes: int = 0  # Recurrent state for each sequence.

    @property
    def active_bytes(self) -> int:
        return self.weight_bytes - self.expert_bytes + self.active_expert_bytes


class ModelShape(Struct, frozen=True):
    architecture: str
    layers: tuple[LayerShape, ...]
    cuts: tuple[int, ...]  # Layer indices, ascending, at which a later stage may begin.
    width: int  # Numbers in one token's activation.
    vocabulary: int
    trained_context: int
    family: Family
    output_bytes: int  # The output matrix, which the head holds and reads for every token.
    embedding_bytes: int  # The token table.
    tied: bool  # Whether those two are one tensor.
    scratch_row_bytes: int  # Compute buffer for each row of a batch, the attention mask aside.
    kv_types: tuple[KvType, ...] = ("f16",)  # The cache types that this model can use.
    embeds: bool = False  # It gives a vector for a text, and no tokens. It has no cuts.
    one_pass: bool = False  # An input must fit one batch, so a batch is as long as the context.

    @property
    def recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def weight_bytes(self) -> int:
        table = 0 if self.tied else self.embedding_bytes
        return sum(layer.weight_bytes for layer in self.layers) + self.output_bytes + table
