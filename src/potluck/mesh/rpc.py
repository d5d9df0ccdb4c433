"""Typed requests between members, answered on the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import msgspec

from potluck.mesh.mesh import Mesh
from potluck.threads import in_thread

Q = TypeVar("Q")
A = TypeVar("A")


class Rpc(Generic[Q, A]):
    """Making one serves it here; calling it asks any member, this one included."""

    def __init__(
        self,
        mesh: Mesh,
        method: str,
        types: tuple[type[Q], type[A]],
        handler: Callable[[Q], Coroutine[Any, Any, A]],
        timeout_s: float,
    ) -> None:
        self._mesh = mesh
        self._method = method
        self._answer_type = types[1]
        self._handler = handler
        self._timeout_s = timeout_s
        loop = asyncio.get_running_loop()

        def serve(_sender: str, payload: bytes) -> bytes:
            question = msgspec.msgpack.decode(payload, type=types[0])
            future = asyncio.run_coroutine_threadsafe(handler(question), loop)
            return msgspec.msgpack.encode(future.result(timeout_s))

        mesh.serve(method, serve)

    async def __call__(self, member: str, question: Q) -> A:
        if member == self._mesh.id:
            return await self._handler(question)
        payload = msgspec.msgpack.encode(question)
        reply = await in_thread(
            lambda: self._mesh.request(member, self._method, payload, self._timeout_s)
        )
        return msgspec.msgpack.decode(reply, type=self._answer_type)
