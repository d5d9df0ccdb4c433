"""Pulling, deleting, loading and unloading models."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.ollama.lines import respond
from potluck.api.ollama.request import NamedBody
from potluck.api.openapi import documented
from potluck.api.streams import Json, json_response
from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from potluck.core.views import Working
from potluck.models.manifest import Manifest
from potluck.models.names import parse_name

_LOOKING = {"status": "pulling manifest"}


class PullBody(NamedBody):
    stream: bool = True


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.post("/pull", openapi_extra=documented(PullBody, answer=Json, lines=Json))
    async def pull(http: Request) -> Response:
        """Fetches a model from the hub, by its name there."""
        body = await read_body(http, PullBody)
        return respond(_pull(backend, body.name), _LOOKING, stream=body.stream)

    @router.delete("/delete", openapi_extra=documented(NamedBody))
    async def delete(http: Request) -> Response:
        """Unloads a model, and removes it from every member."""
        model = (await read_body(http, NamedBody)).name
        await unload(backend, model)
        await backend.remove(model)
        return json_response({})

    return router


async def find(backend: Backend, model: str) -> Manifest:
    try:
        parse_name(model)
    except InvalidRequestError as error:  # Such as a name from Ollama's own library.
        raise ModelNotFoundError(str(error)) from None
    return await backend.manifest(model)


async def load(backend: Backend, model: str) -> None:
    await find(backend, model)  # A load would download it.
    async with aclosing(backend.load(model, None)) as events:
        async for _ in events:
            pass


async def unload(backend: Backend, model: str) -> None:
    await find(backend, model)
    with suppress(ModelNotFoundError):  # It wasn't loaded.
        await backend.unload(model)


def digest(*facts: str) -> str:
    """Clients need one of this form, and use it only to tell things apart."""
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


async def _pull(backend: Backend, model: str) -> AsyncGenerator[Json]:
    bar: Json = {}
    async with aclosing(backend.pull(model)) as events:
        async for event in events:
            if not isinstance(event, Working):
                continue
            if total := sum(part.total_bytes for part in event.parts.values()):
                done = sum(part.done_bytes for part in event.parts.values())
                id = digest(model)
                bar = {"status": f"pulling {id[:12]}", "digest": f"sha256:{id}", "total": total}
                yield bar | {"completed": done}
            elif not bar:
                yield _LOOKING
    if bar:
        yield bar | {"completed": bar["total"]}
    yield {"status": "success"}
