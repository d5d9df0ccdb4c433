"""Potluck's own routes, for the command line and the dashboard: the cluster, plans and models."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request, Response
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, create_model

from potluck.api.backend import Backend
from potluck.api.routes import Routes
from potluck.api.streams import LINES, Json, StreamResponse, encoded, json_line, json_response
from potluck.core.administration import MAX_LOG_LINES, ConfigView, LogView, PruneView
from potluck.core.aliases import Alias, Parameters
from potluck.core.errors import InvalidRequestError
from potluck.core.options import options_of
from potluck.core.pauses import LONGEST_PAUSE_S
from potluck.core.plan import LoadOptions
from potluck.core.views import (
    Check,
    ClusterView,
    Failed,
    ModelView,
    NodeView,
    ProgressEvent,
    ProposalView,
)
from potluck.install.release import install_lines
from potluck.models.catalogue import CATALOGUE, Suggestion
from potluck.planner.cluster_file import ClusterFile
from potluck.threads import in_thread

_Name = Annotated[str, Field(min_length=1, max_length=4096)]

M = TypeVar("M", bound=BaseModel)


class _ModelBody(BaseModel):
    """Names a model."""

    model_config = ConfigDict(extra="forbid")

    model: _Name


def _with_load_options(body: type[M]) -> type[M]:
    """Gives a request's body a field for each load option."""
    fields: dict[str, Any] = {}
    for option in options_of(LoadOptions):
        kind: Any = {str: _Name, tuple[str, ...]: tuple[_Name, ...]}.get(option.kind, option.kind)
        bounds = option.bounds
        kind = Annotated[kind, Field(ge=bounds.ge, le=bounds.le, max_length=bounds.max_length)]
        kind = kind | Literal[option.flag.word] if option.flag.word else kind
        fields[option.name] = (kind | None if option.optional else kind, option.default)
    return create_model(body.__name__, __base__=body, __doc__=body.__doc__, **fields)


@_with_load_options
class _LoadBody(_ModelBody):
    """A model to load, and the options of `potluck load`."""

    on_demand: bool = False  # As a request would load it: no options, and it may be evicted.


@_with_load_options
class _PlanBody(_ModelBody):
    """A model to plan, its options, and perhaps a file that describes other machines."""

    cluster_file: Base64Bytes | None = None
    cluster_file_name: _Name = "The cluster file"
    add: bool = False  # The file's machines join the real ones.


class _ResumeBody(BaseModel):
    """A node, by default the one that is asked, and perhaps only one of its devices."""

    model_config = ConfigDict(extra="forbid")

    node: Annotated[str, Field(max_length=128)] | None = None
    device: Annotated[str, Field(max_length=128)] | None = None


class _PauseBody(_ResumeBody):
    """The same, and perhaps the seconds after which it resumes."""

    for_s: Annotated[float, Field(gt=0, le=LONGEST_PAUSE_S)] | None = None


class _RotateBody(BaseModel):
    """The ids of the members that get the new secret."""

    model_config = ConfigDict(extra="forbid")

    keep: Annotated[tuple[Annotated[str, Field(max_length=64)], ...], Field(max_length=1024)]


class _AliasBody(_ModelBody):
    """A new name for a model, with a system prompt and any of a Modelfile's parameters."""

    name: _Name
    system: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)


class _RemoveBody(_ModelBody):
    """A model to delete, on one member or on all."""

    node: _Name | None = None


class _PruneBody(BaseModel):
    """Whether last copies go too, and whether only to report."""

    model_config = ConfigDict(extra="forbid")

    last_copies: bool = False
    dry_run: bool = False


class _ConfigBody(BaseModel):
    """A setting's new value, or null to forget it."""

    model_config = ConfigDict(extra="forbid")

    node: _Name | None = None
    key: _Name
    value: _Name | bool | Annotated[int, Field(ge=0, lt=1 << 62)] | float | list[_Name] | None


class _LogQuery(BaseModel):
    """Whose log, and which part of it."""

    node: _Name | None = None
    after_us: Annotated[int, Field(ge=0, lt=1 << 62)] = 0
    lines: Annotated[int, Field(ge=1, le=MAX_LOG_LINES)] = 100


class Aliases(Struct):
    """The cluster's aliases."""

    aliases: list[Alias]


class FullName(Struct):
    """A model's name as the cluster spells it."""

    model: str


class StoredModels(Struct):
    """The models in the members' stores."""

    models: list[ModelView]


class Catalogue(Struct):
    """Models to begin with."""

    models: tuple[Suggestion, ...]


class InvitationResponse(Struct):
    """The command that joins another machine."""

    command: str
    install: dict[str, str] = {}  # By system, the line that installs Potluck there first.


class UnloadResponse(Struct):
    """The model's name as the cluster knew it."""

    unloaded: str


class RemoveResponse(Struct):
    """The model that was deleted, and the space that it took on all members."""

    removed: str
    freed_bytes: int
    pending: list[str]  # The members that are away, and delete it when they return.


class DoctorResponse(Struct):
    """The result of each check."""

    checks: list[Check]


def routes(backend: Backend) -> Routes:
    router = Routes("/v1/cluster")

    @router.add("GET")
    async def cluster() -> ClusterView:
        """The machines, their links, and what runs on them."""
        return backend.cluster()

    @router.add("GET /models")
    async def models() -> StoredModels:
        """Every model that any member has part of."""
        return StoredModels(backend.models())

    @router.add("POST /name")
    async def full_name(body: _ModelBody) -> FullName:
        """The model that a short name or an alias means."""
        return FullName((await backend.target(body.model))[0])

    @router.add("GET /aliases")
    async def aliases() -> Aliases:
        """Every alias, with its model and its defaults."""
        return Aliases(backend.aliases())

    @router.add("POST /alias")
    async def alias(body: _AliasBody) -> Alias:
        """Makes or replaces an alias on every member."""
        parameters = Parameters.of(body.parameters)
        return await backend.set_alias(Alias(body.name, body.model, body.system, parameters))

    @router.add("POST /unalias")
    async def unalias(body: _ModelBody) -> RemoveResponse:
        """Removes an alias, and never a model."""
        await backend.remove_alias(body.model)
        return RemoveResponse(body.model, 0, [])

    @router.add("GET /catalogue")
    async def catalogue() -> Catalogue:
        """A few good models to begin with."""
        return Catalogue(CATALOGUE)

    @router.add("POST /invitation", response=InvitationResponse)
    async def invitation() -> Response:
        """The line that joins another machine. Only the node's owner gets it."""
        command = backend.invitation()
        lines = await in_thread(lambda: install_lines(command.split()[-1]))  # It may ask git.
        response = json_response(InvitationResponse(command, lines))
        response.headers["Cache-Control"] = "no-store"
        return response

    @router.add("POST /load", lines=ProgressEvent)
    async def load(body: _LoadBody) -> Response:
        """Fetches and starts a model, and reports progress until it serves."""
        options = None if body.on_demand else LoadOptions.of(dict(body))
        return _progress_stream(backend.load(body.model, options))

    @router.add("POST /pull", lines=ProgressEvent)
    async def pull(body: _ModelBody) -> Response:
        """Fetches a whole model to this node."""
        return _progress_stream(backend.pull(body.model))

    @router.add("POST /unload")
    async def unload(body: _ModelBody) -> UnloadResponse:
        """Stops a model. It stays in the store."""
        return UnloadResponse(await backend.unload(body.model))

    @router.add("POST /remove")
    async def remove(body: _RemoveBody) -> RemoveResponse:
        """Deletes a model from the store of every member or of one, or only removes an alias."""
        return RemoveResponse(body.model, *await backend.remove(body.model, body.node))

    @router.add("POST /prune")
    async def prune(body: _PruneBody) -> PruneView:
        """Deletes the copies of layers that no plan needs."""
        return await backend.prune(last_copies=body.last_copies, dry_run=body.dry_run)

    @router.add("GET /config")
    async def config(http: Request) -> ConfigView:
        """This node's settings, or with `?node=NAME` another member's. Secrets are left out."""
        return await backend.config(http.query_params.get("node"))

    @router.add("POST /config")
    async def configure(body: _ConfigBody) -> ConfigView:
        """Changes one setting, which the node then remembers."""
        value = tuple(body.value) if isinstance(body.value, list) else body.value
        return await backend.configure(body.node, body.key, value)

    @router.add("GET /logs")
    async def logs(http: Request) -> LogView:
        """The end of a member's log. The query takes `node`, `lines` and `after_us`."""
        try:
            query = _LogQuery.model_validate(dict(http.query_params))
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidRequestError(f"{first['loc'][0]}: {first['msg']}.") from None
        return await backend.logs(query.node, query.after_us, query.lines)

    @router.add("POST /plan", cancels=True)
    async def plan(body: _PlanBody) -> ProposalView:
        """Where a model would run and how fast, from its header alone."""
        options = LoadOptions.of(dict(body))
        data = body.cluster_file
        file = None if data is None else ClusterFile(body.cluster_file_name, data, body.add)
        return await backend.plan(body.model, options, file)

    @router.add("POST /pause")
    async def pause(body: _PauseBody) -> NodeView:
        """Moves a node's layers and workers to the others, and frees its memory."""
        return await backend.pause(body.node, body.device, body.for_s)

    @router.add("POST /resume")
    async def resume(body: _ResumeBody) -> NodeView:
        """Ends a pause."""
        return await backend.resume(body.node, body.device)

    @router.add("POST /doctor")
    async def doctor() -> DoctorResponse:
        """Checks this node's devices and network."""
        return DoctorResponse(await backend.doctor())

    # Left out of the schema, so that no tool that tries every route breaks up a cluster.
    @router.add("POST /rotate", include_in_schema=False)
    async def rotate(body: _RotateBody) -> Json:
        return {"failed": await backend.rotate(body.keep)}

    return router


def listed_models(backend: Backend) -> list[ModelView]:
    """What a client may name: one view for each model's name, and one for each alias of those."""
    views = {view.name: view for view in backend.models()}
    aliases = [alias for alias in backend.aliases() if alias.model in views]
    return list((views | {a.name: replace(views[a.model], name=a.name) for a in aliases}).values())


def _progress_stream(events: AsyncGenerator[ProgressEvent]) -> Response:
    lines = encoded(events, json_line)
    return StreamResponse(lines, LINES, b"\n", lambda failure: json_line(Failed(failure)))
