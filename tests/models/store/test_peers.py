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
from potluck.models.store.peers import CHUNKS_IN_FLIGHT
from potluck.models.store.protocol import (
    FIND_MODEL,
    GET_CHUNK,
    GET_MANIFEST,
    ChunkRequest,
    FindRequest,
)
from tests.support.libraries import cancel_at, file_of, names, pull

TENSOR = "token_embd.weight"


def ask(members, name, method, request):
    return msgspec.msgpack.decode(members.respond(name, method, msgspec.msgpack.encode(request)))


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
    members.tamper = lambda method, response: response if next(count) else b""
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

    def hold(method, response):
        if method == GET_CHUNK and next(count) < CHUNKS_IN_FLIGHT:
            together.wait()
        assert len(response) < MIB
        return response

    members.tamper = hold
    assert pull(members.start("b"), manifest) == originals.tensors["gguf"]


def test_lost_and_garbled_chunks_are_asked_for_again(hub, members, manifest, originals):
    count = itertools.count(1)

    def damage(method, response):
        number = next(count) if method == GET_CHUNK else 0
        if number == 3:
            raise UnavailableError("Timed out.")
        if number == 30:
            return response[:100] + bytes([response[100] ^ 1]) + response[101:]
        return b"\xc1" if number == 60 else response

    members.tamper = damage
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
    path = file_of(library, manifest, TENSOR)
    path.write_bytes(b"rot!" + path.read_bytes()[4:])
    assert pull(members.start("b"), manifest) == originals.tensors["gguf"]
    assert hub.sent_bytes == manifest.tensor(TENSOR).nbytes
    assert not path.exists()


def test_a_peer_can_ask_only_for_tensors(members, manifest, tmp_path):
    (tmp_path / "diary.txt").write_text("private")
    assert (
        ask(members, "a", FIND_MODEL, FindRequest(str(tmp_path / "diary.txt"), on_disk=True))
        is None
    )
    key, nbytes = manifest.key, manifest.tensor(TENSOR).nbytes
    for method, request in [
        (GET_MANIFEST, "../version"),
        (GET_CHUNK, ChunkRequest(key, "../manifest", "tensor", 0)),
        (GET_CHUNK, ChunkRequest(key, TENSOR, "tensor", -1)),
        (GET_CHUNK, ChunkRequest(key, TENSOR, "tensor", nbytes)),
        (GET_CHUNK, ChunkRequest(key, TENSOR, "factors", 0)),
        (FIND_MODEL, FindRequest("x" * MIB, False)),
        (FIND_MODEL, {"name": "org/gguf", "on_disk": False, "padding": "x" * MIB}),
    ]:
        with pytest.raises(InvalidRequestError):
            ask(members, "a", method, request)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.binary(max_size=40), cut=st.integers(0, 60))
def test_a_mangled_request_gets_a_response_or_a_typed_error(members, manifest, data, cut):
    request = msgspec.msgpack.encode(ChunkRequest(manifest.key, TENSOR, "tensor", 0))
    try:
        response = members.respond(
            "a", GET_CHUNK, request[:cut] + data + request[cut + len(data) :]
        )
    except PotluckError as error:
        response = str(error)
    assert response


def test_an_unsound_manifest_is_refused(members, manifest):
    (file,) = manifest.files
    encode = msgspec.msgpack.encode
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
        members.tamper = lambda method, response, forged=forged: (
            encode(encode(forged)) if method == GET_MANIFEST else response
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
        ask(members, "b", GET_CHUNK, ChunkRequest(key, names(manifest)[0], "source", 0))
