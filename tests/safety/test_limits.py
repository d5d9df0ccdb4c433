import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from potluck.api import bodies
from potluck.node import server
from tests.mesh.rig import eventually

HEAD = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
TEXT = st.text('"\\[]{}a', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@pytest.fixture
def http(serve):
    return serve()


@pytest.fixture
def connect(http):
    def connect(data=b""):
        connection = socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60)
        connection.sendall(data)
        return stack.enter_context(connection)

    with ExitStack() as stack:
        yield connect


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def read_to_the_end(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_streams(http, connect):
    assert b" 413 " in connect(HEAD % (b"/body", bodies.MAX_BODY_BYTES + 1)).recv(100)
    assert http.post("/body", content=(b" " * (1 << 20) for _ in range(17))).status_code == 413


def test_nesting_and_containers_are_limited(http):
    def nested(count):
        return http.post("/body", content='{"a":' + "[" * count + "]" * count + "}")

    assert nested(bodies.MAX_DEPTH - 1).status_code == 200
    for count in bodies.MAX_DEPTH, 1 << 20:
        assert "nested more than 128 deep" in nested(count).json()["error"]["message"]
    assert http.post("/body", json={"a": [[]] * bodies.MAX_CONTAINERS}).status_code == 413


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(value=VALUES)
def test_the_quick_count_of_nesting_agrees_with_a_parser(http, monkeypatch, value):
    for limit, status in (depth(value) + 1, 200), (depth(value), 400):
        monkeypatch.setattr(bodies, "MAX_DEPTH", limit)
        assert http.post("/body", content=json.dumps({"a": value})).status_code == status


def test_the_bodies_of_open_requests_are_limited_together(http, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 1500)
    body = {"a": "x" * 1000}
    with http.stream("POST", "/endless/1", json=body):
        assert http.post("/body", json=body).status_code == 429
    eventually(lambda: http.post("/body", json=body).status_code == 200)


def test_idle_connections_give_way_and_busy_ones_do_not(http, connect, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 3)
    silent = [connect(b"GET / HT") for _ in range(3)]
    assert http.get("/").status_code == 200
    read_to_the_end(silent[0])
    for _ in range(3):
        assert b" 200 " in connect(HEAD % (b"/endless/1", 2) + b"{}").recv(100)
    assert b" 503 " in connect().recv(100)


def test_a_slow_client_is_cut_off_and_a_long_answer_is_not(connect, monkeypatch):
    monkeypatch.setattr(server, "CLIENT_TIMEOUT_S", 0.5)
    answer = connect(HEAD % (b"/endless/1", 2) + b"{}")
    deaf = connect(HEAD % (b"/endless/4000000", 2) + b"{}")
    mute = connect()
    for start in b"GET / HTTP/1.1\r\nSlow: ", HEAD % (b"/body", 1 << 20):
        dripping = connect(start)
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                dripping.sendall(b"a")
                time.sleep(0.05)
    read_to_the_end(mute)
    with pytest.raises(ConnectionError):
        eventually(lambda: not deaf.send(b"\n"))
    answer.recv(1 << 20)
    assert answer.recv(1)
