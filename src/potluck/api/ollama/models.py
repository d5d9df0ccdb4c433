"""Ollama's routes that list, show, pull, name, delete, load and unload models."""

import hashlib
import math
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field, field_validator, model_validator

from potluck.api import fields
from potluck.api.backend import Backend
from potluck.api.cluster import listed_models
from potluck.api.errors import error_body
from potluck.api.fields import Body, unsupported
from potluck.api.routes import Routes
from potluck.api.streams import (
    LINES,
    Json,
    StreamResponse,
    drain,
    encoded,
    json_line,
    json_response,
)
from potluck.core.aliases import Alias, Parameters, is_short, parse_modelfile, without_latest
from potluck.core.errors import Failure, InvalidRequestError, ModelNotFoundError
from potluck.core.views import ModelView, PlacementView, Working
from potluck.models.gguf.header import Single
from potluck.models.manifest import Manifest
from potluck.models.names import parse_name

# Clients decide from this what they may send, so it is Ollama's number and not ours.
_OLLAMA_VERSION = "0.14.0"
_FOREVER_S = 36_500 * 86_400  # Ollama's clients show this as "Forever".
_FILL_IN = re.compile(r"fim.(prefix|begin)|<PRE>")
_TEMPLATE_KEY = "tokenizer.chat_template"
_SUCCESS = {"status": "success"}
_PULLING_MANIFEST = {"status": "pulling manifest"}
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_DURATION_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS_S)})")


class ModelBody(Body):
    """A request about one model."""

    model: fields.ModelName

    @property
    def name(self) -> str:
        return without_latest(self.model)


class NamedBody(ModelBody):
    """A request about one model. `name` is accepted as the older spelling of `model`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_name(cls, body: Any) -> Any:
        old = isinstance(body, dict) and not body.get("model") and body.get("name")
        return body | {"model": old} if old else body


class KeepAliveBody(ModelBody):
    """A request for a model. `keep_alive` is how long it then stays loaded while it is idle."""

    keep_alive: float | Annotated[str, Field(max_length=64)] | None = None

    @field_validator("keep_alive")
    @classmethod
    def _check_duration(cls, value: float | str | None) -> float | str | None:
        _seconds(value)
        return value

    @property
    def keep_alive_s(self) -> float | None:
        return _seconds(self.keep_alive)

    @property
    def unloads(self) -> bool:
        return self.keep_alive_s == 0

    async def load_or_unload(self, backend: Backend, context: int | None = None) -> None:
        if self.unloads:
            await _unload(backend, self.name)
        else:
            await backend.prepare(self.name, context, self.keep_alive_s)


class PullBody(NamedBody):
    """A model to fetch."""

    stream: bool = True


class CreateBody(NamedBody):
    """An alias to make, from these fields or from the text of a Modelfile."""

    source: Annotated[fields.ModelName | None, Field(alias="from")] = None
    system: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    modelfile: str = ""
    stream: bool = True
    files: Annotated[None, unsupported("Pull the file by its path, and name it in `from`")] = None
    adapters: Annotated[None, unsupported("Pull the adapter, and name it in `from`")] = None
    template: Annotated[None, unsupported("A model's own template is used")] = None
    renderer: Annotated[None, unsupported("A model's own template is used")] = None
    parser: Annotated[None, unsupported("A model's own template is used")] = None
    messages: Annotated[None, unsupported("Send them with each request")] = None
    quantize: Annotated[None, unsupported("Pull the model with a :QUANT tag")] = None

    def alias(self) -> Alias:
        alias = Alias(self.name, self.source or "", self.system, Parameters.of(self.parameters))
        if self.modelfile:
            alias = alias.over(parse_modelfile(self.name, self.modelfile))
        if not alias.model or (self.source and self.source != alias.model):
            raise InvalidRequestError("Name one model, in `from` or in the Modelfile's FROM.")
        return alias


class CopyBody(Body):
    """A model or an alias, and another name for it."""

    source: fields.ModelName
    destination: fields.ModelName


def routes(backend: Backend) -> Routes:
    router = Routes("/api")

    @router.add("GET /tags")
    async def tags() -> Json:
        """The models in any member's store, and their aliases."""
        return {"models": list(map(_entry, listed_models(backend)))}

    @router.add("GET /ps")
    async def ps() -> Json:
        """The loaded models."""
        placements = [p for p in backend.cluster().placements if p.state != "failed"]
        expiries = backend.expiries()
        by_name = {
            view.name: _entry(view) | _running(replicas, expiries.get(view.name))
            for view in backend.models()
            if (replicas := [p for p in placements if p.model == view.name])
        }
        return {"models": list(by_name.values())}

    @router.add("POST /show")
    async def show(body: NamedBody) -> Json:
        """A model's metadata, its defaults and what it can do."""
        manifest, defaults = await backend.manifest(body.name), await backend.defaults(body.name)
        header = manifest.header
        count = sum(math.prod(tensor.dims) for tensor in header.tensors)
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
        info = {key: v.value for key, v in header.metadata.items() if isinstance(v, Single)}
        template = str(info.pop(_TEMPLATE_KEY, ""))
        added = [v.added_at for v in backend.models() if v.revision == manifest.revision]
        return {
            "modified_at": datetime.fromtimestamp(max(added, default=0), UTC),
            "modelfile": defaults.modelfile(),
            "parameters": "\n".join(defaults.parameters.lines()),
            **({"system": defaults.system} if defaults.system else {}),
            "template": template,
            "details": _details(manifest.architecture, manifest.quant, size),
            "model_info": info | {"general.parameter_count": count},
            "capabilities": _capabilities(manifest, reasons=await backend.reasons(manifest)),
        }

    @router.add("GET /version")
    async def api_version() -> Json:
        """The version of Ollama whose API this follows, and Potluck's own."""
        return {"version": _OLLAMA_VERSION, "potluck": version("potluck")}

    @router.add("POST /pull", cancels=True, response=Json, lines=Json)
    async def pull(body: PullBody) -> Response:
        """Fetches a model from the hub, by its name there."""
        return await respond(_pull(backend, body.name), _PULLING_MANIFEST, stream=body.stream)

    @router.add("POST /create", response=Json, lines=Json)
    async def create(body: CreateBody) -> Response:
        """Makes an alias of a model that the cluster has, with a system prompt and parameters."""
        await backend.set_alias(body.alias())
        return Response(
            json_line(_SUCCESS), media_type=LINES if body.stream else "application/json"
        )

    @router.add("POST /copy")
    async def copy(body: CopyBody) -> Json:
        """Makes an alias of a model, or copies an alias."""
        await backend.set_alias(Alias(body.destination, body.source))
        return _SUCCESS

    @router.add("DELETE /delete")
    async def delete(body: NamedBody) -> Json:
        """Unloads a model, and removes it from every member. Of an alias, only the name goes."""
        if not any(alias.name.lower() == body.name.strip().lower() for alias in backend.aliases()):
            await _unload(backend, body.name)
        await backend.remove(body.name)
        return {}

    return router


async def respond(lines: AsyncGenerator[Json], keep_alive: Json, *, stream: bool) -> Response:
    """Sends every line as it comes, or only the last one.

    Clients parse every line, so the keep-alive has to be a real one and can't be blank.
    """

    def error_line(failure: Failure) -> bytes:
        return json_line(error_body("ollama", failure))

    if not stream:
        return json_response(await drain(lines) or keep_alive)
    return StreamResponse(encoded(lines, json_line), LINES, json_line(keep_alive), error_line)


def _seconds(duration: float | str | None) -> float | None:
    """From a number of seconds, or a duration as Go writes it."""
    if not isinstance(duration, str):
        return duration
    unsigned = re.sub(r"^[-+]", "", duration)
    if re.fullmatch(_NUMBER, unsigned):
        return float(duration)
    if not unsigned or _DURATION_PART.sub("", unsigned):
        raise ValueError('Give seconds or a duration such as "1h30m", or -1 for no limit')
    total = sum(float(n) * _UNITS_S[unit] for n, unit in _DURATION_PART.findall(unsigned))
    return -total if duration.startswith("-") else total


def _entry(view: ModelView) -> Json:
    has_tag = ":" in view.name if is_short(view.name) else parse_name(view.name).tag
    name = view.name if has_tag else f"{view.name}:latest"
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(view.added_at, UTC),
        "size": view.total_bytes,
        "digest": _digest(view.name, view.revision, view.quant),
        "details": _details(view.architecture, view.quant),
    }


def _details(architecture: str, quant: str, parameters: str = "") -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": architecture,
        "families": [architecture],
        "parameter_size": parameters,
        "quantization_level": quant,
    }


def _running(replicas: list[PlacementView], expires_at: float | None) -> Json:
    stages = [stage for replica in replicas for stage in replica.stages]
    return {
        "size": sum(stage.memory_bytes for stage in stages),
        "size_vram": sum(stage.memory_bytes for stage in stages if stage.device != "cpu"),
        "context_length": min(replica.context for replica in replicas),
        "expires_at": datetime.fromtimestamp(expires_at or time.time() + _FOREVER_S, UTC),
    }


def _capabilities(manifest: Manifest, *, reasons: bool) -> list[str]:
    """Any model that generates text can call tools, since a grammar can enforce the format."""
    if manifest.header.embeds:
        return ["embedding"]
    thinking = ["thinking"] if reasons else []
    vision = ["vision"] if manifest.projector else []
    insert = ["insert"] if any(map(_FILL_IN.search, manifest.header.control_tokens())) else []
    return ["completion", "tools", *thinking, *vision, *insert]


async def _unload(backend: Backend, model: str) -> None:
    await backend.manifest(model)
    with suppress(ModelNotFoundError):  # It wasn't loaded.
        await backend.unload(model)


def _digest(*facts: str) -> str:
    """Clients need a SHA-256 digest, and use it only to tell models apart."""
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


async def _pull(backend: Backend, model: str) -> AsyncGenerator[Json]:
    bar: Json = {}
    async with aclosing(backend.pull(model)) as events:
        async for event in events:
            if not isinstance(event, Working):
                continue
            if total := sum(part.total_bytes for part in event.parts.values()):
                done = sum(part.done_bytes for part in event.parts.values())
                id = _digest(model)
                bar = {"status": f"pulling {id[:12]}", "digest": f"sha256:{id}", "total": total}
                yield bar | {"completed": done}
            elif not bar:
                yield _PULLING_MANIFEST
    if bar:
        yield bar | {"completed": bar["total"]}
    yield _SUCCESS
