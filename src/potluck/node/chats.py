"""A chat from start to end: load the model if need be, render the prompt, choose a replica."""

import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from functools import lru_cache

from potluck.chat.template import ChatTemplate
from potluck.chat.text import AnswerText
from potluck.cluster import describe
from potluck.core.errors import ContextExceededError, InvalidRequestError, ModelNotFoundError
from potluck.core.memory import CONTEXT_STEP
from potluck.core.requests import Begun, ChatEvent, ChatRequest, Done, Text, Usage
from potluck.models.library import Library, canonical_name
from potluck.models.shape import shape_of
from potluck.node import wire
from potluck.node.answers import Answers, PromptTooLongError, Question, Reply
from potluck.node.gossip import Gossip
from potluck.node.threads import in_thread

_ROOM_FOR_ANSWER = 512


class Chats:
    def __init__(self, library: Library, gossip: Gossip, answers: Answers) -> None:
        self._library = library
        self._gossip = gossip
        self._answers = answers
        self._template = lru_cache(maxsize=16)(self._read_template)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        self._check_name(request.model)
        model = await self._answers.model(request.model)
        prompt = await self._render(model.key, request)
        question = Question(prompt, request.generation, messages=request.messages)
        try:
            async with aclosing(self._answers.ask(model, question)) as replies:
                async for event in _events(replies, AnswerText(request.stop)):
                    yield event
        except PromptTooLongError as error:
            manifest = await in_thread(lambda: self._library.manifest(model.key))
            trained = shape_of(manifest.header).trained_context
            raise _too_long(request.model, error, trained) from None

    async def count_tokens(self, request: ChatRequest) -> int:
        raise NotImplementedError

    def _check_name(self, model: str) -> None:
        """Clients come set to another service's model."""
        try:
            canonical_name(model)
        except InvalidRequestError:
            names = sorted({view.name for view in describe.models(self._gossip.cluster).values()})
            step = f"It has: {', '.join(names)}." if names else "Get one with `potluck pull`."
            raise ModelNotFoundError(f"This cluster has no model {model!r}. {step}") from None

    async def _render(self, key: str, request: ChatRequest) -> str:
        return await in_thread(lambda: self._template(key).render(request.messages, datetime.now()))

    def _read_template(self, key: str) -> ChatTemplate:
        return ChatTemplate(*self._library.manifest(key).header.chat_format())


async def _events(replies: AsyncGenerator[Reply], text: AnswerText) -> AsyncGenerator[ChatEvent]:
    prompt_tokens = cached = made = 0
    async for message in replies:
        if isinstance(message, wire.Accepted):
            prompt_tokens = message.prompt_tokens
            yield Begun(prompt_tokens)
        elif isinstance(message, wire.Cached):
            cached = message.tokens
        elif isinstance(message, wire.Piece | wire.Finished):
            finished = message if isinstance(message, wire.Finished) else None
            piece = message.last if isinstance(message, wire.Finished) else message
            made += piece is not None
            shown = piece.text if piece and not piece.control else b""
            if released := text.feed(shown, last=finished is not None):
                yield Text(released)
            if finished or text.stopped:
                reason = finished.reason if finished and not text.stopped else "stop"
                trace = finished.trace if finished else None
                yield Done(reason, Usage(prompt_tokens, cached, made), trace)
                return


def _too_long(model: str, error: PromptTooLongError, trained: int) -> ContextExceededError:
    facts = f"The prompt has {error.tokens:,} tokens, and the context holds {error.context:,}."
    if error.tokens >= trained:
        return ContextExceededError(
            f"{facts} This model was trained for at most {trained:,}, so shorten the prompt."
        )
    context = min(trained, -(-(error.tokens + _ROOM_FOR_ANSWER) // CONTEXT_STEP) * CONTEXT_STEP)
    return ContextExceededError(
        f"{facts} Shorten it, or run `potluck load {shlex.quote(model)} --context {context}`."
    )
