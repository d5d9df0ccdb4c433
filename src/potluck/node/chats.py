"""A chat from start to end: load the model if need be, render the prompt, choose a replica."""

import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from functools import lru_cache

from potluck.chat.template import ChatTemplate
from potluck.cluster import describe
from potluck.cluster.state import Order, Placement
from potluck.core.errors import ContextExceededError, InvalidRequestError, ModelNotFoundError
from potluck.core.memory import CONTEXT_STEP
from potluck.core.requests import ChatEvent, ChatRequest
from potluck.models.library import Library, canonical_name
from potluck.models.shape import shape_of
from potluck.node.answers import Answers, PromptTooLongError
from potluck.node.gossip import Gossip
from potluck.node.loader import Loader
from potluck.node.threads import in_thread

_ROOM_FOR_ANSWER = 512


class Chats:
    def __init__(self, library: Library, gossip: Gossip, loader: Loader, answers: Answers) -> None:
        self._library = library
        self._gossip = gossip
        self._loader = loader
        self._answers = answers
        self._template = lru_cache(maxsize=16)(self._read_template)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        self._check_name(request.model)
        order, prompt, placement = await self._route(request)
        try:
            async with aclosing(self._answers.answer(placement, prompt, request)) as events:
                async for event in events:
                    yield event
        except PromptTooLongError as error:
            manifest = await in_thread(lambda: self._library.manifest(order.model.key))
            trained = shape_of(manifest.header).trained_context
            raise _too_long(request.model, error, trained) from None

    def _check_name(self, model: str) -> None:
        """Clients come set to another service's model."""
        try:
            canonical_name(model)
        except InvalidRequestError:
            names = sorted({view.name for view in describe.models(self._gossip.cluster).values()})
            step = f"It has: {', '.join(names)}." if names else "Get one with `potluck pull`."
            raise ModelNotFoundError(f"This cluster has no model {model!r}. {step}") from None

    async def _route(self, request: ChatRequest) -> tuple[Order, str, Placement]:
        while True:
            if order := self._loader.running(request.model):
                prompt = await self._render(order.model.key, request)
                # Nothing may be awaited between choosing a placement and sending it the request.
                order = self._gossip.cluster.orders[order.model.key]
                if placement := self._answers.choose(self._gossip.cluster, order, request):
                    return order, prompt, placement
            async for _ in self._loader.load(request.model, None, download=False):
                pass

    async def _render(self, key: str, request: ChatRequest) -> str:
        return await in_thread(lambda: self._template(key).render(request.messages, datetime.now()))

    def _read_template(self, key: str) -> ChatTemplate:
        return ChatTemplate(*self._library.manifest(key).header.chat_format())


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
