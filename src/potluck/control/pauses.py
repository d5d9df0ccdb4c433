"""Pausing and resuming devices: this node's own pauses, and asking another member for its."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from potluck.cluster import describe
from potluck.cluster.control_loop import VACATE_S
from potluck.cluster.state import Member
from potluck.cluster.yielding import Signals, YieldPolicy
from potluck.control.members import member_named
from potluck.control.protocol import PAUSE, PauseRequest
from potluck.control.state_sync import StateSync
from potluck.core.errors import InvalidRequestError
from potluck.core.pauses import Pause, describe_pauses
from potluck.core.views import NodeView
from potluck.disk import Record
from potluck.mesh.mesh import Mesh
from potluck.threads import in_thread

PAUSES_VERSION = 1
_EVERY_DEVICE = ""  # A node may start with other devices, as when a game has filled its GPU.
_CHECK_S = 1.0  # A pause ends by the wall clock, which a timer doesn't follow through a sleep.

log = logging.getLogger(__name__)


class Pauses:
    """A node alone decides which of its devices are paused, and tells the others in its report.

    What users asked for is on disk before it takes effect, so it outlasts a restart.
    """

    def __init__(
        self,
        mesh: Mesh,
        sync: StateSync,
        home: Path,
        devices: Collection[str],
        refresh_memory: Callable[[], None],
    ) -> None:
        """`refresh_memory` may block."""
        self._mesh = mesh
        self._sync = sync
        self._devices = devices
        self._refresh_memory = refresh_memory
        self._file = Record(home / "pauses.json", dict[str, Pause], PAUSES_VERSION)
        self._asked: dict[str, Pause] = {}
        self._policy = YieldPolicy(0.0)  # Without `run_yielding`, it gets no signals.
        self._changing = asyncio.Lock()
        self.current: dict[str, Pause] = {}  # By device.
        mesh.serve(PAUSE, self._serve)

    async def restore(self) -> None:
        stored = await in_thread(partial(self._file.read, keep_damaged=True))
        self._asked = stored or {}
        self.current = self._in_force()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_S)
            async with self._changing:
                await self._update()

    async def run_yielding(self, read: Callable[[Member], Signals], quiet_s: float) -> None:
        """Beside `run`. `read` may block. Every device yields, since a game needs the CPU too."""
        self._policy, failed = YieldPolicy(quiet_s), False
        while True:
            try:
                signals = await in_thread(partial(read, self._own))
            except Exception as error:  # A sensor that fails is no reason to end the node.
                signals = Signals()
                if not failed:
                    log.warning("--yield can't read this machine's signals: %r", error)
                failed = True
            async with self._changing:
                self._policy.update(signals, time.monotonic())
                await self._update()
            await asyncio.sleep(_CHECK_S)

    async def pause(self, node: str | None, device: str | None, for_s: float | None) -> NodeView:
        """Returns once the stages there have been ended."""
        by = self._sync.cluster.names()[self._mesh.id]
        return await self._ask(node, PauseRequest(device, by, for_s))

    async def resume(self, node: str | None, device: str | None) -> NodeView:
        return await self._ask(node, PauseRequest(device, None, None))

    async def _ask(self, node: str | None, request: PauseRequest) -> NodeView:
        id = self._mesh.id if node is None else member_named(self._sync.cluster, node)
        report = await self._mesh.ask(id, PAUSE, request)
        if id != self._mesh.id:
            self._sync.receive(report)
        views = describe.nodes(self._sync.cluster.with_member(report))
        return next(view for view in views if view.id == id)

    async def _serve(self, request: PauseRequest) -> Member:
        device = _EVERY_DEVICE if request.device is None else self._named(request.device)
        async with self._changing:
            asked = {} if device == _EVERY_DEVICE else self._by_device()
            asked.pop(device, None)
            if request.by is not None:
                until = None if request.for_s is None else time.time() + request.for_s
                asked[device] = Pause(request.by, until)
            await in_thread(partial(self._file.write, asked))
            self._asked = asked
            if request.by is None:
                self._policy.override()
            await self._update()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * VACATE_S):
                while any(self._own.is_paused(spec.stage) for spec in self._own.hot):
                    await self._sync.wait_for_change(timeout_s=_CHECK_S)
        return self._sync.publish()

    @property
    def _own(self) -> Member:
        return self._sync.cluster.members[self._mesh.id]

    def _named(self, device: str) -> str:
        found = [d for d in self._devices if d.lower() == device.strip().lower()]
        if not found:
            raise InvalidRequestError(
                f"{self._own.name} has no device {device!r}. It has {', '.join(self._devices)}."
            )
        return found[0]

    def _by_device(self) -> dict[str, Pause]:
        """What users have asked for, unless its time is up."""
        asked = {d: p for d, p in self._asked.items() if p.until is None or time.time() < p.until}
        whole = asked.get(_EVERY_DEVICE)
        return dict.fromkeys(self._devices, whole) if whole else asked

    def _in_force(self) -> dict[str, Pause]:
        asked = self._by_device()
        unasked = Pause(reason=cause.value) if (cause := self._policy.cause) else None
        return {d: pause for d in self._devices if (pause := asked.get(d, unasked))}

    async def _update(self) -> None:
        if (pauses := self._in_force()) == self.current:
            return
        if resumed := [device for device in self.current if device not in pauses]:
            await in_thread(self._refresh_memory)  # Other programs may have taken or freed a GPU.
            log.info("Resumed %s.", " and ".join(resumed))
        if pauses:
            log.info("%s", describe_pauses(self._own.name, pauses, self._devices))
        self.current = pauses
        self._sync.publish()
