"""Potluck's own routes, for the command line and the dashboard: the cluster, plans and models."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.openapi import documented
from potluck.api.streams import LINES, CancellableResponse, StreamResponse, json_line, json_response
from potluck.core.plan import TYPICAL_PROMPT_TOKENS, Activations, Constraints, LoadOptions
from potluck.core.shape import KvType
from potluck.core.views import Check, ClusterView, Failed, ModelView, ProgressEvent, ProposalView
from potluck.models.catalogue import CATALOGUE, Suggestion

_Name = Annotated[str, Field(min_length=1, max_length=4096)]
_Count = Annotated[int, Field(ge=1, le=1 << 24)]


class _ModelBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: _Name


class _OptionsBody(_ModelBody):
    split: Annotated[tuple[_Name, ...], Field(max_length=1024)] | None = None
    replicas: Annotated[int, Field(ge=1, le=1024)] = 1
    context: _Count | None = None
    kv_cache: KvType = "f16"
    prompt_tokens: _Count = TYPICAL_PROMPT_TOKENS
    draft: _Name | None = None
    speculate: bool = True
    activations: Activations = "f32"

    def options(self) -> LoadOptions:
        constraints = Constraints(
            self.context, self.kv_cache, self.split, self.replicas, self.prompt_tokens
        )
        return LoadOptions(constraints, self.draft, self.speculate, self.activations)


class _LoadBody(_OptionsBody):
    on_demand: bool = False  # As a request would load it: no options, and it may be evicted.


class _PlanBody(_OptionsBody):
    cluster_file: Base64Bytes | None = None
    cluster_file_name: _Name = "The cluster file"


class _RotateBody(BaseModel):
    """The ids of the members that get the new secret."""

    model_config = ConfigDict(extra="forbid")

    keep: Annotated[tuple[Annotated[str, Field(max_length=64)], ...], Field(max_length=1024)]


class StoredModels(Struct):
    models: list[ModelView]


class Catalogue(Struct):
    models: tuple[Suggestion, ...]


class Invited(Struct):
    command: str


class Unloaded(Struct):
    unloaded: str


class Removed(Struct):
    removed: str
    freed_bytes: int


class Examined(Struct):
    checks: list[Check]


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/cluster")

    @router.get("", openapi_extra=documented(response=ClusterView))
    async def cluster() -> Response:
        """The machines, their links, and what runs on them."""
        return json_response(backend.cluster())

    @router.get("/models", openapi_extra=documented(response=StoredModels))
    async def models() -> Response:
        """Every model that any member has part of."""
        return json_response(StoredModels(backend.models()))

    @router.get("/catalogue", openapi_extra=documented(response=Catalogue))
    async def catalogue() -> Response:
        """A few good models to begin with."""
        return json_response(Catalogue(CATALOGUE))

    @router.post("/invitation", openapi_extra=documented(response=Invited))
    async def invitation() -> Response:
        """The line that joins another machine. Only the node's owner gets it."""
        response = json_response(Invited(backend.invitation()))
        response.headers["Cache-Control"] = "no-store"
        return response

    @router.post("/load", openapi_extra=documented(_LoadBody, lines=ProgressEvent))
    async def load(http: Request) -> Response:
        """Fetches and starts a model, and reports progress until it serves."""
        body = await read_body(http, _LoadBody)
        return _job(backend.load(body.model, None if body.on_demand else body.options()))

    @router.post("/pull", openapi_extra=documented(_ModelBody, lines=ProgressEvent))
    async def pull(http: Request) -> Response:
        """Fetches a whole model to this node."""
        return _job(backend.pull((await read_body(http, _ModelBody)).model))

    @router.post("/unload", openapi_extra=documented(_ModelBody, response=Unloaded))
    async def unload(http: Request) -> Response:
        """Stops a model. It stays in the store."""
        body = await read_body(http, _ModelBody)
        return json_response(Unloaded(await backend.unload(body.model)))

    @router.post("/remove", openapi_extra=documented(_ModelBody, response=Removed))
    async def remove(http: Request) -> Response:
        """Deletes a model from the store of every member that is up."""
        body = await read_body(http, _ModelBody)
        return json_response(Removed(body.model, await backend.remove(body.model)))

    @router.post("/plan", openapi_extra=documented(_PlanBody, response=ProposalView))
    async def plan(http: Request) -> Response:
        """Where a model would run and how fast, from its header alone."""
        body = await read_body(http, _PlanBody)
        file = None if body.cluster_file is None else (body.cluster_file_name, body.cluster_file)

        async def work() -> Response:
            return json_response(await backend.plan(body.model, body.options(), file))

        return CancellableResponse(work)

    @router.post("/doctor", openapi_extra=documented(response=Examined))
    async def doctor() -> Response:
        """Checks this node's devices and network."""
        return json_response(Examined(await backend.doctor()))

    # Left out of the schema, so that no tool that tries every route breaks up a cluster.
    @router.post("/rotate", include_in_schema=False)
    async def rotate(http: Request) -> Response:
        body = await read_body(http, _RotateBody)
        return json_response({"failed": await backend.rotate(body.keep)})

    return router


def _job(events: AsyncGenerator[ProgressEvent]) -> Response:
    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(events):
            async for event in events:
                yield json_line(event)

    return StreamResponse(lines(), LINES, b"\n", lambda failure: json_line(Failed(failure)))
