"""What there is: the models, the loaded ones, one in detail, and the version."""

import math
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.ollama.request import NamedBody
from potluck.api.ollama.store import digest, find
from potluck.api.openapi import documented
from potluck.api.streams import Json, json_response
from potluck.chat.style import thinking_of
from potluck.core.views import ModelView, PlacementView
from potluck.models.architectures.embedding import embeds
from potluck.models.gguf.header import Header, Single
from potluck.models.names import parse_name

# Clients decide from this what they may send, so it is Ollama's number and not ours.
_VERSION = "0.14.0"
_UNTIL_NEEDED = timedelta(days=36_500)  # What Ollama's clients show as "Forever".
_TEMPLATE = "tokenizer.chat_template"


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/tags")
    async def tags() -> Response:
        """The models in any member's store."""
        by_name = {view.name: _entry(view) for view in backend.models()}
        return json_response({"models": list(by_name.values())})

    @router.get("/ps")
    async def ps() -> Response:
        """The loaded models."""
        placements = [p for p in backend.cluster().placements if p.state != "failed"]
        by_name = {
            view.name: _entry(view) | _running(replicas)
            for view in backend.models()
            if (replicas := [p for p in placements if p.model == view.name])
        }
        return json_response({"models": list(by_name.values())})

    @router.post("/show", openapi_extra=documented(NamedBody))
    async def show(http: Request) -> Response:
        """A model's metadata and what it can do."""
        manifest = await find(backend, (await read_body(http, NamedBody)).name)
        header = manifest.header
        count = sum(math.prod(tensor.dims) for tensor in header.tensors)
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
        info = {key: v.value for key, v in header.metadata.items() if isinstance(v, Single)}
        template = str(info.pop(_TEMPLATE, ""))
        added = [v.added_at for v in backend.models() if v.revision == manifest.revision]
        answer = {
            "modified_at": datetime.fromtimestamp(max(added, default=0), UTC),
            "modelfile": f"FROM {manifest.name}\n",
            "parameters": "",
            "template": template,
            "details": _details(manifest.architecture, manifest.quant, size),
            "model_info": info | {"general.parameter_count": count},
            "capabilities": _capabilities(header, template),
        }
        return json_response(answer)

    @router.get("/version")
    async def api_version() -> Response:
        """The version of Ollama whose API this follows, and Potluck's own."""
        return json_response({"version": _VERSION, "potluck": version("potluck")})

    return router


def _entry(view: ModelView) -> Json:
    name = view.name if parse_name(view.name).tag else f"{view.name}:latest"
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(view.added_at, UTC),
        "size": view.total_bytes,
        "digest": digest(view.name, view.revision, view.quant),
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


def _running(replicas: list[PlacementView]) -> Json:
    stages = [stage for replica in replicas for stage in replica.stages]
    return {
        "size": sum(stage.memory_bytes for stage in stages),
        "size_vram": sum(stage.memory_bytes for stage in stages if stage.device != "cpu"),
        "context_length": min(replica.context for replica in replicas),
        "expires_at": datetime.now(UTC) + _UNTIL_NEEDED,
    }


def _capabilities(header: Header, template: str) -> list[str]:
    """Any model that writes can call tools, since a grammar can make it."""
    if embeds(header):
        return ["embedding"]
    return ["completion", "tools", "thinking"] if thinking_of(template) else ["completion", "tools"]
