"""The proxy variables, as people really have them."""

import selectors
import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

from tests.support.libraries import pull


class Socks5(BaseRequestHandler):
    """Connects to loopback, on whichever port is asked for."""

    def handle(self):
        client = self.request
        client.recv(16)
        client.sendall(b"\5\0")
        port = int.from_bytes(client.recv(300)[-2:], "big")
        self.server.ports.add(port)
        client.sendall(b"\5\0\0\1" + bytes(6))
        with (
            socket.create_connection(("127.0.0.1", port)) as hub,
            selectors.DefaultSelector() as both,
        ):
            both.register(client, selectors.EVENT_READ, hub)
            both.register(hub, selectors.EVENT_READ, client)
            while data := (ready := both.select()[0][0]).fileobj.recv(1 << 16):
                ready.data.sendall(data)


@pytest.fixture
def proxy():
    with ThreadingTCPServer(("127.0.0.1", 0), Socks5) as server:
        server.ports, server.daemon_threads = set(), True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("scheme", "exceptions", "is_used"),
    [
        ("socks5", "", True),
        ("socks5h", "localhost,[::1],fd00::/8", True),
        ("socks", "::1, *.local", True),
        ("socks5", "[::1],127.0.0.1", False),
        ("socks4", "localhost,*", False),
        ("socks5", "http://127.0.0.1/", False),
    ],
)
def test_downloads_work(library, originals, proxy, monkeypatch, scheme, exceptions, is_used):
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
    monkeypatch.setenv("NO_PROXY", exceptions)
    assert pull(library, library.resolve("org/gguf")) == originals.tensors["gguf"]
    assert len(proxy.ports) == 2 * is_used
