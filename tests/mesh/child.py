"""A mesh in a process of its own. It takes one JSON command a line, and answers each."""

import json
import sys
import threading
import time
from pathlib import Path

import msgspec

from potluck.core.protocol import Method
from potluck.mesh.identity import load_identity
from potluck.mesh.mesh import Mesh
from potluck.mesh.runtime import MeshSettings


def main():
    home, secret, settings = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    mesh = Mesh(load_identity(home, secret), msgspec.json.decode(settings, type=MeshSettings), home)
    numbers, changes = [], []
    stop = threading.Event()
    sent = [0]

    def count_to(peer):
        while not stop.wait(0.005):
            mesh.send(peer, "number", sent[0].to_bytes(4) + bytes(2000))
            sent[0] += 1

    counter = None

    def start_counting(peer):
        nonlocal counter
        counter = threading.Thread(target=count_to, args=(peer,), daemon=True)
        counter.start()

    def stop_counting():
        stop.set()
        counter.join()
        return sent[0]

    mesh.on("number", lambda _, payload: numbers.append(int.from_bytes(payload[:4])))
    mesh.on("echo", lambda sender, payload: mesh.send(sender, "echoed", payload))
    mesh.serve_blocking(Method("echo", bytes, bytes, 30), lambda payload: payload)
    mesh.serve_blocking(Method("hang", bytes, bytes, 30), lambda *_: time.sleep(3600))
    mesh.on_peers(lambda: changes.append(sorted(mesh.peers())))
    mesh.start()
    commands = {
        "hello": lambda: [mesh.id, mesh.addresses()],
        "peers": mesh.peers,
        "diagnosis": mesh.diagnosis,
        "advice": lambda: mesh.diagnosis().advice(),
        "changes": lambda: changes,
        "numbers": lambda: numbers,
        "start_counting": start_counting,
        "stop_counting": stop_counting,
        "echo": lambda peer, bulk: len(
            mesh.call(peer, Method("echo", bytes, bytes, 30, bulk), bytes(300_000)).result()
        ),
    }
    for line in sys.stdin:  # At the end of input it exits without closing the mesh.
        name, *args = json.loads(line)
        print(msgspec.json.encode(commands[name](*args)).decode(), flush=True)


if __name__ == "__main__":
    main()
