import errno
import io
import os
import pickle
import struct
import zipfile

import gguf
import msgspec
import numpy as np
import pytest
from gguf import GGUFValueType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.core.errors import BadModelError, DiskError
from potluck.models.files import Folder
from potluck.models.gguf import format
from potluck.models.gguf.format import read_header, write_gguf
from potluck.models.gguf.header import Array, Header, Single, TensorInfo
from tests.support.random_models import CHAT_TEMPLATE, random_header

SAMPLE = Header(
    {
        "general.architecture": Single(Type.STRING, "llama"),
        "llama.block_count": Single(Type.UINT32, 3),
        "llama.scale": Single(Type.FLOAT32, 0.25),
        "flag": Single(Type.BOOL, True),
        "big": Single(Type.INT64, -(2**40)),
        "words": Array.of(Type.STRING, ["a", "", "日本語 🙂"]),
        "numbers": Array.of(Type.INT16, [-1, 2, 3]),
    },
    (TensorInfo("odd", (3,), 0), TensorInfo("blocks", (32, 2), 8), TensorInfo("last", (8, 2), 1)),
)


class Memory:
    label = "memory"

    def __init__(self, data, size=None):
        self.data, self.size, self.requests = data, size or len(data), []

    def sizes(self):
        return {"m.gguf": self.size}

    def stream(self, name, start, length):
        assert start + length <= self.size
        self.requests.append(length)
        yield self.data[start : start + length].ljust(length, b"\0")


def parse(data, size=None):
    return read_header(Memory(data, size), "m.gguf")


def content(tensor):
    return [(tensor.name.encode() * tensor.nbytes)[: tensor.nbytes]]


def encode(folder, header):
    write_gguf(folder / "m.gguf", header, content)
    return (folder / "m.gguf").read_bytes()


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor_entry(name=b"t", row=32, kind=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, row, kind, offset)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def sample(folder):
    return encode(folder, SAMPLE)


def test_the_gguf_package_reads_what_we_write(tmp_path):
    encode(tmp_path, SAMPLE)
    theirs = gguf.GGUFReader(tmp_path / "m.gguf")
    for key, value in SAMPLE.metadata.items():
        expected = value.items() if isinstance(value, Array) else value.value
        assert theirs.fields[key].contents() == expected
    for ours, tensor in zip(SAMPLE.tensors, theirs.tensors, strict=True):
        assert ours == TensorInfo(tensor.name, tuple(tensor.shape), tensor.tensor_type)
        assert [tensor.data.tobytes()] == content(ours)


@pytest.mark.parametrize("alignment", [32, 256])
def test_we_read_what_the_gguf_package_writes(tmp_path, alignment):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(alignment)
    writer.add_block_count(7)
    writer.add_rope_freq_base(0.5)
    writer.add_token_list([b"a", "é".encode(), b"\xff"])
    arrays = {"a": np.arange(15, dtype=np.float32).reshape(3, 5), "b": np.ones(7, np.float16)}
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    header, offsets = read_header(Folder(tmp_path), "m.gguf")
    assert header.get_int("{arch}.block_count") == 7
    assert header.find("llama.rope.freq_base").value == 0.5
    assert header.get_list("tokenizer.ggml.tokens") == ["a", "é", "\ufffd"]
    assert header.tensors == (TensorInfo("a", (5, 3), 0), TensorInfo("b", (7,), 1))
    write_gguf(tmp_path / "copy.gguf", header, lambda tensor: [arrays[tensor.name].tobytes()])
    data = (tmp_path / "m.gguf").read_bytes()
    assert (tmp_path / "copy.gguf").read_bytes() == data
    assert all(data[offsets[name] :].startswith(arrays[name].tobytes()) for name in arrays)


VALUES = st.one_of(
    st.builds(Single, st.just(Type.STRING), st.text()),
    st.builds(Single, st.just(Type.UINT64), st.integers(0, 2**64 - 1)),
    st.builds(Single, st.just(Type.FLOAT32), st.floats(width=32, allow_nan=False)),
    st.builds(Array.of, st.just(Type.STRING), st.lists(st.text())),
    st.builds(Array.of, st.just(Type.BOOL), st.lists(st.booleans())),
)
DIMS = st.lists(st.integers(0, 5), min_size=1, max_size=4).map(tuple)


@given(st.dictionaries(st.text(), VALUES), st.dictionaries(st.text(), DIMS))
def test_any_header_survives_the_file_and_the_wire(folder, metadata, shapes):
    tensors = tuple(TensorInfo(f"t{name}", dims, 1) for name, dims in shapes.items())
    data = encode(folder, Header(metadata, tensors))
    header, offsets = parse(data)
    assert header == Header(metadata, tensors)
    assert all(data[offsets[tensor.name] :].startswith(*content(tensor)) for tensor in tensors)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(header), type=Header) == header


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_file_is_refused_or_stays_within_itself(sample, changes):
    data = bytearray(sample)
    for position, byte in changes:
        data[position] = byte
    try:
        header, offsets = parse(bytes(data))
    except BadModelError:
        return
    assert all(offsets[tensor.name] + tensor.nbytes <= len(data) for tensor in header.tensors)
    lists = [value for value in header.metadata.values() if isinstance(value, Array)]
    assert all(len(value.items()) == value.count for value in lists)


def test_a_file_cut_anywhere_is_called_truncated(sample):
    for length in range(4, len(sample)):
        with pytest.raises(BadModelError, match="truncated"):
            parse(sample[:length])


def test_a_large_header_takes_few_requests_and_little_more_than_itself(tmp_path):
    words = Array.of(Type.STRING, (f"token number {index}" for index in range(250_000)))
    data = encode(tmp_path, Header({"words": words}, ()))
    files = Memory(data, size=50 << 30)
    assert read_header(files, "m.gguf")[0].metadata == {"words": words}
    assert len(files.requests) <= 6
    assert sum(files.requests) < len(data) + format.LONGEST_REQUEST_BYTES


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML"),
        (zipped(), "zip or pickle"),
        (pickle.dumps({}, 2), "zip or pickle"),
        (struct.pack("<Q", 0x0280) + b'{"__metadata__":', "looks like safetensors"),
        (b"tjgg\3\0\0\0", "old GGML"),
        (b"hello", "not a GGUF file"),
        (b"GGUF" + struct.pack("<I", 1), "too old"),
        (b"GGUF" + struct.pack("<I", 4), "too new"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(data, message):
    with pytest.raises(BadModelError, match=message):
        parse(data)


KEY = start(keys=1) + text(b"k")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (start(tensors=2**40), "tensors, and the limit"),
        (start(keys=2**40), "keys, and the limit"),
        (start(keys=1) + struct.pack("<Q", 2000), "string, and the limit"),
        (KEY + struct.pack("<IQ", Type.STRING, 2**30), "string, and the limit"),
        (KEY + struct.pack("<IIQ", Type.ARRAY, Type.UINT8, 2**30), "list, and the limit"),
        (KEY + struct.pack("<IIQQ", Type.ARRAY, Type.STRING, 2, 2**30), "header is over"),
        (KEY + struct.pack("<IIQ", Type.ARRAY, Type.ARRAY, 1), "list of lists"),
        (KEY + struct.pack("<I", 99), "unknown type 99"),
        (start(keys=2) + 2 * (text(b"k") + bytes(5)), "key 'k' twice"),
        (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (start(tensors=1) + text(b"t") + struct.pack("<I", 5), "dimensions"),
        (start(tensors=1) + tensor_entry(kind=200), r"unknown tensor type \(200\)"),
        (start(tensors=1) + tensor_entry(row=33, kind=8), "impossible shape"),
        (start(tensors=1) + tensor_entry(offset=4), "misaligned"),
        (start(tensors=2) + 2 * tensor_entry(), "tensor 't' twice"),
        (start(tensors=2) + tensor_entry() + tensor_entry(b"u", offset=64), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_is_refused_after_one_request(data, message):
    files = Memory(data, size=1 << 40)
    with pytest.raises(BadModelError, match=message):
        read_header(files, "m.gguf")
    assert files.requests == [format.FIRST_REQUEST_BYTES]


@pytest.mark.parametrize("extra", [-1, 1])
def test_a_tensor_of_the_wrong_length_leaves_the_old_file(tmp_path, extra):
    before = encode(tmp_path, SAMPLE)
    with pytest.raises(BadModelError, match="tensor odd"):
        write_gguf(tmp_path / "m.gguf", SAMPLE, lambda tensor: [bytes(tensor.nbytes + extra)])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DiskError, match="disk is full"):
        encode(tmp_path, SAMPLE)
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_a_disk_error(tmp_path):
    with pytest.raises(DiskError, match="Can't write"):
        encode(tmp_path / "gone", SAMPLE)


@pytest.mark.parametrize(
    ("accessor", "key", "message"),
    [
        ("get_int", "{arch}.absent", r"llama\.absent is missing"),
        ("get_int", "flag", "not a whole number"),
        ("get_int", "numbers", "not a whole number"),
        ("get_str", "big", "not text"),
        ("get_list", "big", "not a list"),
        ("get_list", "absent", "is missing"),
    ],
)
def test_accessors_name_the_key_at_fault(accessor, key, message):
    with pytest.raises(BadModelError, match=message):
        getattr(SAMPLE, accessor)(key)


@pytest.mark.parametrize(
    "array",
    [Array(Type.STRING, 1, text(b"ab")[:-1]), Array(Type.INT32, 2, b"1"), Array(99, 0, b"")],
)
def test_a_damaged_list_is_refused(array):
    with pytest.raises(BadModelError, match="damaged list"):
        array.items()


def test_chat_format():
    assert random_header().chat_format() == (CHAT_TEMPLATE, "<s>", "<|im_end|>")
    assert random_header(tokenizer=False).chat_format() == (None, "", "")
