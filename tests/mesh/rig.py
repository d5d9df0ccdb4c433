"""Nodes in this process or their own, and a relay to put between them."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from potluck.core.protocol import Method
from potluck.mesh.identity import load_identity
from potluck.mesh.mesh import Mesh
from potluck.mesh.runtime import MeshSettings

SECRET = "correct horse battery staple"
LOCAL = {"bind": "127.0.0.1", "port": 0, "discovery": False, "version": "protocol 1"}


def method(name, timeout_s=30, bulk=False):
    return Method(name, bytes, bytes, timeout_s, bulk)


def request(mesh, peer, name, payload, timeout_s, bulk=False):
    return mesh.call(peer, method(name, timeout_s, bulk), payload).result()


def eventually(condition, timeout_s=40):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.03)
    return result


def joined(*meshes):
    eventually(lambda: all(len(mesh.peers()) == len(meshes) - 1 for mesh in meshes))


def outcomes(mesh):
    return {attempt.address: attempt.outcome for attempt in mesh.diagnosis().attempts}


def closed_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


class Child:
    """Drives child.py, for tests that kill or freeze a peer, or put it in a namespace."""

    def __init__(self, argv):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(argv, text=True, **pipes)
        self.id, self.addresses = self.ask("hello")

    def ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def peers(self):
        return self.ask("peers")

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Relay:
    """Forwards loopback connections to `target`, which may be set later, and keeps the bytes."""

    def __init__(self, target=None):
        self.target = target
        self.seen = bytearray()
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._server]
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def hang_up(self):
        for each in self._sockets[1:]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                host, port = eventually(lambda: self.target).split(":")
                far = socket.create_connection((host, int(port)))
                self._sockets += [near, far]
                for pair in (near, far), (far, near):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Rig:
    """A node's name picks its home, so starting a name again is a restart."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack

    def own(self, thing):
        self._stack.callback(thing.close)
        return thing

    def mesh(self, name, *peers, secret=SECRET, **settings):
        home = self.folder / name
        settings = MeshSettings(name=name, peers=peers, **(LOCAL | settings))
        mesh = self.own(Mesh(load_identity(home, secret), settings, home))
        mesh.serve_blocking(method("echo"), lambda payload: payload)
        mesh.start()
        return mesh

    def child(self, name, *peers, secret=SECRET, host=None, **settings):
        settings = LOCAL | {"name": name, "peers": peers} | settings
        assert host or (settings["bind"] == "127.0.0.1" and not settings["discovery"])
        script = str(Path(__file__).with_name("child.py"))
        argv = [sys.executable, script, str(self.folder / name), secret, json.dumps(settings)]
        return self.own(Child(host.wrap(argv) if host else argv))

    def relay(self, target=None):
        return self.own(Relay(target))
