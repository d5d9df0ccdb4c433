"""Each parser that we wrote, on damaged input: it gives a result or a typed error.

FUZZ_ROUNDS=20000 makes a longer run. A failure names its round, which is also its seed.
"""

import base64
import hashlib
import io
import json
import os
import random
import struct
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import sentencepiece

from potluck.core.errors import PotluckError
from potluck.engine import layout
from potluck.mesh import protocol as frames
from potluck.mesh.addresses import Address, parse_bind
from potluck.mesh.identity import IDENTITY_FILE, Invitation, load_identity
from potluck.mesh.peers import ConnectionState, PeerEvents, PeerTable
from potluck.mesh.protocol import Frame, FrameKind, Greeting
from potluck.mesh.stream import Connection
from potluck.mesh.transport import Credentials
from potluck.models.convert import describe
from potluck.models.gguf.format import read_header
from potluck.models.gguf.header import Array
from potluck.models.manifest import decode_manifest
from potluck.models.store import protocol
from potluck.planner.cluster_file import parse_cluster
from tests.safety.mutation import mutate_bytes, mutate_value
from tests.support.libraries import Members
from tests.support.random_models import random_model
from tests.support.safetensors_models import edit_json, write_llama
from tests.support.settings import load_settings

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
ROOT = Path(__file__).parents[2]
CONFIG = b"""name = "attic"\nport = 1\nmemory = "1.5G"\npeer = ["den:1"]\npatience = 2.5
disk = "9G"
allow-origin = "http://den:80"\nmodel-dir = ["/models"]\napi-key = "key"\nversion = 1"""


def fuzz(parse, *samples, codec=None):
    """With a `codec`, most rounds keep the syntax and spoil the meaning."""
    for sample in samples:
        parse(sample)  # Or the damage would never get past the first check.
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        sample = chance.choice(samples)
        if codec and chance.random() < 0.7:
            data = codec.encode(mutate_value(chance, codec.decode(sample)))
        else:
            data = mutate_bytes(chance, sample)
        try:
            with suppress(PotluckError):
                parse(data)
        except Exception as error:
            error.add_note(f"In round {seed}")
            raise


def files_of(contents):
    return SimpleNamespace(
        label="memory",
        sizes=lambda: {name: len(data) for name, data in contents.items()},
        stream=lambda name, start, length: [contents[name][start : start + length]],
    )


def use(header):
    """All that a node does with a header before the dry run, which has a test of its own."""
    layout._check_header(header)
    with tempfile.TemporaryDirectory() as folder:
        msgspec.msgpack.encode((header, layout.question_for(header, Path(folder, "m.gguf"))))
    header.chat_format()


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "tiny.gguf"
    random_model(path, layers=1)
    return path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    write_llama(folder, width=256, rows=400)
    token = {"content": "<|end|>", "special": True}
    edit_json(
        folder / "tokenizer_config.json",
        bos_token=token,
        add_bos_token=True,
        added_tokens_decoder={"257": token},
        chat_template=[{"name": "default", "template": "{{ messages }}"}],
    )
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_gguf(gguf):
    whole = gguf.read_bytes()
    end = min(read_header(files_of({"m": whole}), "m")[1].values())
    for start, stop in (0, 1000), (end - 1000, end):  # Between them lies only the vocabulary.

        def parse(data, start=start, stop=stop):
            use(read_header(files_of({"m": whole[:start] + data + whole[stop:]}), "m")[0])

        fuzz(parse, whole[start:stop])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizers_documents(checkpoint, name):
    def parse(data):
        use(describe(files_of(checkpoint | {name: data}), "Q8_0").header)

    fuzz(parse, checkpoint[name], codec=msgspec.json)


def test_a_checkpoints_config(checkpoint):
    def parse(data):
        header = describe(files_of(checkpoint | {"config.json": data}), "Q8_0").header
        use(header)
        for value in header.metadata.values():
            assert isinstance(value, Array) or Array.of(value.type, [value.value])  # It fits.

    config = json.loads(checkpoint["config.json"])
    config |= {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "max_position_embeddings": 64}
    rope = {"factor": 2, "original_max_position_embeddings": 32, "low_freq_factor": 1, "mscale": 1}
    samples = [config | {"rope_scaling": rope | {"type": kind}} for kind in ("yarn", "llama3")]
    fuzz(parse, *map(msgspec.json.encode, samples), codec=msgspec.json)
    with pytest.raises(PotluckError, match="rope_theta"):  # A longer run found this overflow.
        parse(msgspec.json.encode(samples[1] | {"rope_theta": 1e-320}))


def test_safetensors_and_their_index(checkpoint):
    rest = dict(checkpoint)
    weights = rest.pop("model.safetensors")
    end = 8 + int.from_bytes(weights[:8], "little")
    index = json.dumps({"weight_map": {"a": "shard", "b": "shard"}}).encode()

    def parse(header=weights[8:end], index=index):
        shard = struct.pack("<Q", len(header)) + header + weights[end:]
        describe(files_of(rest | {"shard": shard, "model.safetensors.index.json": index}), "F16")

    fuzz(parse, weights[8:end], codec=msgspec.json)
    fuzz(lambda data: parse(index=data), index, codec=msgspec.json)


def test_sentencepiece(checkpoint):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["everyone brings a dish to the table"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    rest = {name: checkpoint[name] for name in ("config.json", "model.safetensors")}
    rest["tokenizer_config.json"] = b'{"eos_token": "</s>"}'
    fuzz(lambda data: describe(files_of(rest | {"tokenizer.model": data}), "F16"), model.getvalue())


def test_the_peer_protocol(gguf, tmp_path):
    members = Members(tmp_path)
    manifest = members.start("a").resolve(str(gguf))
    key, tensor = manifest.key, manifest.header.tensors[0].name
    for method, request in [
        (protocol.FIND_MODEL, protocol.FindRequest(str(gguf), False)),
        (protocol.GET_AVAILABILITY, key),
        (protocol.GET_CHUNK, protocol.ChunkRequest(key, tensor, "source", 0)),
        (protocol.VERIFY_TENSOR, protocol.VerifyRequest(key, tensor)),
        (protocol.GET_MANIFEST, key),
    ]:
        respond = partial(members.respond, "a", method)
        fuzz(respond, msgspec.msgpack.encode(request), codec=msgspec.msgpack)
    response = members.respond("a", protocol.GET_MANIFEST, msgspec.msgpack.encode(key))
    reply = msgspec.msgpack.decode(response, type=bytes)
    fuzz(lambda data: use(decode_manifest(data, key).header), reply, codec=msgspec.msgpack)


def test_frames_at_every_step_of_a_connection():
    credentials = Credentials("a secret for fuzzing")
    greeting = Greeting("b", "1", "b", "1", 8374, ("10.0.0.2:8374",))
    talk = [
        Frame(FrameKind.CHALLENGE, payload=bytes(32)),
        Frame(FrameKind.GREETING, payload=msgspec.msgpack.encode(greeting)),
        Frame(FrameKind.PING, 1, 7),
        Frame(FrameKind.PONG, 1, 7),
        Frame(FrameKind.PART, 0, payload=b"a"),
        Frame(FrameKind.MESSAGE, 1, ack=1, name=b"channel", payload=b"b"),
        Frame(FrameKind.ACK, ack=1),
    ]
    sound = [[frames.pack(1, frame), frame.payload] for frame in talk]

    def receive(samples):
        messages = []
        events = PeerEvents(lambda *message: messages.append(message[2]), *[lambda *_: None] * 5)
        table = PeerTable(credentials, Greeting("a", "1", "a", "1", 8374, ()), events)
        remote = Address("10.0.0.2", 0)
        connection = Connection(
            1, remote, lambda *_: None, table.on_control, lambda: None, dialled=False
        )
        table.add(ConnectionState(connection, lambda *_: None))
        for header, payload in samples:
            if found := frames.unpack(header, payload):
                connection.receive(found[1])
            table.tick(0.1)
        assert all(s.stream.connection.link().latency_ms > 0 for s in table.listed.values())
        return messages

    assert receive(sound) == [b"ab"]
    for at, (header, payload) in enumerate(sound):
        before, after = sound[:at], sound[at + 1 :]
        fuzz(lambda data, b=before, p=payload, a=after: receive([*b, [data, p], *a]), header)
    fuzz(lambda data: receive([sound[0], [sound[1][0], data], *sound[2:]]), sound[1][1])


def test_invitations_whose_checksum_holds():
    def parse(body):
        digits = base64.b32encode(body + hashlib.sha256(body).digest()[:4]).decode().rstrip("=")
        Invitation.parse(f"pl1{digits}").code()

    code = Invitation("a passphrase", ("10.0.0.2:1", "[fd00::2]:2", "den:3")).code()[3:].upper()
    fuzz(parse, base64.b32decode(code + "=" * (-len(code) % 8))[:-4])


def test_addresses():
    def parse(data):
        text = data.decode(errors="surrogateescape")
        with suppress(PotluckError):
            parse_bind(text)
        address = Address.parse(text, "--peer")
        assert Address.parse(str(address), "--peer") == address
        assert not set(str(address)) & set("/#?;= \0")

    fuzz(parse, b"10.0.0.2:8374", b"[fe80::1%eth0]:1", b"den.local", b"::ffff:10.0.0.2")


def test_cluster_files():
    samples = [path.read_bytes() for path in sorted(ROOT.glob("examples/clusters/*.toml"))]
    fuzz(lambda data: parse_cluster(data, "cluster.toml"), *samples)


def test_the_files_in_a_home(tmp_path):
    def read_config(data):
        (tmp_path / "config.toml").write_bytes(data)
        load_settings(tmp_path / "config.toml", {})

    def read_identity(data):
        (tmp_path / IDENTITY_FILE).write_bytes(data)
        load_identity(tmp_path, None)

    fuzz(read_config, CONFIG)
    load_identity(tmp_path, None)
    fuzz(read_identity, (tmp_path / IDENTITY_FILE).read_bytes(), codec=msgspec.json)


def test_bodies(serve):
    http = serve()

    def post(data):
        assert http.post("/body", content=data).status_code in (200, 400)

    fuzz(
        post, json.dumps({"a": [{"b": 'c\\"[', "d": 1.5}], "e": None}).encode(), codec=msgspec.json
    )
