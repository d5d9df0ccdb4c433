"""The list of models. Anthropic's clients ask at the same path, so it has their fields too."""

from datetime import UTC, datetime

from fastapi import APIRouter, Response

from potluck.api.backend import Backend
from potluck.api.fields import plain_name
from potluck.api.streams import Json, json_response
from potluck.core.errors import ModelNotFoundError
from potluck.core.views import ModelView


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/models")

    @router.get("")
    async def models() -> Response:
        """The models in any member's store."""
        by_name = {view.name: _model(view) for view in backend.models()}
        ends = {"first_id": next(iter(by_name), None), "last_id": next(reversed(by_name), None)}
        page = {"object": "list", "data": list(by_name.values()), "has_more": False}
        return json_response(page | ends)

    @router.get("/{name:path}")
    async def model(name: str) -> Response:
        """One model in any member's store."""
        for view in backend.models():
            if view.name == plain_name(name):
                return json_response(_model(view))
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
