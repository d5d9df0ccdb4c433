"""Changing the cluster's secret, and taking the members that stay along.

- The new secret goes only to the members that were named, each encrypted for that member's own key
  (HPKE, RFC 9180), so a machine in between that knows the old secret learns nothing.
- Each node saves it before it acts on it, so a crash at any point ends in one secret or the other.
- Each then closes all its connections and starts anew, so none made under the old secret lasts.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Struct

from potluck.core.errors import BusyError, InvalidRequestError, PotluckError, UnavailableError
from potluck.core.protocol import Method
from potluck.mesh import identity as lineage
from potluck.mesh.identity import Identity, id_of, load_identity, public_key
from potluck.threads import BACKGROUND

PUBLIC_KEY = Method[None, bytes]("public-key", None, bytes, timeout_s=10)
NEW_SECRET = Method[bytes, None]("new-secret", bytes, None, timeout_s=10)
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_HPKE_INFO = b"potluck new secret"
_RETURN_S = 30.0
_REPLY_S = 0.2  # For our answer to get on its way before we hang up.
Q = TypeVar("Q")
A = TypeVar("A")
_log = logging.getLogger(__name__)


class _Handover(Struct, frozen=True):
    secret: str
    staying: frozenset[str]


class _Mesh(Protocol):
    def serve_blocking(self, method: Method[Q, A], handler: Callable[[Q], A]) -> None: ...
    def call(self, peer: str, method: Method[Q, A], request: Q) -> Future[A]: ...
    def peers(self) -> Mapping[str, object]: ...

    def narrow(self, staying: Collection[str]) -> None: ...

    def reconnect(self, secret: str, staying: Collection[str]) -> None: ...


class Rotation:
    def __init__(self, mesh: _Mesh, identity: Identity, home: Path) -> None:
        self._mesh = mesh
        self._identity = identity
        self._home = home
        self._turn = threading.Lock()
        mesh.serve_blocking(PUBLIC_KEY, lambda _: public_key(identity.key))
        mesh.serve_blocking(NEW_SECRET, self._follow)

    def lead(self, keep: Collection[str]) -> dict[str, str]:
        """Blocks. Gives, for each member to keep that didn't come along, the reason."""
        others = set(keep) - {self._identity.node_id}
        handover = _Handover(
            lineage.next_secret(self._identity.secret), frozenset({*others, self._identity.node_id})
        )
        self._adopt(handover)
        try:
            told = {peer: BACKGROUND.submit(partial(self._tell, peer, handover)) for peer in others}
            failed = {peer: why for peer, telling in told.items() if (why := telling.result())}
        finally:
            self._reconnect(handover)
        deadline = time.monotonic() + _RETURN_S
        while others - failed.keys() - self._mesh.peers().keys() and time.monotonic() < deadline:
            time.sleep(0.05)
        late = "It has the new secret, but hasn't connected again yet."
        return {peer: failed.get(peer, late) for peer in others - self._mesh.peers().keys()}

    def _tell(self, peer: str, handover: _Handover) -> str | None:
        try:
            public = self._mesh.call(peer, PUBLIC_KEY, None).result()
            if id_of(public) != peer:
                raise UnavailableError("What answered for it doesn't have its key.")
            key = X25519PublicKey.from_public_bytes(public)
            encrypted = _HPKE.encrypt(msgspec.msgpack.encode(handover), key, _HPKE_INFO)
            self._mesh.call(peer, NEW_SECRET, encrypted).result()
        except (PotluckError, ValueError) as error:
            return str(error)
        return None

    def _follow(self, encrypted: bytes) -> None:
        try:
            key = X25519PrivateKey.from_private_bytes(self._identity.key)
            message = _HPKE.decrypt(encrypted, key, _HPKE_INFO)
            handover = msgspec.msgpack.decode(message, type=_Handover)
        except (InvalidTag, msgspec.DecodeError, ValueError, RecursionError):
            raise InvalidRequestError("It couldn't read the new secret.") from None
        self._adopt(handover)
        later = threading.Timer(_REPLY_S, self._reconnect, [handover])
        later.daemon = True
        later.start()

    def _adopt(self, handover: _Handover) -> None:
        """Takes the turn, which `_reconnect` gives back."""
        if not self._turn.acquire(blocking=False):
            raise BusyError("The secret is being changed already. Wait for that to end.")
        try:
            if not lineage.supersedes(handover.secret, self._identity.secret):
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
