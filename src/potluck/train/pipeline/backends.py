"""Carries a pipeline's tensors between its ranks, as torch's default process group.

By default they go through the nodes, over the encrypted mesh. gloo and NCCL open sockets of their
own, and use the mesh only to find each other. With any of them, a wait ends when a rank is gone.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError
from potluck.core.training import Backend
from potluck.jobs.channel import Gone, Interrupted
from potluck.train.pipeline import POLL_S, Peers

_TIMEOUT = timedelta(days=1)  # The nodes report a rank that is gone, so a slow one is waited for.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_FAILURE_REPORT_S = 15.0  # After a socket breaks, the node has this long to say who died.
_UNUSED_TAG = 1

# This back end is whatever its options build, since torch's gloo takes no address to listen on.
dist.Backend.register_backend("potluck", lambda _, make: make(), extended_api=True, devices=["cpu"])


class _MeshGroup(dist.ProcessGroup):
    """A process group over the mesh, which can only send and receive.

    Receives with one source and tag are filled in the order in which they are awaited.
    """

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers.rank, peers.count)  # type: ignore[call-arg]
        self._peers = peers

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        for tensor in tensors:
            self._peers.send_tensor(rank, f"tag-{tag}", tensor)
        return _Work(None)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> dist.Work:
        @torch.no_grad()
        def receive() -> None:
            for tensor in tensors:
                tensor.copy_(self._peers.receive_tensor(rank, f"tag-{tag}").view_as(tensor))

        return _Work(receive)


class _Work(dist.Work):
    """A send that is already done, or a receive that happens when it is awaited."""

    def __init__(self, finish: Callable[[], None] | None) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True


class _RendezvousStore(Store):
    """Lets gloo's and NCCL's ranks find each other, with no port of its own.

    Every rank has a copy. A key is written once, by one rank, which sends it to the others.
    """

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value
        for other in self._peers.others:
            self._peers.send(other, "store", msgspec.msgpack.encode({key: self._values[key]}))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Ignores the timeout, since another rank may take long to load."""
        while not self.check(keys):
            body = self._peers.receive(None, "store")
            self._values |= msgspec.msgpack.decode(body, type=dict[str, bytes])


class Connection:
    """A process group, which lasts as long as the process. The mesh's waits notice failures."""

    device = torch.device("cpu")  # The tensors that it carries must be here.

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._store = _RendezvousStore(peers)  # torch keeps only its C++ half alive.

    def open(self) -> None:
        self._start("potluck", lambda: _MeshGroup(self._peers))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps each use of the group, so that a failure is raised with its own type."""
        try:
            yield
        except RuntimeError as error:
            # The schedule wraps whatever a stage's forward or backward raises.
            if isinstance(error.__cause__, PotluckError | Interrupted | torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise

    def _start(self, backend: str, options: Callable[[], Any] | None) -> None:
        rank, size, store = self._peers.rank, self._peers.count, self._store
        dist.init_process_group(
            backend, rank=rank, world_size=size, store=store, timeout=_TIMEOUT, pg_options=options
        )


class _DirectConnection(Connection):
    """A process group with sockets of its own.

    Its waits are outside Python, so a thread aborts them on an interrupt or when a rank is gone.
    """

    name: Backend

    def _abort(self) -> None:
        raise NotImplementedError

    @contextmanager
    def watched(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), daemon=True)
        watcher.start()
        try:
            with super().watched():
                yield
        except RuntimeError as error:
            if error.__cause__ is not None:  # The error came from the model, and not from a socket.
                raise
            for _ in range(round(_FAILURE_REPORT_S / POLL_S)):
                self._peers.check(POLL_S)
            raise UnavailableError(
                f"{self.name} failed on {self._peers.channel.node}: {error}. "
                "Let the nodes reach each other on any TCP port, or leave out --backend."
            ) from error
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event) -> None:
        try:
            while not done.wait(POLL_S):
                self._peers.check()
        except (Gone, Interrupted):
            self._abort()


class _Gloo(_DirectConnection):
    """gloo over TCP, listening only on the node's own address."""

    name = "gloo"

    def open(self) -> None:
        gloo: Any = dist.ProcessGroupGloo
        peers, options = self._peers, gloo._Options()
        options._timeout = _CONNECT_TIMEOUT

        def make() -> Any:
            options._devices = [gloo.create_device(hostname=peers.channel.host)]
            group = gloo(self._store, peers.rank, peers.count, options)
            group._set_default_timeout(_TIMEOUT)
            return group

        with self.watched():
            self._start("potluck", make)

    def _abort(self) -> None:
        # gloo can't cancel a wait, but when one times out it closes every connection.
        for other in self._peers.others if dist.is_initialized() else ():
            with suppress(RuntimeError):
                if work := dist.irecv(torch.empty(1), other, tag=_UNUSED_TAG):
                    work.wait(timedelta(milliseconds=1))


class _Nccl(_DirectConnection):
    """NCCL between CUDA devices, on the network interface that has the node's address."""

    name = "nccl"

    def open(self) -> None:
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address == self._peers.channel.host for found in addresses):
                os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
        torch.cuda.set_device(self.device)
        self._start("nccl", None)

    def _abort(self) -> None:
        if dist.group.WORLD is not None:
            dist.group.WORLD.abort()


def connect(backend: Backend, peers: Peers, device: torch.device) -> Connection:
    """Opens the process group. `device` is the one that this rank computes on."""
    connection = {"mesh": Connection, "gloo": _Gloo, "nccl": _Nccl}[backend](peers)
    if backend == "nccl":
        if device.type != "cuda" or not dist.is_nccl_available():
            raise InvalidRequestError(
                f"NCCL needs CUDA on Linux, and {peers.channel.node} trains on {device.type}. "
                "Leave out --backend, or use --backend gloo."
            )
        connection.device = device
    connection.open()
    return connection
