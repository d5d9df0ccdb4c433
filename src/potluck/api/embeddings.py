"""Embeddings, in OpenAI's dialect and in Ollama's, and reranking in that of Jina and Cohere."""

import asyncio
import base64
from typing import Annotated, Literal

import msgspec
import numpy as np
from pydantic import BeforeValidator, Field

from potluck.api.backend import Backend
from potluck.api.fields import MAX_INPUTS, Body, Count, Inputs, ModelName
from potluck.api.middleware import RequestStats
from potluck.api.ollama.models import KeepAliveBody
from potluck.api.routes import Routes
from potluck.api.streams import Json
from potluck.core.aliases import without_latest
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Embeddings, EmbedRequest

_MAX_QUERY_CHARS = 65_536  # The query is sent to a head again with each document.


def _as_list(value: object) -> object:
    """To Ollama, an empty string means no input."""
    if isinstance(value, str):
        return [value] if value else []
    return value


_TextList = Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)]
_Texts = Annotated[_TextList, BeforeValidator(_as_list, json_schema_input_type=str | _TextList)]


class EmbeddingsBody(Body):
    """Texts or lists of token ids to embed."""

    model: ModelName
    input: Inputs
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


class EmbedBody(KeepAliveBody):
    """Texts to embed. With none, the model is only loaded or unloaded."""

    input: _Texts = Field(default_factory=list)
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0, le=1 << 31)] = 0


class OneTextBody(KeepAliveBody):
    """One text to embed, for Ollama's older route."""

    prompt: str = ""


class Document(Body):
    """A text to score."""

    text: str


class RerankBody(Body):
    """Texts to score as answers to a query."""

    model: ModelName
    query: Annotated[str, Field(min_length=1, max_length=_MAX_QUERY_CHARS)]
    documents: Annotated[list[str | Document], Field(max_length=MAX_INPUTS, fail_fast=True)]
    top_n: Count | None = None
    return_documents: bool | None = False


def routes(backend: Backend) -> Routes:
    router = Routes()

    @router.add("POST /v1/embeddings", name="embeddings", cancels=True)
    async def openai_embeddings(body: EmbeddingsBody, stats: RequestStats) -> Json:
        """Gives each input a vector of length 1."""
        request = EmbedRequest(without_latest(body.model), tuple(body.input))
        result = await stats.embed(backend, request)
        as_base64 = body.encoding_format == "base64"
        vectors = await _vectors_json(result, body.dimensions, as_base64=as_base64)
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
        return {"object": "list", "data": data, "model": body.model, "usage": usage}

    async def embed_or_load(
        stats: RequestStats, body: KeepAliveBody, texts: list[str], truncate: bool
    ) -> Embeddings:
        if texts:
            request = EmbedRequest(
                body.name, tuple(texts), truncate, keep_alive_s=body.keep_alive_s
            )
            return await stats.embed(backend, request)
        await body.load_or_unload(backend)
        return Embeddings((), 0)

    @router.add("POST /api/embed", name="embed", cancels=True)
    async def ollama_embed(body: EmbedBody, stats: RequestStats) -> Json:
        """Gives each input a vector of length 1."""
        result = await embed_or_load(stats, body, body.input, body.truncate)
        return {
            "model": body.model,
            "embeddings": await _vectors_json(result, body.dimensions),
            "total_duration": round(stats.elapsed_s() * 1e9),
            "prompt_eval_count": result.prompt_tokens,
        }

    @router.add("POST /api/embeddings", name="embeddings", cancels=True)
    async def ollama_embeddings(body: OneTextBody, stats: RequestStats) -> Json:
        """Gives one text a vector of length 1."""
        texts = [body.prompt] if body.prompt else []
        vectors = await _vectors_json(await embed_or_load(stats, body, texts, truncate=True))
        return {"embedding": vectors[0] if vectors else []}

    @router.add("POST /rerank", name="rerank", cancels=True, include_in_schema=False)
    @router.add("POST /v1/reranking", name="rerank", cancels=True, include_in_schema=False)
    @router.add("POST /v1/rerank", name="rerank", cancels=True)
    async def rerank(body: RerankBody, stats: RequestStats) -> Json:
        """Scores each document as an answer to the query, and lists the best first."""
        texts = tuple(each if isinstance(each, str) else each.text for each in body.documents)
        request = EmbedRequest(without_latest(body.model), texts, query=body.query)
        result = await stats.embed(backend, request) if texts else Embeddings((), 0)
        scores = [float(np.frombuffer(vector, "<f4")[0]) for vector in result.vectors]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
        ]
        usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
        return {"object": "list", "results": results, "model": body.model, "usage": usage}

    return router


async def _vectors_json(
    embeddings: Embeddings, dimensions: int | None = None, *, as_base64: bool = False
) -> list[msgspec.Raw]:
    """Each vector as JSON, cut to its first `dimensions` and normalised again."""
    vectors = []
    for data in embeddings.vectors:
        vector = np.frombuffer(data, "<f4")
        if dimensions and dimensions > len(vector):
            raise InvalidRequestError(
                f"This model's embeddings have {len(vector)} dimensions. Ask for no more."
            )
        if dimensions and dimensions < len(vector):
            vector = vector[:dimensions] / (float(np.linalg.norm(vector[:dimensions])) or 1.0)
        value = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        vectors.append(msgspec.Raw(msgspec.json.encode(value)))
        await asyncio.sleep(0)  # Thousands of vectors mustn't hold up other streams.
    return vectors
