"""Potluck's own routes, which the command line uses: the cluster, its plans and its models."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.streams import Attended, Stream, json_response
from potluck.core.plan import TYPICAL_PROMPT_TOKENS, LoadOptions, Wishes
from potluck.core.shape import KvType
from potluck.core.views import Failed, JobEvent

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
    activations: Literal["f32", "bf16"] = "f32"

    def options(self) -> LoadOptions:
        wishes = Wishes(self.context, self.kv_cache, self.split, self.replicas, self.prompt_tokens)
        return LoadOptions(wishes, self.draft, self.speculate, self.activations)


class _LoadBody(_OptionsBody):
    on_demand: bool = False  # As a request would load it: no options, and it may be evicted.


class _PlanBody(_OptionsBody):
    cluster_file: Base64Bytes | None = None
    cluster_file_name: _Name = "The cluster file"


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/cluster")

    @router.get("")
    async def cluster() -> Response:
        return json_response(backend.cluster())

    @router.get("/models")
    async def models() -> Response:
        return json_response({"models": backend.models()})

    @router.post("/load")
    async def load(http: Request) -> Response:
        body = await read_body(http, _LoadBody)
        return _job(backend.load(body.model, None if body.on_demand else body.options()))

    @router.post("/pull")
    async def pull(http: Request) -> Response:
        return _job(backend.pull((await read_body(http, _ModelBody)).model))

    @router.post("/unload")
    async def unload(http: Request) -> Response:
        body = await read_body(http, _ModelBody)
        return json_response({"unloaded": await backend.unload(body.model)})

    @router.post("/remove")
    async def remove(http: Request) -> Response:
        body = await read_body(http, _ModelBody)
        freed = await backend.remove(body.model)
        return json_response({"removed": body.model, "freed_bytes": freed})

    @router.post("/plan")
    async def plan(http: Request) -> Response:
        body = await read_body(http, _PlanBody)
        file = None if body.cluster_file is None else (body.cluster_file_name, body.cluster_file)

        async def work() -> Response:
            return json_response(await backend.plan(body.model, body.options(), file))

        return Attended(work)

    @router.post("/doctor")
    async def doctor() -> Response:
        return json_response({"checks": await backend.doctor()})

    return router


def _job(events: AsyncGenerator[JobEvent]) -> Response:
    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(events):
            async for event in events:
                yield _line(event)

    return Stream(lines(), "application/x-ndjson", b"\n", lambda failure: _line(Failed(failure)))


def _line(event: JobEvent) -> bytes:
    return msgspec.json.encode(event) + b"\n"
