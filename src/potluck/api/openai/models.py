"""The list of models. Anthropic's clients ask at the same path, so it has their fields too."""

from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from potluck.api.backend import Backend
from potluck.api.cluster import listed_models
from potluck.api.routes import Routes
from potluck.api.streams import Json
from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from potluck.core.views import ModelView
from potluck.models.names import parse_name


def routes(backend: Backend) -> Routes:
    router = Routes("/v1/models")

    @router.add("GET")
    async def models() -> Json:
        """The models in any member's store, and their aliases."""
        by_name = {view.name: _model(view) for view in listed_models(backend)}
        ends = {"first_id": next(iter(by_name), None), "last_id": next(reversed(by_name), None)}
        page = {"object": "list", "data": list(by_name.values()), "has_more": False}
        return page | ends

    @router.add("GET /{name:path}")
    async def model(name: str) -> Json:
        """One model in any member's store."""
        with suppress(InvalidRequestError):
            full_name, alias = await backend.target(name)
            asked = parse_name(full_name)
            for view in backend.models():
                stored = parse_name(view.name)
                if stored.identity == asked.identity and asked.tag in (stored.tag, view.quant):
                    return _model(replace(view, name=alias.name) if alias else view)
        raise ModelNotFoundError(f"{name} is not in the store. GET /v1/models lists what is.")

    return router


def _model(view: ModelView) -> Json:
    return {
        "id": view.name,
        "object": "model",
        "created": int(view.added_at),
        "owned_by": "potluck",
        "type": "model",
        "display_name": view.name,
        "created_at": datetime.fromtimestamp(int(view.added_at), UTC),
        "lifecycle": "active",
    }
