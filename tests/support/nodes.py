"""Real `potluck up` processes, on loopback or on the hosts of a `network.Network`."""

import contextlib
import math
import os
import secrets
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import platformdirs
import psutil

from potluck.core.memory import HELPER_BYTES, NODE_BYTES
from potluck.core.units import MIB
from potluck.engine.layout import shape_of
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header

POTLUCK = [sys.executable, "-m", "potluck"]
LOG_TAIL_CHARS = 6000
SHARED_CACHE = platformdirs.user_cache_path("potluck-tests") / "probes"
# A port is free for a while before its node takes it, so pytest's workers use separate ranges.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(12000 + _WORKER, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
# No test lists the developer's models or reaches Ollama's registry. Nothing listens on port 1.
ISOLATION = {"POTLUCK_NO_SCAN": "1", "POTLUCK_OLLAMA_REGISTRY": "http://127.0.0.1:1"}
ISOLATION["DBUS_SESSION_BUS_ADDRESS"] = "disabled:"  # Nor does one ask the desktop to stay awake.


def without_settings():
    """This process's variables, without the developer's own settings of Potluck."""
    return {k: v for k, v in os.environ.items() if not k.startswith("POTLUCK_")} | ISOLATION


def cap_with(room_mib, *models):
    """The `--memory` that leaves this much for weights, caches and buffers, or for workers.

    It adds the node's own processes, and a head's process for each of these GGUF files.
    """
    headers = (read_header(Folder(path.parent), path.name)[0] for path in map(Path, models))
    processes = sum(shape_of(header).head_process_bytes for header in headers)
    return f"{room_mib + math.ceil((NODE_BYTES + HELPER_BYTES + processes) / MIB)}M"


def pinned(argv, cores):
    if cores is None:
        return list(argv)
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *argv]


class Node:
    """One `potluck up` process, with its home, its log and an HTTP client for it."""

    def __init__(self, name, folder, host, port, mesh_port, argv, env):
        self.name = name
        self.home = folder / "home"
        self.log_path = folder / "log.txt"
        self.host = host
        self.port = port
        self.mesh_port = mesh_port
        self.url = f"http://127.0.0.1:{port}"
        self.argv = argv  # Change these two to restart with other settings.
        self.env = {"POTLUCK_HOME": str(self.home), **env}
        self.http = httpx.Client(
            base_url=self.url,
            transport=host.transport() if host else None,
            timeout=httpx.Timeout(240, connect=5),
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # Spares loading certificates.
            trust_env=False,
        )
        self._orphans = []
        self.home.mkdir(parents=True, exist_ok=True)
        self._spawn()

    @property
    def mesh_address(self):
        return f"{self.host.address if self.host else '127.0.0.1'}:{self.mesh_port}"

    def log(self):
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def cli(self, *args, input=None, timeout=240):
        """Runs a client command against this node, with its output captured as text."""
        return subprocess.run(
            self._on_host([*POTLUCK, *map(str, args)]),
            env=self.client_environment(),
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )

    def client_environment(self):
        return self._environment() | {"POTLUCK_URL": self.url}

    def children(self):
        """Every descendant, as a `psutil.Process`."""
        try:
            return psutil.Process(self.process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def stop(self):
        """Asks the node to end, and kills it if it won't. Returns its exit status."""
        if self.expected:
            self._signal(self.process.terminate)
        try:
            return self.process.wait(15)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self):
        """Kills the node alone, as a crash would: its children have to notice by themselves."""
        self._signal(self.process.kill)
        return self.process.wait()

    def restart(self):
        """Starts again with the same home and ports, without waiting for it to serve."""
        self.stop()
        self._spawn()

    def _signal(self, send):
        if self.process.poll() is None:
            self._orphans += self.children()
            send()
        self.expected = False

    def _spawn(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._on_host(self.argv),
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.expected = True  # It is expected to be running.

    def _close(self):
        """False if it was running, and had to be killed."""
        try:
            self.process.wait(90)
        except subprocess.TimeoutExpired:
            stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
            self.kill()
        else:
            stopped = True
        self.http.close()
        for orphan in self._orphans:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
        return stopped

    def _on_host(self, argv):
        return self.host.wrap(argv) if self.host else argv

    def _environment(self):
        inherited = without_settings()
        return {k: str(v) for k, v in (inherited | self.env).items() if v is not None}


class Nodes:
    """One cluster. `cache` holds probes and layouts. By default all share one, to be quick."""

    def __init__(self, root, cache=None):
        self.root = Path(root)
        self.cache = cache or SHARED_CACHE
        self.secret = secrets.token_hex(32)
        self.all = []
        self._ports = set()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for node in self.all:
            node._signal(node.process.terminate)
        hung = [node.name for node in self.all if not node._close()]
        # pytest shows captured output only for a failure, which a fixture's `with` doesn't see.
        if error_type is not None or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.logs(), file=sys.stderr)
        assert not hung or error_type, f"{hung} didn't stop on SIGTERM."

    def start(
        self,
        name,
        memory=None,
        threads=1,
        host=None,
        cores=None,
        env=None,
        flags=(),
        discovery=False,
        peers=None,
        potluck=POTLUCK,
    ):
        """Starts a node without waiting for it. None in `env` unsets a variable.

        It is told of `peers`: by default the earlier nodes, or none with `discovery`.
        """
        assert host or not discovery, "Discovery would reach the machine's own network."
        port, mesh_port = self._free_port(), self._free_port()
        argv = [*potluck, "up", "--name", name, "--port", port, "--mesh-port", mesh_port]
        if not discovery:
            argv += ["--bind", host.address if host else "127.0.0.1", "--no-discovery"]
        if peers is None:
            peers = [] if discovery else self.all
        for peer in peers:
            argv += ["--peer", peer.mesh_address]
        for flag, value in (("--memory", memory), ("--threads", threads)):
            if value is not None:
                argv += [flag, value]
        argv = pinned([str(word) for word in (*argv, *flags)], cores)
        usual = {"POTLUCK_SECRET": self.secret, "POTLUCK_CACHE": self.cache, "POTLUCK_DRAIN": 0}
        node = Node(name, self.root / name, host, port, mesh_port, argv, usual | (env or {}))
        self.all.append(node)
        return node

    def wait_ready(self, nodes=None, timeout_s=120):
        """Waits until each node (by default, each not stopped) serves and lists all of them."""
        nodes = [node for node in self.all if node.expected] if nodes is None else nodes
        names = {node.name for node in nodes}
        deadline = time.monotonic() + timeout_s
        for node in nodes:
            while missing := names - _listed_by(node):
                for other in nodes:
                    if (status := other.process.poll()) is not None:
                        raise RuntimeError(f"{other.name} exited with {status}.\n{self.logs()}")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{node.name} never listed {missing}.\n{self.logs()}")
                time.sleep(0.1)

    def logs(self):
        return "\n".join(
            f"--- {node.name} ---\n{node.log()[-LOG_TAIL_CHARS:]}" for node in self.all
        )

    def _free_port(self):
        """Below the ports given to outgoing connections, which could take one before the node."""
        for _ in range(100):
            port = secrets.choice(_PORTS)
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", port))
                if port not in self._ports:
                    self._ports.add(port)
                    return port
        raise RuntimeError("Found no free port.")


def _listed_by(node):
    try:
        node.http.get("/health", timeout=5).raise_for_status()
        cluster = node.http.get("/v1/cluster", timeout=5).raise_for_status().json()
    except httpx.HTTPError:
        return set()
    return {member["name"] for member in cluster["nodes"]}
