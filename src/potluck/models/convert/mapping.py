"""Which safetensors make each GGUF tensor, and the check that a model has exactly those."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.safetensors import FETCH_AGAIN, TensorLocation, UnconvertibleError
from potluck.models.convert.transform import MXFP4_BYTES, MXFP4_VALUES, UNCHANGED, Transform


class TensorMapping(Struct, frozen=True):
    """One tensor's name in safetensors (`source`) and in GGUF, and the shape it must have."""

    source: str  # With `{}` in it, each expert is a tensor of its own, and its number goes there.
    name: str
    shape: tuple[int, ...]  # GGUF's shape in torch's order: the row length last.
    head_rows: int = 0  # See TensorConversion.
    transform: Transform = UNCHANGED
    stored_shape: tuple[int, ...] = ()  # It is given only where it differs from `shape`.
    mxfp4: bool = False

    def sources(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that it is made from, in the order they are read."""
        shape = self.stored_shape or self.shape
        if self.mxfp4:
            blocks = (*shape[:-1], shape[-1] // MXFP4_VALUES)
            return {
                f"{self.source}_scales": blocks,
                f"{self.source}_blocks": (*blocks, MXFP4_BYTES),
            }
        if "{}" in self.source:
            return {self.source.format(expert): shape[1:] for expert in range(shape[0])}
        return {self.source: shape}


def check_mappings(mappings: list[TensorMapping], stored: Mapping[str, TensorLocation]) -> None:
    """Every stored tensor is used, since one left out would change the answers silently."""
    expected = {name: shape for mapping in mappings for name, shape in mapping.sources().items()}
    # Old models also saved the rotary frequencies, which follow from the configuration.
    extra = [n for n in stored if n not in expected and not n.endswith(".rotary_emb.inv_freq")]
    if extra:
        raise UnconvertibleError(f"config.json leaves no place for the tensor {_some(extra)}.")
    if missing := [name for name in expected if name not in stored]:
        raise BadModelError(f"the weights lack the tensor {_some(missing)}. {FETCH_AGAIN}")
    for name, shape in expected.items():
        if stored[name].shape != shape:
            raise BadModelError(
                f"{name} has the shape {list(stored[name].shape)}, but config.json "
                f"calls for {list(shape)}. {FETCH_AGAIN}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def linear(
    source: str, name: str, shape: tuple[int, ...], bias: bool = False, head_rows: int = 0
) -> Iterator[TensorMapping]:
    yield TensorMapping(f"{source}.weight", f"{name}.weight", shape, head_rows)
    if bias:
        yield TensorMapping(f"{source}.bias", f"{name}.bias", shape[:1], head_rows)


def gate_and_up(
    source: str, name: str, shape: tuple[int, ...], run_values: int
) -> Iterator[TensorMapping]:
    """Two tensors of `shape` that are stored as one, in which they take turns by `run_values`.

    `name` has `{}` for "gate" or "up".
    """
    axis = -1 if run_values == 1 else -2
    stored_shape = list(shape)
    stored_shape[axis] *= 2
    for half, role in enumerate(("gate", "up")):
        transform = Transform(run_values=run_values, half=half)
        yield TensorMapping(source, name.format(role), shape, 0, transform, tuple(stored_shape))
