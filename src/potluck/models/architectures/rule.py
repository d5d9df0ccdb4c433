"""What must change, beyond the numbers in tensor names, for a run of layers to stand alone."""

from collections.abc import Iterable

from gguf.constants import GGUFValueType

from potluck.models.architectures.layout import Layout
from potluck.models.gguf.header import Array, Single, Value

# Keys without the architecture's prefix. None removes a key.
Keys = dict[str, Value | None]

WINDOW_PATTERN = "attention.sliding_window_pattern"


def uint32(value: int) -> Single:
    return Single(int(GGUFValueType.UINT32), value)


class Rule:
    """The rule for a model whose layers don't depend on their index or their count.

    Any two of 0, the cuts and the layer count must bound a stage that libllama runs exactly.
    """

    # Whether libllama uses the token table as the output matrix when the file has none.
    ties_output = True

    def cuts(self, model: Layout) -> Iterable[int]:
        return range(1, model.layer_count)

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        """The keys to rewrite in a stage of layers `first` to `end`."""
        return {}

    def needs_spare_layer(self, model: Layout, first: int, end: int) -> bool:
        """Whether the stage must declare one more layer, as a NextN layer without tensors.

        libllama counts such a layer when it checks a model, but never caches or runs it.
        """
        return False

    def tensor_factors(self, model: Layout, first: int, end: int) -> dict[str, float]:
        """A factor for each float32 layer tensor to rescale, by its name within a layer."""
        return {}

    def rope_tensors(self, model: Layout, first: int, end: int) -> tuple[str, ...]:
        """The tensors that layers share, which a stage holds if the model has them."""
        return ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

    def embedding_scale(self, model: Layout) -> float:
        """What libllama multiplies a token's row by before the first layer."""
        return 1.0

    def cached_layers(self, model: Layout) -> int:
        """How many layers, from the first, have a cache of their own."""
        return model.layer_count

    def sliding(self, model: Layout) -> list[bool]:
        """Which layers attend to a sliding window."""
        return [False] * model.layer_count


class SlidingRule(Rule):
    """Windows follow the layer's index unless the file lists them, so a stage lists them."""

    period: int  # By default the last layer of every `period` attends to everything.

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        spare = [True] * self.needs_spare_layer(model, first, end)
        return {
            WINDOW_PATTERN: Array.of(GGUFValueType.BOOL, self.sliding(model)[first:end] + spare)
        }

    def needs_spare_layer(self, model: Layout, first: int, end: int) -> bool:
        # libllama aborts on a model that has a window and no layer that uses it.
        sliding = self.sliding(model)
        return any(sliding) and not any(sliding[first:end])

    def sliding(self, model: Layout) -> list[bool]:
        if not model.size("attention.sliding_window", 0):
            return super().sliding(model)
        if model.is_list(WINDOW_PATTERN):
            return [bool(flag) for flag in model.per_layer(WINDOW_PATTERN)]
        period = model.size(WINDOW_PATTERN, self.period)
        return [period == 0 or (layer + 1) % period != 0 for layer in range(model.layer_count)]


def leading_dense_keys(model: Layout, first: int, end: int) -> Keys:
    """For models whose first few layers have no experts."""
    dense = model.size("leading_dense_block_count", 0)
    return {"leading_dense_block_count": uint32(max(0, min(dense, end) - first))}
