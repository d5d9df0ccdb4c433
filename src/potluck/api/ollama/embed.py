"""Embed, and the older route that takes one text."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.fields import MAX_INPUTS
from potluck.api.ollama.request import KeptBody
from potluck.api.ollama.store import load, unload
from potluck.api.openapi import documented
from potluck.api.streams import Attended, json_response
from potluck.api.tally import tally_of
from potluck.api.vectors import encoded
from potluck.core.requests import Embeddings, EmbedRequest

_Texts = Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)]


def _listed(value: object) -> object:
    return [value] * bool(value) if isinstance(value, str) else value


class EmbedBody(KeptBody):
    input: Annotated[_Texts, BeforeValidator(_listed, json_schema_input_type=str | _Texts)] = Field(
        default_factory=list
    )
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0, le=1 << 31)] = 0


class OneTextBody(KeptBody):
    prompt: str = ""


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api")

    async def run(http: Request, body: KeptBody, texts: list[str], truncate: bool) -> Embeddings:
        if texts:
            request = EmbedRequest(body.name, tuple(texts), truncate)
            return await tally_of(http.scope).embed(backend, request)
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
                "total_duration": round(tally_of(http.scope).elapsed_s() * 1e9),
                "prompt_eval_count": made.prompt_tokens,
            }
            return json_response(answer)

        return Attended(work)

    @router.post("/embeddings", openapi_extra=documented(OneTextBody))
    async def embeddings(http: Request) -> Response:
        """Gives one text a vector of length 1."""
        body = await read_body(http, OneTextBody)

        async def work() -> Response:
            made = await run(http, body, [body.prompt] if body.prompt else [], truncate=True)
            vectors = await encoded(made, None)
            return json_response({"embedding": vectors[0] if vectors else []})

        return Attended(work)

    return router
