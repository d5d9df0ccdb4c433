"""A ggml RPC server that computes on the CPU: a GPU, as far as libllama can tell.

`python -m tests.support.rpc_server HOST:PORT THREADS` serves until it is killed. The protocol has
no encryption or authentication, so keep it on loopback or in a test's own network namespace.
"""

import ctypes
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from potluck.core.hardware import CPU
from potluck.engine.native.backends import device_handle, started

_StartServer = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p
)


def available():
    """Whether libllama was built with -DGGML_RPC=ON."""
    return bool(started().ggml_backend_reg_by_name(b"RPC"))


def serve(endpoint, threads):
    c = started()
    rpc = c.ggml_backend_reg_by_name(b"RPC")
    if not rpc:
        sys.exit("This libllama has no RPC back end. Build it with CMAKE_ARGS=-DGGML_RPC=ON.")
    start = _StartServer(c.ggml_backend_reg_get_proc_address(rpc, b"ggml_backend_rpc_start_server"))
    start(endpoint.encode(), None, threads, 1, (ctypes.c_void_p * 1)(device_handle(CPU)))
    sys.exit(f"Can't listen on {endpoint}.")


@contextmanager
def running(threads=2):
    """Gives the HOST:PORT of a server on loopback, for POTLUCK_RPC_DEVICES.

    ggml can't forget a device and aborts when one is gone, so use it from processes that end
    before the server does, never from pytest's own.
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    endpoint = f"{address[0]}:{address[1]}"
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.support.rpc_server", endpoint, str(threads)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"POTLUCK_RPC_DEVICES": ""},
        stdout=subprocess.DEVNULL,
    )
    try:
        _await_listening(process, address)
        yield endpoint
    finally:
        process.kill()
        process.wait()


@contextmanager
def faulty(endpoint, sizes):
    """The HOST:PORT of that server with a bad driver: results of these sizes in bytes are zeros."""
    host, port = endpoint.split(":")

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as server:
                threading.Thread(target=self.answer, args=(server,), daemon=True).start()
                while data := self.request.recv(1 << 16):
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

        def answer(self, server):
            with suppress(OSError), server.makefile("rb") as responses:
                while header := responses.read(8):
                    body = responses.read(size := int.from_bytes(header, "little"))
                    self.request.sendall(header + (bytes(size) if size in sizes else body))

    with socketserver.ThreadingTCPServer((host, 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"{host}:{relay.server_address[1]}"
        finally:
            relay.shutdown()


def _await_listening(process, address):
    deadline = time.monotonic() + 60
    while True:
        try:
            socket.create_connection(address, timeout=1).close()
            return
        except OSError:
            assert process.poll() is None, "the RPC server exited"
            assert time.monotonic() < deadline, "the RPC server never listened"
            time.sleep(0.05)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
