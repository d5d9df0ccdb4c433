"""Where each stage starts, when they hold different amounts of one request's tokens.

That happens after a change of placement: the stages that stayed hold it all, and a new one holds
nothing, or what was saved for its layers. A stage computes only from its own start on. For the rows
before that, it passes on the outputs that it kept, if the next stage needs them.
"""

from collections.abc import Sequence

from potluck.scheduler.pictures import outside_tiles
from potluck.scheduler.protocol import Held

MIN_LOADED_TOKENS = 64  # Prefilling fewer costs little more than the round trip of a Load.


def usable_length(tokens: Sequence[int], common: int, floor: int, *, has_last_output: bool) -> int:
    """Of a sequence that has `common` of a request's tokens, and can't be trimmed below `floor`.

    The last token has to go round the ring. A stage that can't take it back may skip it as well.
    """
    length = outside_tiles(tokens, min(common, len(tokens) - 1))
    if length >= floor:
        return length
    return common if has_last_output and floor <= common == len(tokens) else 0


def starts(held: Sequence[Held], tokens: Sequence[int]) -> tuple[int, ...]:
    """For each stage, the most that it can keep while the next one still gets all of its inputs."""
    found = [held[-1].length]
    for stage in reversed(held[:-1]):
        needed_from, start = found[-1], stage.length
        if needed_from < start:
            can_supply = stage.kept_from <= needed_from < stage.kept_to
            start = outside_tiles(tokens, min(start, stage.kept_to)) if can_supply else needed_from
        found.append(start if start >= stage.floor else 0)
    return tuple(reversed(found))
