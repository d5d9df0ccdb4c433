import itertools
import threading

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.units import MIB
from potluck.models import sources
from potluck.models.manifest import Extent
from potluck.models.peer_client import CHUNKS_IN_FLIGHT
from potluck.models.store.protocol import Find, GetChunk, GetManifest
from tests.support.libraries import cancel_at, names, pull

TENSOR = "token_embd.weight"


def ask(library, request):
    return msgspec.msgpack.decode(library.answer(msgspec.msgpack.encode(request)))


@pytest.fixture
def only_on_a(members, monkeypatch):
    """Paths exist only for the threads that answer peers, as if on another machine."""
    exists, main = sources.exists, threading.current_thread()
    monkeypatch.setattr(
        sources, "exists", lambda name: threading.current_thread() != main and exists(name)
    )
    return members.start("a")


def test_a_model_on_one_disk_reaches_the_others(members, only_on_a, originals, kind, own_copy):
    b = members.start("b")
    with pytest.raises(ModelNotFoundError, match="potluck pull"):
        b.resolve(str(own_copy), download=False)
    manifest = b.resolve(str(own_copy))
    assert pull(b, manifest) == originals.tensors[kind]
    assert members.chunk_bytes > sum(map(len, originals.tensors[kind].values()))
    assert only_on_a.models() == []

    members.down.add("a")
    c = members.start("c")
    assert pull(c, c.resolve(str(own_copy), download=False)) == originals.tensors[kind]
    members.down |= {"b", "c"}
    with pytest.raises(UnavailableError, match="member that has the model"):
        pull(members.start("d"), manifest)


def test_the_only_member_with_a_model_is_asked_again(members, library, originals):
    b = members.start("b")
    manifest = b.manifest(library.resolve(str(originals.gguf)).key)
    count = itertools.count()
    members.tamper = lambda peer, request, reply: reply if next(count) else b""
    assert pull(b, manifest, [TENSOR])[TENSOR] == originals.tensors["gguf"][TENSOR]


def test_a_bad_file_on_a_peer_is_explained(members, only_on_a, originals, tmp_path):
    (tmp_path / "short.gguf").write_bytes(originals.gguf.read_bytes()[:-1])
    with pytest.raises(BadModelError, match="truncated"):
        members.start("b").resolve(str(tmp_path / "short.gguf"))


@pytest.fixture
def manifest(hub, library):
    """Of a model that member a holds in full."""
    manifest = library.resolve("org/gguf")
    pull(library, manifest)
    hub.sent.clear()
    return manifest


def test_several_chunks_are_in_flight(members, manifest, originals):
    together, count = threading.Barrier(CHUNKS_IN_FLIGHT, timeout=60), itertools.count()

    def hold(peer, request, reply):
        if request["type"] == "GetChunk" and next(count) < CHUNKS_IN_FLIGHT:
            together.wait()
        assert len(reply) < MIB
        return reply

    members.tamper = hold
    assert pull(members.start("b"), manifest) == originals.tensors["gguf"]


def test_lost_and_garbled_chunks_are_asked_for_again(hub, members, manifest, originals):
    count = itertools.count(1)

    def spoil(peer, request, reply):
        turn = next(count) if request["type"] == "GetChunk" else 0
        if turn == 3:
            raise UnavailableError("Timed out.")
        if turn == 30:
            return reply[:100] + bytes([reply[100] ^ 1]) + reply[101:]
        return b"\xc1" if turn == 60 else reply

    members.tamper = spoil
    assert pull(members.start("b"), manifest) == originals.tensors["gguf"]
    assert hub.sent == []


def test_the_hub_takes_over_inside_a_tensor_when_a_peer_goes(hub, members, manifest, originals):
    b = members.start("b")
    with pytest.raises(CancelledError):
        b.fetch(manifest, [TENSOR], cancel_at(MIB))
    members.down.add("a")
    assert pull(b, manifest, [TENSOR])[TENSOR] == originals.tensors["gguf"][TENSOR]
    assert hub.sent_bytes == manifest.tensor(TENSOR).nbytes - MIB


def test_a_peers_damaged_copy_does_not_spread(hub, members, library, manifest, originals):
    path, _ = library.locate(manifest, TENSOR)
    path.write_bytes(b"rot!" + path.read_bytes()[4:])
    assert pull(members.start("b"), manifest) == originals.tensors["gguf"]
    assert hub.sent_bytes == manifest.tensor(TENSOR).nbytes
    assert not path.exists()


def test_a_peer_can_ask_only_for_tensors(library, manifest, tmp_path):
    (tmp_path / "diary.txt").write_text("private")
    assert ask(library, Find(str(tmp_path / "diary.txt"), on_disk=True)) is None
    for request in [
        GetManifest("../version"),
        GetChunk(manifest.key, "../manifest", False, 0),
        GetChunk(manifest.key, TENSOR, False, -1),
        GetChunk(manifest.key, TENSOR, False, manifest.tensor(TENSOR).nbytes),
        Find("x" * MIB, False),
    ]:
        with pytest.raises(InvalidRequestError):
            ask(library, request)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.binary(max_size=40), cut=st.integers(0, 60))
def test_a_mangled_request_gets_a_reply_or_a_typed_error(library, manifest, data, cut):
    request = msgspec.msgpack.encode(GetChunk(manifest.key, TENSOR, False, 0))
    try:
        reply = library.answer(request[:cut] + data + request[cut + len(data) :])
    except PotluckError as error:
        reply = str(error)
    assert reply


def test_an_unsound_manifest_is_refused(members, manifest):
    (file,) = manifest.files
    nbytes = manifest.tensor(TENSOR).nbytes
    for forged in [
        replace(manifest, key="../../escape"),
        replace(manifest, name="org/other"),
        replace(manifest, revision="../" * 13 + "x"),
        replace(manifest, files=manifest.files | {"z/../../token": 10}),
        replace(manifest, extents=manifest.extents | {TENSOR: Extent("other", 0, nbytes)}),
        replace(manifest, extents=manifest.extents | {TENSOR: Extent(file, -8, nbytes)}),
        replace(manifest, extents={}),
    ]:
        members.tamper = lambda peer, request, reply, forged=forged: (
            msgspec.msgpack.encode(forged) if request["type"] == "GetManifest" else reply
        )
        with pytest.raises(BadModelError):
            members.start("b").manifest(manifest.key)
    assert list((members.root / "b" / "models").iterdir()) == []


def test_a_peers_manifest_does_not_open_our_files(members, library, own_copy):
    key = library.resolve(str(own_copy)).key
    b = members.start("b")
    manifest = b.manifest(key)
    members.down.add("a")
    with pytest.raises(UnavailableError):
        pull(b, manifest)
    with pytest.raises(UnavailableError):
        ask(b, GetChunk(key, names(manifest)[0], True, 0))
