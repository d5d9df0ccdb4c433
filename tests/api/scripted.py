"""The real HTTP application over a node that answers from a script.

It gives what no small model gives on demand: reasoning, parallel calls, stalls and late faults.
"""

import asyncio
import socket
import struct
import threading
from contextlib import contextmanager

import anthropic
import httpx
import ollama
import openai
import uvicorn

from potluck.api.app import make_app
from potluck.api.auth import AccessPolicy
from potluck.core.aliases import Alias, Parameters
from potluck.core.requests import (
    Begun,
    CallArguments,
    CallBegun,
    Done,
    Embeddings,
    Logprob,
    Reasoning,
    Text,
    Usage,
)

KEY = "open-sesame"
STALL = object()
USAGE = Usage(prompt_tokens=10, cached_tokens=4, completion_tokens=7, reasoning_tokens=2)
TOP_LOGPROB = Logprob(b"\xc3", float("-inf"))
HELLO = [
    Begun(10),
    Text("Hé", (Logprob("Hé".encode(), -0.5, (TOP_LOGPROB,)),)),
    Text("llo", (Logprob(b"llo", -0.25),)),
    Done("stop", USAGE),
]
CALLS = [
    Begun(10),
    Reasoning("Two "),
    Reasoning("cities."),
    Text("Looking."),
    CallBegun("one", "weather"),
    CallArguments('{"city": '),
    CallArguments('"Oslo"}'),
    CallBegun("two", "weather"),
    CallArguments('{"city": "Lima"}'),
    Done("tool_calls", USAGE),
]
CUT_CALL = [*CALLS[:6], Done("length", USAGE)]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's.", "parameters": CITY}
HI = [{"role": "user", "content": "Hi"}]


class Scripted:
    def __init__(self, url):
        self.script = HELLO
        self.requests = []
        self.open = 0
        self.http = httpx.Client(base_url=url, headers={"x-api-key": KEY}, trust_env=False)
        self.http.headers["authorization"] = f"Bearer {KEY}"
        # Strict, so that every response and event is checked against the clients' own types.
        strict = {"max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, **strict)
        self.anthropic = anthropic.Anthropic(base_url=url, auth_token=KEY, **strict)
        self.ollama = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"})

    @property
    def last(self):
        return self.requests[-1]

    async def embed(self, request):
        self.requests.append(request)
        return Embeddings((struct.pack("<3f", 0.36, 0.48, 0.8),) * len(request.inputs), 5)

    async def prepare(self, *arguments):
        self.requests.append(arguments)

    async def defaults(self, model):
        return Alias(model, model, parameters=Parameters(temperature=0.6, top_p=0.95, top_k=20))

    async def count_tokens(self, request):
        self.requests.append(request)
        return 10

    async def chat(self, request):
        self.requests.append(request)
        self.open += 1
        try:
            for event in self.script:
                await asyncio.sleep(0.2 if event is STALL else 0)
                if isinstance(event, Exception):
                    raise event
                if event is not STALL:
                    yield event
        finally:
            self.open -= 1


@contextmanager
def serving(**policy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        node = Scripted(f"http://127.0.0.1:{listener.getsockname()[1]}")
        config = uvicorn.Config(
            make_app(node, AccessPolicy(KEY, **policy)), log_config=None, lifespan="off", ws="none"
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield node
        finally:
            server.should_exit = True
            thread.join()
