"""The routes for training and evolution."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.openapi import documented
from potluck.api.streams import json_response
from potluck.core.jobs import JobSpec, JobView, Kind


def _absolute(path: str) -> str:
    if "\0" in path or not Path(path).is_absolute():
        raise ValueError("Give an absolute path on the node's machine")
    return path


_Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_Path = Annotated[str, Field(max_length=4096), AfterValidator(_absolute)]


class _JobBody(BaseModel):
    """A job to start. Paths are absolute, and on the node's machine."""

    model_config = ConfigDict(extra="forbid")

    kind: Kind
    name: _Text
    out: _Path
    settings: dict[str, Any]
    runs_code: bool = False
    resume: bool = False
    overwrite: bool = False
    cwd: _Path | None = None


class JobList(Struct):
    """Every member's jobs, oldest first."""

    jobs: list[JobView]


class NodeHome(Struct):
    """The folder that holds the node's settings and its owner's token."""

    home: str


def routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/cluster/home", openapi_extra=documented(response=NodeHome))
    async def home() -> Response:
        """The folder with the owner's token. Only callers on the node's machine are told."""
        return json_response(NodeHome(str(backend.home())))

    @router.post("/v1/jobs", openapi_extra=documented(_JobBody, response=JobView))
    async def submit(http: Request) -> Response:
        """Starts a job, which goes on without the caller. Only the node's owner may."""
        body = await read_body(http, _JobBody)
        return json_response(await backend.submit(JobSpec(**dict(body))))

    @router.get("/v1/jobs", openapi_extra=documented(response=JobList))
    async def jobs() -> Response:
        """Every member's jobs, oldest first."""
        return json_response(JobList(backend.jobs()))

    @router.get("/v1/jobs/{id}", openapi_extra=documented(response=JobView))
    async def job(id: str) -> Response:
        """How far a job has come, and at its end the result or the error."""
        return json_response(backend.job(id))

    @router.delete("/v1/jobs/{id}", openapi_extra=documented(response=JobView))
    async def cancel_job(id: str) -> Response:
        """Cancels a job, and answers once it has saved a checkpoint and ended."""
        return json_response(await backend.cancel_job(id))

    return router
