"""A large response leads to memory being given back, as a large request does."""

import asyncio

from potluck.api import bodies


def test_a_small_request_with_a_large_response_counts_as_large(monkeypatch):
    noted, sent = [], []
    monkeypatch.setattr(bodies, "note_request_size", noted.append)

    async def app(scope, receive, send):
        await receive()
        for _ in range(3):
            await send({"type": "http.response.body", "body": bytes(1000)})

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def send(message):
        sent.append(message)

    asyncio.run(bodies.BodyMemoryLimit(app)({"type": "http"}, receive, send))
    assert noted == [2, 3000]
    assert len(sent) == 3
