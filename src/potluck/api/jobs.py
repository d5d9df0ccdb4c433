"""The routes for training and evolution."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from potluck.api.backend import Backend
from potluck.api.routes import Routes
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


def routes(backend: Backend) -> Routes:
    router = Routes()

    @router.add("GET /v1/cluster/home")
    async def home() -> NodeHome:
        """The folder with the owner's token. Only callers on the node's machine are told."""
        return NodeHome(str(backend.home()))

    @router.add("POST /v1/jobs")
    async def submit(body: _JobBody) -> JobView:
        """Starts a job, which goes on without the caller. Only the node's owner may."""
        return await backend.submit(JobSpec(**dict(body)))

    @router.add("GET /v1/jobs")
    async def jobs() -> JobList:
        """Every member's jobs, oldest first."""
        return JobList(backend.jobs())

    @router.add("GET /v1/jobs/{id}")
    async def job(id: str) -> JobView:
        """How far a job has come, and at its end the result or the error."""
        return backend.job(id)

    @router.add("DELETE /v1/jobs/{id}")
    async def cancel_job(id: str) -> JobView:
        """Cancels a job, and answers once it has saved a checkpoint and ended."""
        return await backend.cancel_job(id)

    return router
