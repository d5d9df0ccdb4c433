"""Embeddings, in OpenAI's dialect and in Ollama's."""

import asyncio
import base64
from typing import Annotated, Literal

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.fields import MAX_INPUTS, Body, Count, Inputs, ModelName, plain_name
from potluck.api.middleware import stats_of
from potluck.api.ollama.models import KeepAliveBody
from potluck.api.openapi import documented
from potluck.api.streams import CancellableResponse, json_response
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Embeddings, EmbedRequest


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


def routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings", name="embeddings", openapi_extra=documented(EmbeddingsBody))
    async def openai_embeddings(http: Request) -> Response:
        """Gives each input a vector of length 1."""
        body = await read_body(http, EmbeddingsBody)
        request = EmbedRequest(plain_name(body.model), tuple(body.input))

        async def work() -> Response:
            result = await stats_of(http.scope).embed(backend, request)
            as_base64 = body.encoding_format == "base64"
            vectors = await _vectors_json(result, body.dimensions, as_base64=as_base64)
            data = [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ]
            usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
            return json_response(
                {"object": "list", "data": data, "model": body.model, "usage": usage}
            )

        return CancellableResponse(work)

    async def embed_or_load(
        http: Request, body: KeepAliveBody, texts: list[str], truncate: bool
    ) -> Embeddings:
        if texts:
            request = EmbedRequest(body.name, tuple(texts), truncate)
            return await stats_of(http.scope).embed(backend, request)
        await body.load_or_unload(backend)
        return Embeddings((), 0)

    @router.post("/api/embed", name="embed", openapi_extra=documented(EmbedBody))
    async def ollama_embed(http: Request) -> Response:
        """Gives each input a vector of length 1."""
        body = await read_body(http, EmbedBody)

        async def work() -> Response:
            result = await embed_or_load(http, body, body.input, body.truncate)
            response = {
                "model": body.model,
                "embeddings": await _vectors_json(result, body.dimensions),
                "total_duration": round(stats_of(http.scope).elapsed_s() * 1e9),
                "prompt_eval_count": result.prompt_tokens,
            }
            return json_response(response)

        return CancellableResponse(work)

    @router.post("/api/embeddings", name="embeddings", openapi_extra=documented(OneTextBody))
    async def ollama_embeddings(http: Request) -> Response:
        """Gives one text a vector of length 1."""
        body = await read_body(http, OneTextBody)
        texts = [body.prompt] if body.prompt else []

        async def work() -> Response:
            vectors = await _vectors_json(await embed_or_load(http, body, texts, truncate=True))
            return json_response({"embedding": vectors[0] if vectors else []})

        return CancellableResponse(work)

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
