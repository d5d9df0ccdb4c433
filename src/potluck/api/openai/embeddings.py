"""Embeddings."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.fields import Body, Count, Inputs, ModelName, plain_name
from potluck.api.openapi import documented
from potluck.api.streams import Attended, json_response
from potluck.api.tally import tally_of
from potluck.api.vectors import encoded
from potluck.core.requests import EmbedRequest


class EmbeddingsBody(Body):
    model: ModelName
    input: Inputs
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/embeddings", openapi_extra=documented(EmbeddingsBody))
    async def embeddings(http: Request) -> Response:
        """Gives each input a vector of length 1."""
        body = await read_body(http, EmbeddingsBody)
        request = EmbedRequest(plain_name(body.model), tuple(body.input))

        async def work() -> Response:
            made = await tally_of(http.scope).embed(backend, request)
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

        return Attended(work)

    return router
