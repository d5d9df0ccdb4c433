"""Rendering prompts in child processes, so that no template or schema can stall a node."""

import asyncio
import contextlib
import json
from weakref import WeakValueDictionary

import msgspec

from potluck.chat.protocol import MAX_CPU_S, MAX_MEMORY_BYTES, Prompt, RenderRequest
from potluck.core.errors import BadModelError, Failure, InvalidRequestError, UnavailableError
from potluck.core.requests import ChatRequest
from potluck.core.units import MIB
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.serving import renderer_process
from potluck.threads import on_loop

_MAX_PROCESSES = 4
_MAX_FOR_A_MODEL = 2
_LARGE_CHARS = MIB // 4
_MESSAGE_CHARS = 200  # A message takes as long as this much text.
_WAIT_S = 0.25  # A prompt waits this long for a free process before another is started.
_LIVENESS = Liveness(60, heartbeats=False, memory_bytes=MAX_MEMORY_BYTES, check_s=0.05)


class Renderer:
    """A small pool of renderer processes, each with limits of time and memory.

    One process serves every model, one prompt at a time. Another is started only when a prompt has
    had to wait, and no model can hold them all. Large prompts take turns, so others pass them.
    """

    def __init__(self, cpu_s: float = MAX_CPU_S) -> None:
        self._cpu_s = cpu_s
        self._all = [_Process()]
        self._free: asyncio.Queue[_Process] = asyncio.Queue()
        self._free.put_nowait(self._all[0])
        self._model_limits = WeakValueDictionary[str, asyncio.Semaphore]()
        self._large_limit = asyncio.Semaphore(1)

    async def render(self, model: str, request: RenderRequest) -> Prompt:
        chars = sum(len(m.content) + _MESSAGE_CHARS for m in request.request.messages)
        size_limit = self._large_limit if chars > _LARGE_CHARS else contextlib.nullcontext()
        model_limit = self._model_limits.setdefault(model, asyncio.Semaphore(_MAX_FOR_A_MODEL))
        async with size_limit, model_limit:
            # Python's own JSON carries integers of any size, and half of a surrogate pair.
            body = json.dumps([self._cpu_s, msgspec.to_builtins(request)]).encode()
            process = await self._take()
            try:
                reply = await process.call(body)
                if chars > MIB:  # Only its end gives all that memory back.
                    process.end()
            finally:
                self._give_back(process)
        if isinstance(reply, Exit):
            raise self._error_for(request.request, reply)
        prompt, failure = json.loads(reply)
        if failure:
            raise msgspec.convert(failure, Failure).error()
        return msgspec.convert(prompt, Prompt)

    def stop_idle(self) -> None:
        """Frees the memory of idle processes. The next prompt starts another."""
        for process in self._all:
            if not process.busy:
                process.end()

    async def _take(self) -> "_Process":
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_S):
                    return await self._free.get()
            if len(self._all) < _MAX_PROCESSES:
                self._all.append(_Process())
                return self._all[-1]

    def _give_back(self, process: "_Process") -> None:
        if self._free.empty():
            self._free.put_nowait(process)
        else:
            process.end()
            self._all.remove(process)

    def _error_for(self, request: ChatRequest, how: Exit) -> Exception:
        too_large = f"took over {MAX_MEMORY_BYTES // MIB} MiB of memory"
        if how.status == renderer_process.OUT_OF_TIME:
            problem = f"took over {self._cpu_s:g} s"
        elif how.cause == "memory limit" or how.status == renderer_process.OUT_OF_MEMORY:
            problem = too_large
        elif how.status in renderer_process.OUT_OF_STACK:
            problem = "is nested too deeply"
        elif how.status == renderer_process.ABORTED:
            problem = f"is nested too deeply, or {too_large}"
        else:
            return UnavailableError(f"The process that makes prompts ended ({how}). Ask again.")
        if request.schema is not None or request.tools.choice == "required":
            return InvalidRequestError(
                f"The request's schema, or the model's chat template, {problem}. "
                "Simplify the schema, or use another copy of the model."
            )
        return BadModelError(
            f"The model's chat template {problem}. "
            "Send fewer messages, or use another copy of the model."
        )


class _Process:
    """One renderer process. It is started when it is first needed, and again after it ends."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._replies: asyncio.Queue[bytes | Exit] = asyncio.Queue()
        self.busy = False

    async def call(self, body: bytes) -> bytes | Exit:
        """The reply, or how the process ended."""
        self.busy, reply = True, None
        try:
            if not self._child or not self._child.running:
                loop = asyncio.get_running_loop()
                replies = self._replies = asyncio.Queue[bytes | Exit]()

                def receive(message: bytes | Exit) -> None:
                    on_loop(loop, lambda: replies.put_nowait(message))

                self._child = ChildProcess(renderer_process.__name__, _LIVENESS, receive, receive)
            self._child.send(body)
            reply = await self._replies.get()
            return reply
        finally:
            self.busy = False
            if not isinstance(reply, bytes):
                self.end()

    def end(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None
