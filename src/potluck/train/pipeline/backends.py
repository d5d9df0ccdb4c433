"""torch's default process group, over the mesh or over sockets of gloo's or NCCL's own."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError
from potluck.core.training import Backend
from potluck.jobs.channel import Gone, Interrupted
from potluck.train.pipeline.mesh_group import MeshGroup
from potluck.train.pipeline.peers import LOOK_S, Peers
from potluck.train.pipeline.rendezvous import PostStore

CPU = torch.device("cpu")
PATIENCE = timedelta(days=1)  # The nodes tell when a seat is gone, so a slow one is waited for.
CONNECT = timedelta(seconds=60)
VERDICT_S = 15.0  # From a broken socket to the node's word on who died.
_UNUSED_TAG = 1

# A back end that is whatever its options make. gloo's own takes no address to listen on.
dist.Backend.register_backend("potluck", lambda _, make: make(), extended_api=True, devices=["cpu"])


class Connection:
    """Over the mesh, where every wait ends by itself once the group's work is over."""

    device = CPU  # Where the tensors that it carries must be.

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._store = PostStore(peers)  # torch keeps only its C++ half alive.

    def open(self) -> None:
        self._start("potluck", lambda: MeshGroup(self._peers))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around each use of the group, so that a failure is raised as what it is."""
        try:
            yield
        except RuntimeError as error:
            # The schedule wraps whatever a stage's forward or backward raises.
            if isinstance(error.__cause__, PotluckError | Interrupted | torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _start(self, backend: str, options: Callable[[], Any] | None) -> None:
        dist.init_process_group(
            backend,
            rank=self._peers.rank,
            world_size=self._peers.count,
            store=self._store,
            timeout=PATIENCE,
            pg_options=options,
        )


class _Direct(Connection):
    """Its waits are outside Python, so a thread breaks them once the group's work is over."""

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
            if error.__cause__ is not None:  # From the model, not from a socket.
                raise
            for _ in range(round(VERDICT_S / LOOK_S)):
                self._peers.check(LOOK_S)
            raise UnavailableError(
                f"{self.name} failed on {self._peers.post.node}: {error}. "
                "Let the nodes reach each other on any TCP port, or leave out --backend."
            ) from error
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event) -> None:
        try:
            while not done.wait(LOOK_S):
                self._peers.check()
        except (Gone, Interrupted):
            self._abort()


class _Gloo(_Direct):
    name = "gloo"

    def open(self) -> None:
        gloo: Any = dist.ProcessGroupGloo
        peers, options = self._peers, gloo._Options()
        options._timeout = CONNECT

        def make() -> Any:
            options._devices = [gloo.create_device(hostname=peers.post.host)]
            group = gloo(self._store, peers.rank, peers.count, options)
            group._set_default_timeout(PATIENCE)
            return group

        with self.watched():
            self._start("potluck", make)

    def _abort(self) -> None:
        # gloo can't cancel a wait, but when one times out it closes every connection.
        for other in self._peers.others if dist.is_initialized() else ():
            with suppress(RuntimeError):
                if work := dist.irecv(torch.empty(1), other, tag=_UNUSED_TAG):
                    work.wait(timedelta(milliseconds=1))


class _Nccl(_Direct):
    name = "nccl"

    def open(self) -> None:
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address == self._peers.post.host for found in addresses):
                os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
        torch.cuda.set_device(self.device)
        self._start("nccl", None)

    def _abort(self) -> None:
        if dist.group.WORLD is not None:
            dist.group.WORLD.abort()


def connect(backend: Backend, peers: Peers, device: torch.device) -> Connection:
    """`device` is the one that the seat computes on."""
    connection = {"mesh": Connection, "gloo": _Gloo, "nccl": _Nccl}[backend](peers)
    if backend == "nccl":
        if device.type != "cuda" or not dist.is_nccl_available():
            raise InvalidRequestError(
                f"NCCL needs CUDA on Linux, and {peers.post.node} trains on {device.type}. "
                "Leave out --backend, or use --backend gloo."
            )
        connection.device = device
    connection.open()
    return connection
