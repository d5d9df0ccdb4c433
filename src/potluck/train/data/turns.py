"""A conversation as tokens, with a loss on its answers alone.

Each answer is learnt after exactly the tokens that serving would give the model for it. Answers
share an example where a later prompt begins with the earlier prompt and answer. Some templates
rewrite earlier turns, as Qwen3's drops their reasoning, and each answer then has its own example.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from potluck.chat.prompt import render
from potluck.chat.protocol import RenderRequest, reasoning_tags_of
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message, Tools
from potluck.train.data.conversations import Chat
from potluck.train.data.records import BadRow
from potluck.train.data.tokenizer import Tokenizer
from potluck.train.rows import IGNORED

_MARK = "\ue000answer\ue000"
_USUAL_TOKEN_CHARS = 4
_MOST_TOKEN_CHARS = 32  # Far above any real text's mean.


class Turn(NamedTuple):
    prompt: str
    answer: str  # With whatever the template puts after it.


class Labelled(NamedTuple):
    tokens: list[int]
    targets: list[int]


class Turns:
    def __init__(self, tokenizer: Tokenizer, now: datetime, most_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._now = now
        self._most_tokens = most_tokens
        self._thinking = reasoning_tags_of(tokenizer.templates.default or "")

    def write(self, chat: Chat) -> Iterator[Turn]:
        """Stops at the first that can't fit a row."""
        for index in chat.answers:
            *earlier, message = chat.messages[: index + 1]
            prompt = self._render(chat, earlier, closed=False)
            whole = self._render(chat, [*earlier, message], closed=True)
            if whole.startswith(prompt):
                answer = whole[len(prompt) :]
            else:
                answer = self._answer_after(prompt, chat, earlier, message)
            if not answer.strip():
                raise BadRow("the model's chat template doesn't show its answer. Use `text` rows.")
            most_chars = _MOST_TOKEN_CHARS * self._most_tokens
            yield (turn := Turn(prompt[:most_chars], answer[:most_chars]))
            if index != chat.answers[-1] and self._overflows(turn.prompt):
                return

    def label(self, turns: list[Turn], encoded: Iterator[list[int]]) -> Iterator[Labelled]:
        """`encoded` gives each turn's prompt, and then its prompt and answer together."""
        tokenizer = self._tokenizer
        held = Labelled([], [])
        for turn in turns:
            prompt, whole = tokenizer.begun(next(encoded)), tokenizer.begun(next(encoded))
            if whole[: len(prompt)] == prompt:
                answer = whole[len(prompt) :]
            else:  # A token spans the join, which the model can't do when it answers.
                answer = tokenizer.encode([turn.answer])[0]
            ends = [index for index, token in enumerate(answer) if token in tokenizer.ends]
            answer = answer[: ends[-1] + 1] if ends else [*answer, tokenizer.ends[0]]
            if prompt[: len(held.tokens)] != held.tokens or len(prompt) == len(held.tokens):
                yield held
                held = Labelled([], [])
            unseen = [IGNORED] * (len(prompt) - 1 - len(held.targets))
            held = Labelled(prompt + answer[:-1], held.targets + unseen + answer)
        yield held

    def _overflows(self, prompt: str) -> bool:
        likely = len(prompt) > _USUAL_TOKEN_CHARS * self._most_tokens
        return likely and len(self._tokenizer.encode([prompt])[0]) > self._most_tokens

    def _answer_after(
        self, prompt: str, chat: Chat, earlier: list[Message], message: Message
    ) -> str:
        """For a template whose prompt isn't how the finished conversation begins."""
        reasoning, content, opened = message.reasoning, message.content, ""
        if tags := self._thinking:
            if tags.close in content:
                reasoning, _, content = content.rpartition(tags.close)
                reasoning, content = reasoning.replace(tags.open, ""), content.lstrip()
            if prompt.rstrip().endswith(tags.open):
                opened = f"{reasoning.strip()}\n{tags.close}\n\n"

        def ending_with(last: Message) -> str:
            return self._render(chat, [*earlier, last], closed=True)

        before, found, _ = ending_with(Message("assistant", _MARK)).partition(_MARK)
        whole = ending_with(replace(message, content=content, reasoning=""))
        if not (found and whole.startswith(before)):
            return ""
        space = " " if before.endswith(" ") and not prompt[-1].isspace() else ""
        return (opened or space) + whole[len(before) :]

    def _render(self, chat: Chat, messages: list[Message], *, closed: bool) -> str:
        tools = Tools(chat.tools)
        request = ChatRequest(
            "", tuple(messages), Generation(), tools=tools, continue_final_message=closed
        )
        try:
            text = render(RenderRequest(self._tokenizer.templates, request, self._now))
        except (InvalidRequestError, BadModelError) as error:
            raise BadRow(f"{str(error)[0].lower()}{str(error)[1:]}") from error
        if not text:
            raise BadRow("the model's chat template shows none of it. Use `text` rows.")
        # The transcript's line break isn't the model's to write.
        return text if self._tokenizer.templates.default or not closed else text.rstrip("\n")
