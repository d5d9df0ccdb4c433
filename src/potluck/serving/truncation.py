"""Drops the oldest turns of a chat that has outgrown the context.

The places to cut at depend only on the messages before them. So a chat that goes on is cut at the
same place turn after turn, and its prefix stays cached, until it needs the next place.
"""

from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate, pairwise

from potluck.core import pictures
from potluck.core.requests import Message

_PICTURE_CHARS = 2000
_MESSAGE_CHARS = 20
_LONGEST_OUTPUT = 4096  # Tokens to leave for an answer of unstated length, in a large context.


def prompt_limit(context: int, max_tokens: int | None) -> int:
    return context - min(max_tokens or _LONGEST_OUTPUT, context // 4)


async def fitted(
    messages: Sequence[Message],
    context: int,
    fits: Callable[[tuple[Message, ...]], Awaitable[bool]],
) -> tuple[Message, ...]:
    """If nothing fits, the shortest that there is."""
    # A step of as many characters as the context has tokens is about a quarter of it.
    cuts = _cuts(messages, step_chars=context)
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2 if low else 0  # Most chats need no cut.
        if await fits(_from(messages, cuts[middle])):
            high = middle
        else:
            low = middle + 1
    return _from(messages, cuts[low])


def _cuts(messages: Sequence[Message], step_chars: int) -> list[int]:
    """The first turn after each step, and then every turn. A result stays with its call."""
    before = list(accumulate(map(_size, messages), initial=0))
    turns = [at for at, each in enumerate(messages) if each.role in ("user", "assistant")]
    # An answer alone is no place to begin. A call is, or an agent's one task could never be cut.
    turns = [at for at in turns if messages[at].role == "user" or messages[at].tool_calls]
    cuts = [0]
    cuts += (b for a, b in pairwise(turns) if before[a] // step_chars < before[b] // step_chars)
    return cuts + [at for at in turns[1:] if at > cuts[-1]]


def _from(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """System messages stay, and so does the user's message that the first call serves."""
    kept = {at for at in range(cut) if messages[at].role == "system"}
    if messages[cut].role != "user":
        kept.update([at for at in range(cut) if messages[at].role == "user"][-1:])
    return (*(messages[at] for at in sorted(kept)), *messages[cut:])


def _size(message: Message) -> int:
    shown = len(pictures.MARK.findall(message.content))
    calls = sum(len(call.arguments) for call in message.tool_calls)
    return _MESSAGE_CHARS + len(message.content) + calls + _PICTURE_CHARS * shown
