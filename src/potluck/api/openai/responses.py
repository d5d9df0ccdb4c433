"""The Responses API's routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.openai.responses_output import Output
from potluck.api.openai.responses_request import ResponseBody
from potluck.api.openai.responses_store import Store
from potluck.api.openapi import documented
from potluck.api.streams import COMMENT, EVENTS, Attended, Json, Stream, json_response
from potluck.api.tally import tally_of
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Done


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")
    store = Store()

    @router.post("", openapi_extra=documented(ResponseBody, events=True))
    async def create_response(http: Request) -> Response:
        """Answers a conversation, which may build on an earlier response of this node's."""
        body = await read_body(http, ResponseBody)
        history = body.history(store)
        events = tally_of(http.scope).chat(backend, body.request(history))
        output = Output(body.settings())

        def finish() -> Json:
            response = output.response()
            if body.store:
                store.keep(response, history, output.messages())
            return response

        async def whole() -> Response:
            await output.answer.gather(events)
            return json_response(finish())

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(output.answer.steps(events)) as steps:
                async for step in steps:
                    if isinstance(step, Done):
                        finish()
                    yield output.events(step)

        return Stream(chunks(), EVENTS, COMMENT, output.failure) if body.stream else Attended(whole)

    @router.post("/input_tokens", openapi_extra=documented(ResponseBody))
    async def input_tokens(http: Request) -> Response:
        """Counts a request's tokens."""
        body = await read_body(http, ResponseBody)

        async def count() -> Response:
            tokens = await backend.count_tokens(body.request(body.history(store)))
            return json_response({"object": "response.input_tokens", "input_tokens": tokens})

        return Attended(count)

    @router.get("/{id}")
    async def get_response(id: str, http: Request) -> Response:
        """A response that this node still keeps."""
        if http.query_params.get("stream") == "true":
            raise InvalidRequestError("A stored response can't be streamed. Leave `stream` out.")
        return json_response(store.response(id))

    @router.delete("/{id}")
    async def delete_response(id: str) -> Response:
        """Forgets it. Responses that built on it keep the conversation."""
        store.forget(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    return router
