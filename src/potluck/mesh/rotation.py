"""Changing the cluster's secret, and taking the members that stay along.

- The new secret goes only to the members that were named, each sealed for that member's own key.
- Each node saves it before it acts on it, so a crash at any point ends in one secret or the other.
- Each then closes all its connections and starts anew, so none made under the old secret lasts.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct

from potluck.core.errors import BusyError, InvalidRequestError, PotluckError, UnavailableError
from potluck.mesh import lineage, sealing
from potluck.mesh.identity import Identity, load_identity

_ASK_S = 10.0
_RETURN_S = 30.0
_REPLY_S = 0.2  # For our answer to get on its way before we hang up.
_log = logging.getLogger(__name__)


class _Handover(Struct, frozen=True):
    secret: str
    staying: frozenset[str]


class _Mesh(Protocol):
    def serve(self, method: str, handler: Callable[[str, bytes], bytes]) -> None: ...

    def request(self, peer: str, method: str, payload: bytes, timeout_s: float) -> bytes: ...

    def peers(self) -> Mapping[str, object]: ...

    def narrow(self, staying: Collection[str]) -> None: ...

    def reconnect(self, secret: str, staying: Collection[str]) -> None: ...


class Rotation:
    def __init__(self, mesh: _Mesh, identity: Identity, home: Path) -> None:
        self._mesh = mesh
        self._identity = identity
        self._home = home
        self._turn = threading.Lock()
        mesh.serve("public-key", lambda *_: sealing.public_key(identity.key))
        mesh.serve("new-secret", self._follow)

    def lead(self, keep: Collection[str]) -> dict[str, str]:
        """Blocks. Gives, for each member to keep that didn't come along, the reason."""
        others = set(keep) - {self._identity.node_id}
        handover = _Handover(
            lineage.successor(self._identity.secret), frozenset({*others, self._identity.node_id})
        )
        self._adopt(handover)
        try:
            with ThreadPoolExecutor(32) as pool:
                told = {peer: pool.submit(self._tell, peer, handover) for peer in others}
        finally:
            self._reconnect(handover)
        failed = {peer: why for peer, telling in told.items() if (why := telling.result())}
        deadline = time.monotonic() + _RETURN_S
        while others - failed.keys() - self._mesh.peers().keys() and time.monotonic() < deadline:
            time.sleep(0.05)
        late = "It has the new secret, but hasn't connected again yet."
        return {peer: failed.get(peer, late) for peer in others - self._mesh.peers().keys()}

    def _tell(self, peer: str, handover: _Handover) -> str | None:
        try:
            public = self._mesh.request(peer, "public-key", b"", _ASK_S)
            if sealing.id_of(public) != peer:
                raise UnavailableError("What answered for it doesn't have its key.")
            sealed = sealing.seal(msgspec.msgpack.encode(handover), public)
            self._mesh.request(peer, "new-secret", sealed, _ASK_S)
        except (PotluckError, ValueError) as error:
            return str(error)
        return None

    def _follow(self, _sender: str, sealed: bytes) -> bytes:
        try:
            message = sealing.unseal(sealed, self._identity.key)
            handover = msgspec.msgpack.decode(message, type=_Handover)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise InvalidRequestError("It couldn't read the new secret.") from None
        self._adopt(handover)
        later = threading.Timer(_REPLY_S, self._reconnect, [handover])
        later.daemon = True
        later.start()
        return b""

    def _adopt(self, handover: _Handover) -> None:
        """Takes the turn, which `_reconnect` gives back."""
        if not self._turn.acquire(blocking=False):
            raise BusyError("The secret is being changed already. Wait for that to end.")
        try:
            if not lineage.replaces(handover.secret, self._identity.secret):
                raise InvalidRequestError("The new secret doesn't follow from the present one.")
            self._identity = load_identity(self._home, handover.secret)
        except BaseException:
            self._turn.release()
            raise
        self._mesh.narrow(handover.staying)
        _log.info("The cluster's secret has changed")

    def _reconnect(self, handover: _Handover) -> None:
        try:
            self._mesh.reconnect(handover.secret, handover.staying)
        finally:
            self._turn.release()
