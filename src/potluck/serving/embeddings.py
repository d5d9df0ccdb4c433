"""Embedding or scoring texts with a model that is loaded like any other.

Each input goes to a head as a request of its own, so replicas share the work and a lost node costs
only the inputs that it held. The stage batches them again.
"""

import asyncio
import contextlib
import re
import shlex
from collections import deque
from functools import partial

from potluck.cluster.state import ModelRef
from potluck.control.model_manager import ModelManager
from potluck.core.errors import (
    BadModelError,
    ContextExceededError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
)
from potluck.core.requests import Embeddings, EmbedRequest
from potluck.engine.layout import shape_of
from potluck.engine.ranking import pair_text
from potluck.models.library import Manifest, canonical_name
from potluck.serving.request_table import InferenceRequest, PromptTooLongError
from potluck.serving.requests import RequestClient
from potluck.stage import protocol
from potluck.threads import SingleFlight, in_thread

_INPUTS_PER_REQUEST = 64  # In flight: one batch at work, and the next one ready.
_INPUTS_PER_NODE = 128  # Half of the request table's limit on waiting, so chats keep the rest.
_USE_ANOTHER = (
    "Use an embedding model, such as the one that "
    "`potluck pull sentence-transformers/all-MiniLM-L6-v2` gets."
)
_USE_A_RERANKER = (
    "Use a reranker, such as the one that `potluck pull cross-encoder/ms-marco-MiniLM-L6-v2` gets."
)


class Embedder:
    """Checks that a model embeds, and spreads the inputs of a request over its replicas."""

    def __init__(self, models: ModelManager, client: RequestClient) -> None:
        self._models = models
        self._client = client
        self._room = asyncio.Semaphore(_INPUTS_PER_NODE)
        self._headers = SingleFlight[Manifest]()
        self._checked = deque[tuple[str, bool]](maxlen=64)  # Each name, and whether it ranks.

    async def embed(self, request: EmbedRequest) -> Embeddings:
        if not request.inputs:
            raise InvalidRequestError("There is nothing to embed. Give at least one input.")
        await self._check_model(request.model, ranks=request.query is not None)
        model = await self._client.model(request.model)
        vectors, counts = [b""] * len(request.inputs), [0] * len(request.inputs)
        indices = iter(range(len(request.inputs)))

        async def work() -> None:
            for index in indices:
                async with self._room:
                    counts[index], vectors[index] = await self._embed_one(model, request, index)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in request.inputs[:_INPUTS_PER_REQUEST]:
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return Embeddings(tuple(vectors), sum(counts))

    async def _check_model(self, model: str, *, ranks: bool) -> None:
        """Before it is loaded, which could take minutes and evict another."""
        step = _USE_A_RERANKER if ranks else _USE_ANOTHER
        # A client often names another service's model by default.
        unknown = ModelNotFoundError(f"This cluster has no model {model[:200]!r}. {step}")
        try:
            name = canonical_name(model)
        except InvalidRequestError:
            raise unknown from None
        if (name, ranks) not in self._checked:
            try:
                manifest = await self._headers.run(name, partial(self._models.manifest, model))
            except ModelNotFoundError as error:
                raise (error if re.search(r"[/\\]", model) else unknown) from None
            if manifest.header.ranks and not ranks:
                raise InvalidRequestError(f"{name} is a reranker. Send it to /v1/rerank.")
            if not (manifest.header.ranks if ranks else manifest.header.embeds):
                kind = "a reranker" if ranks else "an embedding model"
                raise InvalidRequestError(f"{name} is not {kind}. {step}")
            self._checked.append((name, ranks))

    async def _embed_one(
        self, model: ModelRef, request: EmbedRequest, index: int
    ) -> tuple[int, bytes]:
        task: protocol.RequestKind = "embed truncated" if request.truncate else "embed"
        tokens, vector = 0, b""
        prompt, failed = request.inputs[index], f"Input {index} can't be embedded."
        if request.query is not None:
            assert isinstance(prompt, str)
            prompt, failed = pair_text(request.query, prompt), f"Document {index} can't be scored."
        try:
            inference = InferenceRequest(prompt, task=task)
            async with contextlib.aclosing(self._client.stream(model, inference)) as replies:
                async for reply in replies:
                    if isinstance(reply, protocol.Accepted):
                        tokens = reply.prompt_tokens
                    elif isinstance(reply, protocol.Embedded):
                        vector = reply.vector
        except PromptTooLongError as error:
            raise await self._too_long(model, index, error) from None
        except (InvalidRequestError, BadModelError) as error:
            raise type(error)(f"{failed} {error}") from None
        return tokens, vector

    async def _too_long(
        self, model: ModelRef, index: int, error: PromptTooLongError
    ) -> PotluckError:
        manifest = await self._headers.run(model.name, partial(self._models.manifest, model.name))
        longest = (await in_thread(partial(shape_of, manifest.header))).trained_context
        count = error.count(longest)
        facts = f"Input {index} has {count} tokens, and the limit is {error.context:,}."
        if error.tokens > longest:
            return ContextExceededError(f"{facts} Split it into shorter texts.")
        command = f"potluck load {shlex.quote(model.name)} --context {longest}"
        return ContextExceededError(f"{facts} Split it, or run `{command}`.")
