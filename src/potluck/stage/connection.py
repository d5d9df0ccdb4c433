"""One encrypted TCP connection that carries envelopes from a stage to the next, in order.

Its key is made by the receiver for this connection alone, and reaches the sender through the mesh.
Each end proves that it has the key before anything is sent. A frame is a length and a ciphertext,
with its count as the nonce, so none can be changed, repeated or moved.
"""

import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from potluck.process.child import Buffer
from potluck.threads import ThreadPool

HANDSHAKE_S = 2.0
_SEND_TIMEOUT_S = 5.0
_TAG_BYTES = 16
_MAX_FRAME_BYTES = 33 << 20  # An envelope that the mesh would take, and its tag.
_INLINE_BYTES = 64 << 10  # A socket's buffer takes so much at once. A thread sends larger frames.
_LENGTH = struct.Struct("<I")
_DIALLER, _LISTENER = b"\xff" * 12, b"\xfe" * 12  # The nonces of the two proofs.


def new_key() -> bytes:
    return AESGCM.generate_key(256)


def listen(host: str) -> socket.socket:
    """On a free port. Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, 0), family=family, dualstack_ipv6=both)


class Connection:
    """Either end. Whatever goes wrong with it raises OSError."""

    def __init__(self, stream: socket.socket, key: bytes) -> None:
        self._socket, self._cipher = stream, AESGCM(key)
        self._nonces = (count.to_bytes(12, "little") for count in itertools.count())
        self._writer = ThreadPool("direct link", threads=1, backlog=1024)
        self._writing: Future[None] | None = None
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def dial(cls, host: str, port: int, key: bytes) -> "Connection":
        connection = cls(socket.create_connection((host, port), HANDSHAKE_S), key)
        connection._shake_hands(_DIALLER, _LISTENER)
        connection._socket.settimeout(_SEND_TIMEOUT_S)
        return connection

    @classmethod
    def accept(cls, listener: socket.socket, key: bytes) -> "Connection":
        """Strangers are turned away, until the time for a handshake is over."""
        deadline = time.monotonic() + HANDSHAKE_S
        while (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            stream, _ = listener.accept()
            stream.settimeout(left_s / 2)
            with contextlib.suppress(OSError):
                (connection := cls(stream, key))._shake_hands(_LISTENER, _DIALLER)
                stream.settimeout(None)
                return connection
        raise TimeoutError

    def send(self, parts: Sequence[Buffer]) -> None:
        """A large frame's failure shows only in a later call."""
        sealed = self._cipher.encrypt(next(self._nonces), b"".join(parts), None)
        frame = _LENGTH.pack(len(sealed)) + sealed
        if self._writing and self._writing.done():
            self._writing = self._writing.result()
        if self._writing or len(frame) > _INLINE_BYTES:
            self._writing = self._writer.submit(lambda: self._write(frame))
        else:
            self._write(frame)

    def envelopes(self) -> Iterator[bytes]:
        """Until the connection ends, or something on it is not the sender's."""
        with (
            contextlib.suppress(OSError, InvalidTag, struct.error),
            self._socket.makefile("rb") as file,
        ):
            while (length := _LENGTH.unpack(file.read(_LENGTH.size))[0]) <= _MAX_FRAME_BYTES:
                yield self._cipher.decrypt(next(self._nonces), file.read(length), None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes a thread that reads or writes.
        self._socket.close()

    def _write(self, frame: bytes) -> None:
        try:
            self._socket.sendall(frame)
        except OSError:
            self.close()  # No later frame may follow a part of this one.
            raise

    def _shake_hands(self, ours: bytes, theirs: bytes) -> None:
        proof = b""
        try:
            self._socket.sendall(self._cipher.encrypt(ours, b"", None))
            while len(proof) < _TAG_BYTES and (more := self._socket.recv(_TAG_BYTES - len(proof))):
                proof += more
            self._cipher.decrypt(theirs, proof, None)
        except (OSError, InvalidTag) as error:
            self.close()
            raise ConnectionError("The other end doesn't have the key.") from error
