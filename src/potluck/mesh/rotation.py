"""Changing the cluster's secret, and passing it to the members that stay.

- The new secret goes only to the members that were named, each encrypted for that member's own key
  (HPKE, RFC 9180), so a machine in between that knows the old secret learns nothing.
- Each node saves it before it acts on it, so a crash at any point ends in one secret or the other.
- Each then closes all its connections and starts anew, so none made under the old secret lasts.
"""

import logging
import threading
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import msgpack

from potluck.core.errors import (
    DECODE_ERRORS,
    BusyError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.mesh import identity
from potluck.mesh.protocol import NEW_SECRET, PUBLIC_KEY, NewSecret
from potluck.threads import BACKGROUND, ThreadPool

if TYPE_CHECKING:
    from potluck.mesh.mesh import Mesh

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_HPKE_INFO = b"potluck new secret"
_RECONNECT_TIMEOUT_S = 30.0
_RESPONSE_DELAY_S = 0.2  # A follower's response gets this long to leave before it disconnects.

log = logging.getLogger(__name__)


class Rotation:
    """Both sides of a rotation: one node leads it, and the members that stay follow."""

    def __init__(self, mesh: "Mesh", own: identity.Identity, home: Path) -> None:
        self._mesh = mesh
        self._identity = own
        self._home = home
        self._rotating = threading.Lock()  # `_adopt` takes it, and `_reconnect` releases it.
        self._pool = ThreadPool("rotation", threads=1, backlog=1)
        mesh.serve_blocking(PUBLIC_KEY, lambda _: identity.public_key(own.key))
        mesh.serve_blocking(NEW_SECRET, self._follow)

    def lead(self, keep: Collection[str]) -> dict[str, str]:
        """Blocks. Gives the reason for each member in `keep` that didn't follow."""
        others = set(keep) - {self._mesh.id}
        secret = identity.next_secret(self._identity.secret)
        new = NewSecret(secret, frozenset({*keep, self._mesh.id}))
        self._adopt(new)
        try:
            sent = {peer: BACKGROUND.submit(partial(self._send, peer, new)) for peer in others}
            failed = {peer: reason for peer, future in sent.items() if (reason := future.result())}
        finally:
            self._reconnect(new)
        deadline = time.monotonic() + _RECONNECT_TIMEOUT_S
        while others - failed.keys() - self._mesh.peers().keys() and time.monotonic() < deadline:
            time.sleep(0.05)
        late = "It has the new secret, but hasn't connected again yet."
        return {peer: failed.get(peer, late) for peer in others - self._mesh.peers().keys()}

    def _send(self, peer: str, new: NewSecret) -> str | None:
        """Gives the reason if the peer didn't take the new secret."""
        try:
            public = self._mesh.call(peer, PUBLIC_KEY, None).result()
            if identity.id_of(public) != peer:
                raise UnavailableError("What answered for it doesn't have its key.")
            key = X25519PublicKey.from_public_bytes(public)
            encrypted = _HPKE.encrypt(msgpack.encode(new), key, _HPKE_INFO)
            self._mesh.call(peer, NEW_SECRET, encrypted).result()
        except (PotluckError, ValueError) as error:
            return str(error)
        return None

    def _follow(self, encrypted: bytes) -> None:
        try:
            key = X25519PrivateKey.from_private_bytes(self._identity.key)
            new = msgpack.decode(_HPKE.decrypt(encrypted, key, _HPKE_INFO), type=NewSecret)
        except (InvalidTag, *DECODE_ERRORS):
            raise InvalidRequestError("It couldn't read the new secret.") from None
        self._adopt(new)
        self._pool.post(partial(self._reconnect, new, _RESPONSE_DELAY_S))

    def _adopt(self, new: NewSecret) -> None:
        if not self._rotating.acquire(blocking=False):
            raise BusyError("The secret is being changed already. Wait for that to end.")
        try:
            if not identity.supersedes(new.secret, self._identity.secret):
                raise InvalidRequestError("The new secret doesn't follow from the present one.")
            self._identity = identity.load_identity(self._home, new.secret)
        except BaseException:
            self._rotating.release()
            raise
        self._mesh.restrict_to(new.staying)
        log.info("The cluster's secret has changed")

    def _reconnect(self, new: NewSecret, delay_s: float = 0.0) -> None:
        try:
            time.sleep(delay_s)
            self._mesh.reconnect(new.secret, new.staying)
        finally:
            self._rotating.release()
