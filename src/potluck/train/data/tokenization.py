"""Texts and conversations as tokens, exactly as serving would give them to the model."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import tokenizers
from msgspec.structs import replace

from potluck.chat.prompt import render
from potluck.chat.protocol import (
    THINK_TAGS,
    RenderRequest,
    Templates,
    check_template,
    reasoning_tags_of,
)
from potluck.chat.template import ChatTemplate
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message, Tools
from potluck.models.convert.tokenizer import read_tokenizer_config
from potluck.models.files import Folder
from potluck.train.data.examples import Chat
from potluck.train.data.records import BadRow, trimmed
from potluck.train.rows import IGNORED

_SLOW_FILES = ("tokenizer.model", "vocab.json")

_MARK = "\ue000answer\ue000"  # It stands in for an answer, to find where a template puts one.
_TRANSCRIPT = ChatTemplate(None, "", "").source  # What a model without a template is served with.
_SHOWN_CHARS = 600  # Of each part of an example that is shown.
_USUAL_TOKEN_CHARS = 4
_MOST_TOKEN_CHARS = 32  # This is far above any real text's mean.


class Tokenizer:
    """A model's tokenizer, with the BOS token, end tokens and templates that serving would use."""

    def __init__(self, folder: Path, vocabulary: int | None, template: str | None = None) -> None:
        """`template` takes the place of the model's own."""
        self.vocabulary = vocabulary  # How many tokens the model has.
        stated = read_tokenizer_config(Folder(folder))
        self._inner = inner = _load(folder)
        inner.no_padding()
        inner.no_truncation()
        for token_id, token in sorted(stated.added.items()):
            if inner.token_to_id(token.content) is None and token_id == inner.get_vocab_size():
                inner.add_tokens([tokenizers.AddedToken(token.content, normalized=False)])

        def ids(*tokens: str | int | None) -> list[int]:
            found = (inner.token_to_id(one) if isinstance(one, str) else one for one in tokens)
            return [one for one in found if one is not None and one >= 0 and inner.id_to_token(one)]

        self.end_ids = ids(*stated.ends)  # The first of these ends a plain text.
        if not self.end_ids:
            raise BadModelError(
                "The model's tokenizer names no end token. Set eos_token in tokenizer_config.json."
            )
        probe = inner.encode("a")
        leading = probe.ids[:1] if probe.sequence_ids[:1] == [None] else []
        bos = ids(*leading, *stated.beginnings)[:1]
        self._bos = bos if (leading if stated.add_bos is None else stated.add_bos) else []
        templates = {"default": template} if template else stated.templates
        check_template(max(map(len, templates.values()), default=0))
        self.templates = Templates(
            templates.get("default"),
            "".join(str(inner.id_to_token(one)) for one in bos),
            str(inner.id_to_token(self.end_ids[0])),
            templates.get("tool_use"),
        )
        own = stated.templates.get("default")
        # Whether the template was written for another model, or for any.
        self.borrows = template not in (None, own) or (own or _TRANSCRIPT).endswith(_TRANSCRIPT)

    @property
    def transcript(self) -> str:
        """The template of a model without one. transformers leaves the BOS token to a template."""
        return ("{{ bos_token }}" if self._bos else "") + _TRANSCRIPT

    def show(self, tokens: list[int], targets: list[int]) -> str:
        """An example's text, with what is learnt between « and »."""
        decode = partial(self._inner.decode, skip_special_tokens=False)
        marked = []
        for token, target, learnt in zip(tokens, targets, [IGNORED, *targets], strict=False):
            # The next prompt may close an answer with other text than the end token that is learnt.
            marked += [(False, token)] * (token != learnt) + [(True, target)] * (target != IGNORED)
        text, before = "", tokens[:0]
        for is_learnt, run in groupby(marked, lambda pair: pair[0]):
            ids = [token for _, token in run]
            # A decoder may drop the space that a text begins with.
            part, before = decode(before + ids).removeprefix(decode(before)), ids[-1:]
            if len(part) > _SHOWN_CHARS:
                part = f"{part[: _SHOWN_CHARS // 2]} [...] {part[-_SHOWN_CHARS // 2 :]}"
            text += f"«{part}»" if is_learnt else part
            if len(text) > 5 * _SHOWN_CHARS:
                return f"{text} [...]"
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds no special tokens."""
        return [one.ids for one in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Adds the BOS token if the model wants one, unless the template already wrote it."""
        return tokens if tokens[:1] == self._bos else self._bos + tokens


def _load(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and not any((folder / name).exists() for name in _SLOW_FILES):
        raise BadModelError(
            f"{folder} has no tokenizer.json or tokenizer.model. Copy a tokenizer's files there."
        )
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        from transformers import AutoTokenizer  # It takes seconds to import.

        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        ).backend_tokenizer
    except Exception as error:  # The library raises no narrower class.
        raise BadModelError(
            f"The tokenizer in {folder} can't be loaded ({str(error)[:200]}). "
            "Download or export the model again."
        ) from error


class Turn(NamedTuple):
    """One answer as rendered text, with everything before it as its prompt."""

    prompt: str
    answer: str  # It includes whatever the template puts after it.


class Labelled(NamedTuple):
    """An example's tokens, each with the token that should follow it or IGNORED."""

    tokens: list[int]
    targets: list[int]


class ChatLabeller:
    """Turns a conversation into examples with a loss on its answers alone.

    Each answer is learnt after exactly the tokens that serving would give the model for it. Answers
    share an example where a later prompt begins with the earlier prompt and answer. Some templates
    rewrite earlier turns, as Qwen3's drops their reasoning, and then each answer has its own.
    """

    def __init__(self, tokenizer: Tokenizer, now: datetime, most_tokens: int) -> None:
        self._tokenizer, self._now, self._most_tokens = tokenizer, now, most_tokens
        self._thinking = reasoning_tags_of(tokenizer.templates.default or "")
        self.notes: set[str] = set()

    def turns(self, chat: Chat) -> Iterator[Turn]:
        """Renders each answer, and stops after the first whose prompt can't fit a row."""
        for index in chat.answers:
            *earlier, message = chat.messages[: index + 1]
            prompt, answer = self._with_reasoning(chat, earlier, message)
            # Many templates trim a message, which would unindent the first line of code.
            if (indented := trimmed(message.content))[:1].isspace() and indented not in answer:
                answer = answer.replace(indented.lstrip(), indented, 1)
            if not answer.strip():
                raise BadRow("the model's chat template doesn't show its answer. Use `text` rows.")
            most_chars = _MOST_TOKEN_CHARS * self._most_tokens
            yield (turn := Turn(prompt[:most_chars], answer[:most_chars]))
            if index != chat.answers[-1] and self._overflows(turn.prompt):
                return

    def label(self, turns: list[Turn], encoded: Iterator[list[int]]) -> Iterator[Labelled]:
        """`encoded` gives each turn's prompt, and then its prompt and answer together."""
        tokenizer = self._tokenizer
        example = Labelled([], [])
        for turn in turns:
            prompt, whole = tokenizer.with_bos(next(encoded)), tokenizer.with_bos(next(encoded))
            if whole[: len(prompt)] == prompt:
                answer = whole[len(prompt) :]
            else:  # A token spans the join, and a served model could never produce that token.
                answer = tokenizer.encode([turn.answer])[0]
            ends = [index for index, token in enumerate(answer) if token in tokenizer.end_ids]
            answer = answer[: ends[-1] + 1] if ends else [*answer, tokenizer.end_ids[0]]
            known = len(example.tokens)
            if prompt[:known] != example.tokens or len(prompt) == known:
                yield example
                example = Labelled([], [])
            ignored = [IGNORED] * (len(prompt) - 1 - len(example.targets))
            example = Labelled(prompt + answer[:-1], example.targets + ignored + answer)
        yield example

    def _with_reasoning(self, chat: Chat, earlier: list[Message], message: Message) -> Turn:
        """The turn with the message's reasoning, even if the template hides it by default."""
        tags = self._thinking or THINK_TAGS
        within = message.content.rpartition(tags.close)[0].replace(tags.open, "")
        reasoning = (message.reasoning or within).strip()

        def shows(turn: Turn) -> bool:
            return turn.answer.count(reasoning) > message.content.count(reasoning) - bool(within)

        plain = self._turn(chat, earlier, message)
        if not reasoning or shows(plain):
            return plain
        prompt, answer = turn = self._turn(chat, earlier, message, think=True)
        if prompt.rstrip().endswith(tags.close):
            self.notes.add(
                "The chat template leaves no room for reasoning, so it is not learnt. "
                "--chat-template can name one that does."
            )
            return plain
        if prompt != plain.prompt:
            self.notes.add("Rows with reasoning are learnt with thinking turned on.")
        if shows(turn):
            return turn
        # Many templates never show reasoning, even where their models write it.
        self.notes.add(f"Reasoning is learnt between {tags.open} and {tags.close}.")
        opening = "" if prompt.rstrip().endswith(tags.open) else f"{tags.open}\n"
        rest = answer.rpartition(tags.close)[2].lstrip("\n")
        return Turn(prompt, f"{opening}{reasoning}\n{tags.close}\n\n{rest}")

    def _turn(
        self, chat: Chat, earlier: list[Message], message: Message, think: bool | None = None
    ) -> Turn:
        rendered = partial(self._render, chat, think=think)
        prompt = rendered(earlier, closed=False)

        def ending_with(last: Message) -> str:
            return rendered([*earlier, last], closed=True)

        if (whole := ending_with(message)).startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._answer_after(prompt, message, ending_with)
        if self._tokenizer.borrows:
            # Unless this model stops at the template's closing text, it learns its own end token.
            closing = ending_with(Message("assistant", _MARK)).partition(_MARK)[2]
            if not {*self._tokenizer.encode([closing])[0]} & {*self._tokenizer.end_ids}:
                answer = answer.removesuffix(closing)
                if closing.strip():
                    self.notes.add(
                        f"The model doesn't stop at the template's {closing.strip()[:40]}, so it "
                        "learns to end an answer with its own end token."
                    )
        return Turn(prompt, answer)

    def _overflows(self, prompt: str) -> bool:
        likely = len(prompt) > _USUAL_TOKEN_CHARS * self._most_tokens
        return likely and len(self._tokenizer.encode([prompt])[0]) > self._most_tokens

    def _answer_after(
        self, prompt: str, message: Message, ending_with: Callable[[Message], str]
    ) -> str:
        """Finds the answer's text where the finished conversation doesn't begin with the prompt."""
        reasoning, content, opened = message.reasoning, message.content, ""
        if tags := self._thinking:
            if tags.close in content:
                reasoning, _, content = content.rpartition(tags.close)
                reasoning, content = reasoning.replace(tags.open, ""), content.lstrip()
            if prompt.rstrip().endswith(tags.open):
                opened = f"{reasoning.strip()}\n{tags.close}\n\n"
        before, found, _ = ending_with(Message("assistant", _MARK)).partition(_MARK)
        whole = ending_with(replace(message, content=content, reasoning=""))
        if not (found and whole.startswith(before)):
            return ""
        space = " " if before.endswith(" ") and not prompt[-1].isspace() else ""
        return (opened or space) + whole[len(before) :]

    def _render(
        self, chat: Chat, messages: list[Message], *, closed: bool, think: bool | None
    ) -> str:
        tools = Tools(chat.tools)
        request = ChatRequest(
            "",
            tuple(messages),
            Generation(),
            tools=tools,
            continue_final_message=closed,
            think=think,
        )
        try:
            text = render(RenderRequest(self._tokenizer.templates, request, self._now))
        except (InvalidRequestError, BadModelError) as error:
            raise BadRow(f"{str(error)[0].lower()}{str(error)[1:]}") from error
        if not text:
            raise BadRow("the model's chat template shows none of it. Use `text` rows.")
        return text
