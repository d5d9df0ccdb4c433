import asyncio
import random
from itertools import pairwise

import pytest

from potluck.core.requests import Message, ToolCall
from potluck.serving.truncation import fitted

CONTEXT = 1000
SYSTEM = Message("system", "Be brief.")


def tokens(messages):
    return sum(4 + len(each.content) // 4 for each in messages)


def fit(messages):
    async def fits(candidate):
        return tokens(candidate) <= 750

    return asyncio.run(fitted(messages, CONTEXT, fits))


def growing_chat(seed, users):
    """The messages of each request in turn. An agent has one user's message, and then calls."""
    rng, messages = random.Random(seed), [SYSTEM, Message("user", "The task")]
    for number in range(120):
        yield tuple(messages)
        text = f"{number} " + "x" * rng.randrange(200)
        if users and rng.random() < 0.6:
            messages += Message("assistant", text), Message("user", f"And {number}?")
        else:
            calls = tuple(ToolCall(f"{number}.{n}", "f", "{}") for n in range(rng.randint(1, 2)))
            messages.append(Message("assistant", "", tool_calls=calls))
            messages += (Message("tool", text, tool_call_id=call.id) for call in calls)


@pytest.mark.parametrize("users", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_growing_chat_fits_stays_whole_and_is_seldom_cut_anew(seed, users):
    chats = list(growing_chat(seed, users))
    kept = list(map(fit, chats))
    for chat, own in zip(chats, kept, strict=True):
        assert tokens(own) <= 750 and (own == chat or tokens(own) > 250)
        assert (own[0], own[1].role, own[-1]) == (SYSTEM, "user", chat[-1])
        calls = [call.id for each in own for call in each.tool_calls]
        assert calls == [each.tool_call_id for each in own if each.role == "tool"]
        assert own == chat or tokens(chat) > 750
    recut = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(kept))
    assert 0 < recut < len(chats) / 4


def test_a_last_message_that_is_too_long_is_left_for_the_head_to_refuse():
    last = Message("user", "x" * 9000)
    assert fit((SYSTEM, Message("user", "a"), Message("assistant", "b"), last)) == (SYSTEM, last)
