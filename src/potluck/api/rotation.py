"""The route behind `potluck invite --rotate`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from potluck.api.bodies import read_body
from potluck.api.streams import json_response

# From the ids of the members that stay, to why each that didn't follow failed to.
Rotate = Callable[[Sequence[str]], Awaitable[dict[str, str]]]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keep: Annotated[tuple[Annotated[str, Field(max_length=64)], ...], Field(max_length=1024)]


def routes(rotate: Rotate) -> APIRouter:
    router = APIRouter()

    # Left out of the schema, so that no tool that tries every route breaks up a cluster.
    @router.post("/v1/cluster/rotate", include_in_schema=False)
    async def change_secret(http: Request) -> Response:
        return json_response({"failed": await rotate((await read_body(http, _Body)).keep)})

    return router
