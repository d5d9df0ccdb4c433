"""A large response leads to memory being given back, as a large request does."""

import asyncio
from collections import defaultdict
from threading import get_ident

from potluck.api import bodies


def test_a_small_request_with_a_large_response_counts_as_large(monkeypatch):
    noted, sent = defaultdict(list), []  # By thread, since other tests' servers may still run.
    monkeypatch.setattr(bodies, "note_request_size", lambda size: noted[get_ident()].append(size))

    async def app(scope, receive, send):
        await receive()
        for _ in range(3):
            await send({"type": "http.response.body", "body": bytes(1000)})

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def send(message):
        sent.append(message)

    asyncio.run(bodies.BodyMemoryLimit(app)({"type": "http"}, receive, send))
    assert noted[get_ident()] == [2, 3000]
    assert len(sent) == 3
