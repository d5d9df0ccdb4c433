"""Keeps this machine awake while it works, and wakes the members that a model needs."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import permutations

from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster
from potluck.control.model_manager import ModelManager
from potluck.control.model_names import ModelNames
from potluck.control.state_sync import StateSync
from potluck.core.errors import DoesNotFitError, UnavailableError
from potluck.mesh import wake
from potluck.mesh.mesh import Mesh
from potluck.threads import BACKGROUND, in_thread

_CHECK_EVERY_S = 1.0
# Once nothing holds it, a machine that nobody touches may sleep at once, between an agent's turns.
_AWAKE_AFTER_REQUEST_S = 60.0
_RESEND_S = 2.0  # A broadcast may be lost, above all on Wi-Fi.
_WAIT_AGAIN_S = 300.0  # A member that didn't wake holds up requests only this often.

log = logging.getLogger(__name__)


class KeepAwake:
    """Stops the system from sleeping for idleness. The screen and the lid work as usual."""

    def __init__(self, needed: Callable[[float], bool]) -> None:
        """`needed` says whether the node has work, or has served within that many seconds."""
        self._needed = needed
        self._open = 0
        self._closed_at = -math.inf
        self._has_failed = False

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Surrounds what a client asks of this node, which may hold none of the layers."""
        self._open += 1
        try:
            yield
        finally:
            self._open, self._closed_at = self._open - 1, time.monotonic()

    async def run(self) -> None:
        """Runs for as long as the node does."""
        while True:
            await self._until(busy=True)
            release = threading.Event()
            BACKGROUND.post(partial(self._hold, release))
            try:
                await self._until(busy=False)
            finally:
                release.set()

    async def _until(self, *, busy: bool) -> None:
        while busy != (
            self._open > 0
            or time.monotonic() - self._closed_at < _AWAKE_AFTER_REQUEST_S
            or self._needed(_AWAKE_AFTER_REQUEST_S)
        ):
            await asyncio.sleep(_CHECK_EVERY_S)

    def _hold(self, release: threading.Event) -> None:
        """wakepy blocks, and has to be entered and left by one thread."""
        from wakepy import keep  # Commands import the node's modules too, and never need it.

        # It raises RuntimeError on leaving if the desktop's session has ended meanwhile.
        with contextlib.suppress(RuntimeError), keep.running(on_fail="pass") as mode:
            if not (mode.active or self._has_failed):
                self._has_failed = True
                log.info("No desktop session can keep this machine awake. Turn any sleep off.")
            release.wait()


def has_work(cluster: Cluster, node: str, within_s: float) -> bool:
    """Whether it is in a ring that loads or has lately served, or has layers that one fetches."""
    stored = {holding.model.key for holding in cluster.members[node].holdings}
    return capacity.is_in_use(cluster, node, within_s) or any(
        deployment.model.key in stored and health.state_of(cluster, placement) == "loading"
        for deployment, placement in cluster.placements()
    )


class Waker:
    """Wakes absent members for a model, if their owners gave `--allow-wake`.

    A model that runs wakes only the members that left with its layers, and nothing waits for them.
    One that doesn't run also wakes those that store it, and is placed once they have come.
    """

    def __init__(
        self, mesh: Mesh, sync: StateSync, names: ModelNames, models: ModelManager, wait_s: float
    ) -> None:
        self._mesh = mesh
        self._sync = sync
        self._names = names
        self._models = models
        self._wait_s = wait_s
        self._deadlines: dict[str, float] = {}  # For each member that was woken and hasn't come.
        sync.watchers.append(self._follow)

    @contextlib.asynccontextmanager
    async def waking(self, model: str) -> AsyncIterator[None]:
        """Surrounds a request or a load, and adds to its error who was woken in vain."""
        woken = await self._wake(model)
        try:
            yield
        except (DoesNotFitError, UnavailableError) as error:
            if missing := [name for id, name in woken.items() if id not in self._cluster.members]:
                raise type(error)(
                    f"{error}\nWake-on-LAN was sent to {', '.join(missing)}, with no answer. Check "
                    "that it is on in the firmware and the network card's settings there."
                ) from None
            raise

    @property
    def _cluster(self) -> Cluster:
        return self._sync.cluster

    async def _wake(self, model: str) -> dict[str, str]:
        """Gives the names of the members that it has waited for, by id."""
        if not (asleep := self._sync.roster.wakeable(self._cluster, time.time())):
            return {}
        deployment = self._models.running_as(model)
        keys = {key for _, key in self._names.absent_copies(model)}
        keys |= {deployment.model.key} if deployment else set()
        runs = bool(deployment and health.alive(self._cluster, deployment))
        asleep = {id: known for id, known in asleep.items() if known.has(keys, in_ring=runs)}
        cards = {card for known in asleep.values() for card in known.cards}
        if not cards:
            return {}
        send = partial(wake.wake, self._mesh.bind, cards)
        if runs:
            BACKGROUND.post(send)
            return {}
        sent = await in_thread(send)
        woken = {id: known.name for id, known in asleep.items() if sent.intersection(known.cards)}
        now = time.monotonic()
        for id in woken:
            if now > self._deadlines.get(id, -math.inf) + _WAIT_AGAIN_S:
                self._deadlines[id] = now + self._wait_s
                log.info("Waking %s for %s.", woken[id], model)
        deadlines = {id: self._deadlines[id] for id in woken}
        resend_at = now + _RESEND_S
        while not self._are_linked([id for id in woken if now < deadlines[id]]):
            await self._sync.wait_for_change(timeout_s=_CHECK_EVERY_S)
            if (now := time.monotonic()) >= resend_at:
                BACKGROUND.post(send)
                resend_at = now + _RESEND_S
        return woken

    def _are_linked(self, ids: list[str]) -> bool:
        """The planner uses a member only once its links are reported from both ends."""
        return capacity.links(self._cluster).keys() >= set(permutations([self._mesh.id, *ids], 2))

    def _follow(self, cluster: Cluster) -> None:
        self._deadlines = {
            id: at for id, at in self._deadlines.items() if id not in cluster.members
        }
