"""Embeddings as the dialects give them."""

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
from potluck.api.ollama.models import KeepAliveBody, load, unload
from potluck.api.openapi import documented
from potluck.api.streams import CancellableResponse, json_response
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Embeddings, EmbedRequest

# JOINED: Embeddings.


class EmbeddingsBody(Body):
    model: ModelName
    input: Inputs
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


def _openai_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/embeddings", openapi_extra=documented(EmbeddingsBody))
    async def embeddings(http: Request) -> Response:
        """Gives each input a vector of length 1."""
        body = await read_body(http, EmbeddingsBody)
        request = EmbedRequest(plain_name(body.model), tuple(body.input))

        async def work() -> Response:
            made = await stats_of(http.scope).embed(backend, request)
            as_base64 = body.encoding_format == "base64"
            vectors = await encoded(made, body.dimensions, as_base64=as_base64)
            data = [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ]
            usage = {"prompt_tokens": made.prompt_tokens, "total_tokens": made.prompt_tokens}
            return json_response(
                {"object": "list", "data": data, "model": body.model, "usage": usage}
            )

        return CancellableResponse(work)

    return router


# JOINED: Embed, and the older route that takes one text.

_Texts = Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)]


def _listed(value: object) -> object:
    return [value] * bool(value) if isinstance(value, str) else value


class EmbedBody(KeepAliveBody):
    input: Annotated[_Texts, BeforeValidator(_listed, json_schema_input_type=str | _Texts)] = Field(
        default_factory=list
    )
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0, le=1 << 31)] = 0


class OneTextBody(KeepAliveBody):
    prompt: str = ""


def _ollama_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api")

    async def run(
        http: Request, body: KeepAliveBody, texts: list[str], truncate: bool
    ) -> Embeddings:
        if texts:
            request = EmbedRequest(body.name, tuple(texts), truncate)
            return await stats_of(http.scope).embed(backend, request)
        await (unload if body.unloads else load)(backend, body.name)
        return Embeddings((), 0)

    @router.post("/embed", openapi_extra=documented(EmbedBody))
    async def embed(http: Request) -> Response:
        """Gives each input a vector of length 1."""
        body = await read_body(http, EmbedBody)

        async def work() -> Response:
            made = await run(http, body, body.input, body.truncate)
            answer = {
                "model": body.model,
                "embeddings": await encoded(made, body.dimensions),
                "total_duration": round(stats_of(http.scope).elapsed_s() * 1e9),
                "prompt_eval_count": made.prompt_tokens,
            }
            return json_response(answer)

        return CancellableResponse(work)

    @router.post("/embeddings", openapi_extra=documented(OneTextBody))
    async def embeddings(http: Request) -> Response:
        """Gives one text a vector of length 1."""
        body = await read_body(http, OneTextBody)

        async def work() -> Response:
            made = await run(http, body, [body.prompt] if body.prompt else [], truncate=True)
            vectors = await encoded(made, None)
            return json_response({"embedding": vectors[0] if vectors else []})

        return CancellableResponse(work)

    return router


async def encoded(
    embeddings: Embeddings, dimensions: int | None, *, as_base64: bool = False
) -> list[msgspec.Raw]:
    """Each vector as JSON, cut to its first `dimensions` and given a length of 1 again."""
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
