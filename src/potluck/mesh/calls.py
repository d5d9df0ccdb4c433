"""Messages to their handlers, requests to their pools, and replies to whoever waits."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import msgspec

from potluck.core.errors import (
    BusyError,
    Failure,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.mesh.frames import MAX_MESSAGE_BYTES, MAX_NAME_BYTES, Frame, Kind
from potluck.mesh.member import Member
from potluck.threads import ThreadPool

_log = logging.getLogger(__name__)

_Respond = Callable[[Kind, bytes], None]


class Calls:
    """Where a method takes `member`, None means this node itself."""

    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self.channels: dict[bytes, Callable[[str, bytes], None]] = {}
        self.methods: dict[bytes, Callable[[str, bytes], bytes]] = {}
        self._pool = ThreadPool("serve", threads=32, backlog=256)
        self._bulk_pool = ThreadPool("serve-bulk", threads=4, backlog=256)
        self._local = ThreadPool("local", threads=1, backlog=65_536)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, tuple[Member | None, Future[tuple[int, bytes]]]] = {}

    def send(self, member: Member | None, channel: str, payload: bytes, bulk: bool) -> None:
        name, payload = _checked(channel, payload)
        if member:
            (member.bulk if bulk else member.stream).send(Kind.MESSAGE, name, payload)
        elif not self._local.submit(partial(self.handle, self._own_id, name, payload)):
            raise UnavailableError("This node isn't keeping up with its own messages.")

    def request(
        self, member: Member | None, method: str, payload: bytes, timeout_s: float, bulk: bool
    ) -> bytes:
        name, payload = _checked(method, payload)
        number = next(self._numbers)
        answer: Future[tuple[int, bytes]] = Future()
        self._waiting[number] = member, answer
        try:
            if member:
                (member.bulk if bulk else member.stream).send(Kind.REQUEST, name, payload, number)
            else:
                self._accept(self._own_id, name, payload, bulk, partial(self._settle, number))
            kind, reply = answer.result(timeout_s)
        except TimeoutError:
            who = member.card.name if member else "This node"
            raise UnavailableError(f"{who} didn't answer {method} in {timeout_s:g} s.") from None
        finally:
            self._waiting.pop(number, None)
        if kind == Kind.FAILURE:
            raise _decode(reply)
        return reply

    def deliver(self, member: Member, bulk: bool, frame: Frame) -> None:
        payload = bytes(frame.payload)
        if frame.kind == Kind.MESSAGE:
            self.handle(member.card.id, frame.name, payload)
        elif frame.kind == Kind.REQUEST:
            stream, number = member.bulk if bulk else member.stream, frame.token

            def respond(kind: Kind, reply: bytes) -> None:
                with suppress(UnavailableError):  # The caller has gone, or will time out.
                    stream.send(kind, b"", reply, number)

            self._accept(member.card.id, frame.name, payload, bulk, respond)
        elif frame.kind in (Kind.REPLY, Kind.FAILURE):
            self._settle(frame.token, frame.kind, payload)

    def handle(self, sender: str, channel: bytes, payload: bytes) -> None:
        if handler := self.channels.get(channel):
            try:
                handler(sender, payload)
            except Exception:
                _log.exception("The handler of %r failed", channel)

    def abandon(self, member: Member | None) -> None:
        """Fails the requests that wait for `member`."""
        message = (
            f"{member.card.name} has left the cluster." if member else "This node is stopping."
        )
        for number, (asked, _) in self._waiting.copy().items():
            if asked is member:
                self._settle(number, Kind.FAILURE, _encode(UnavailableError(message)))

    def close(self) -> None:
        for pool in (self._pool, self._bulk_pool, self._local):
            pool.close()
        self.abandon(None)

    def _settle(self, number: int, kind: int, reply: bytes) -> None:
        if waiting := self._waiting.pop(number, None):
            waiting[1].set_result((kind, reply))

    def _accept(
        self, sender: str, name: bytes, payload: bytes, bulk: bool, respond: _Respond
    ) -> None:
        pool = self._bulk_pool if bulk else self._pool
        if not pool.submit(lambda: respond(*self._answer(sender, name, payload))):
            respond(Kind.FAILURE, _encode(BusyError("That node is too busy. Try again shortly.")))

    def _answer(self, sender: str, name: bytes, payload: bytes) -> tuple[Kind, bytes]:
        method = name.decode(errors="replace")
        try:
            if name not in self.methods:
                raise UnavailableError(f"That node doesn't serve {method}; it may be starting.")
            return Kind.REPLY, _checked(method, self.methods[name](sender, payload))[1]
        except PotluckError as error:
            return Kind.FAILURE, _encode(error)
        except Exception as error:
            _log.exception("The handler of %s failed", method)
            message = f"{method} failed with {type(error).__name__}. See the serving node's log."
            return Kind.FAILURE, _encode(PotluckError(message))


def _encode(error: PotluckError) -> bytes:
    return msgspec.msgpack.encode(error.failure())


def _decode(reply: bytes) -> PotluckError:
    try:
        return msgspec.msgpack.decode(reply, type=Failure).error()
    except (msgspec.DecodeError, ValueError, RecursionError):
        return UnavailableError("A member's answer can't be read. Run one version on all of them.")


def _checked(name: str, payload: bytes) -> tuple[bytes, bytes]:
    encoded = name.encode()
    assert len(encoded) <= MAX_NAME_BYTES
    payload = bytes(payload)  # Free for bytes. A buffer could change while we hold it to resend.
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(payload):,} bytes, and the mesh carries at most "
            f"{MAX_MESSAGE_BYTES:,} at once. Send it in pieces."
        )
    return encoded, payload
