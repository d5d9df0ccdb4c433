"""Layer counts in a split by hand, as in `--split a=8,b=8,c`."""

from itertools import accumulate

from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import Constraints
from potluck.core.shape import ModelShape


def with_fixed_cuts(shape: ModelShape, constraints: Constraints) -> tuple[ModelShape, Constraints]:
    """The same problem with plain names, on a model that can be cut only where the user said."""
    parts = [entry.partition("=") for entry in constraints.split or ()]
    if not any(equals for _, equals, _ in parts):
        return shape, constraints
    total = len(shape.layers)
    given = [count.strip() for _, equals, count in parts if equals]
    counts = [int(count) for count in given if count.isdecimal() and len(count) < 6]
    rest = total - sum(counts)
    unstated = len(parts) - len(given)
    if len(counts) < len(given) or 0 in counts or rest < 0 or unstated != (rest > 0):
        raise InvalidRequestError(
            f"--split must share out this model's {total} layers. Give every node a count, as in "
            "NODE=8, or every node but one, which takes the rest."
        )
    sizes = [int(count) if equals else rest for _, equals, count in parts]
    cuts = tuple(accumulate(sizes[:-1]))
    if shape.cuts and not set(cuts) <= set(shape.cuts):
        raise InvalidRequestError(
            f"This {shape.architecture} model can be cut only before layers "
            f"{', '.join(map(str, shape.cuts))}. Change the counts in --split, or leave them out."
        )
    names = tuple(name for name, _, _ in parts)
    return replace(shape, cuts=shape.cuts and cuts), replace(constraints, split=names)
