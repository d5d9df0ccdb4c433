"""Declaring a route: reading its body, sending its result, and its types for /openapi.json."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from potluck.api.bodies import hold_of, read_body
from potluck.api.middleware import stats_of
from potluck.api.pictures import PictureBody
from potluck.api.streams import LINES, Json, json_response, while_connected

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])


class Routes:
    """Routes under one prefix.

    A handler takes any of `body`, which is read as its annotation says, `stats`, `http` and the
    path's parameters. It gives a Response, or a value of its annotated type to send as JSON.
    """

    def __init__(self, prefix: str = "") -> None:
        self.router = APIRouter(prefix=prefix)

    def add(
        self,
        line: str,
        *,
        cancels: bool = False,
        lines: object = None,
        events: bool = False,
        response: object = None,
        **options: Any,
    ) -> Callable[[Handler], Handler]:
        """`line` is a method and a path. With `cancels`, the work ends if the client hangs up.

        `lines` is the type of each line of a streamed response, `events` says that the route can
        send server-sent events, and `response` is the type of the JSON in a Response.
        """

        def register(handler: Handler) -> Handler:
            types = inspect.get_annotations(handler)
            returned = None if types["return"] is Response else types["return"]

            async def endpoint(http: Request) -> Response:
                given = {"http": http, "stats": stats_of(http.scope), **http.path_params}
                if "body" in types:
                    given["body"] = await read_body(http, types["body"])

                async def work() -> object:
                    if isinstance(body := given.get("body"), PictureBody):
                        allow_urls = http.app.state.allow_picture_urls
                        await body.load_pictures(hold_of(http.scope), allow_urls=allow_urls)
                    return await handler(**{name: given[name] for name in types if name in given})

                result = await (while_connected(http.receive, work()) if cancels else work())
                return result if isinstance(result, Response) else json_response(result)

            responses = {
                LINES: lines,
                "application/json": response or returned or (None if lines else Json),
                "text/event-stream": Any if events else None,
            }
            extra = {
                "body": types.get("body"),
                "responses": {k: v for k, v in responses.items() if v},
            }
            method, _, path = line.partition(" ")
            options.setdefault("name", handler.__name__)
            options.update(description=inspect.getdoc(handler), openapi_extra=extra)
            self.router.add_api_route(path, endpoint, methods=[method], **options)
            return handler

        return register
