"""Libraries that are each other's peers in one process, and models for them to hold."""

import dataclasses
import json
import struct
import threading
from pathlib import Path

import msgspec
import numpy as np
from gguf import GGUFReader, GGUFValueType, GGUFWriter

from potluck.core.errors import CancelledError, PotluckError, UnavailableError
from potluck.engine.quantise import quantise
from potluck.mesh.rpc import Rpc
from potluck.models.files import Folder, read_range
from potluck.models.gguf.format import read_header, write_gguf
from potluck.models.gguf.header import Header, Single
from potluck.models.library import Library
from potluck.models.store.protocol import GET_CHUNK
from potluck.threads import BACKGROUND

_COUNTING = threading.Lock()


class Members:
    """A cluster of libraries. `tamper(method, response)` may change a response, or raise."""

    def __init__(self, root):
        self.root = root
        self.networks = {}
        self.down = set()
        self.chunk_bytes = 0
        self.tamper = lambda method, response: response

    def start(self, name, cap_bytes=None):
        """Starting a name again is a restart on the same store."""
        network = _Network(self, name)
        library = Library(self.root / name, quantise, network, cap_bytes)
        self.networks[name] = network
        return library

    def respond(self, name, method, payload):
        """Hands any bytes to a member's own RPC server, and returns the encoded response."""
        raw = dataclasses.replace(method, response=msgspec.Raw)
        try:
            return bytes(self.networks[name].rpc.call(None, raw, msgspec.Raw(payload)).result())
        except PotluckError as error:
            # The server turns a handler's crash into the base class, and logs it.
            assert type(error) is not PotluckError, error
            raise


class _Network:
    """Stands in for one member's mesh, so that responses can be lost or damaged."""

    def __init__(self, members, name):
        self.members, self.name = members, name
        self.rpc = Rpc()
        self.serve_blocking = self.rpc.serve_blocking

    def peers(self):
        return [name for name in self.members.networks if name != self.name]

    def call(self, peer, method, request):
        return BACKGROUND.submit(lambda: self._round_trip(peer, method, request))

    def _round_trip(self, peer, method, request):
        members = self.members
        if peer in members.down:
            raise UnavailableError(f"{peer} is down.")
        response = members.respond(peer, method, msgspec.msgpack.encode(request))
        if method == GET_CHUNK:
            with _COUNTING:
                members.chunk_bytes += len(response)
        try:
            return msgspec.msgpack.decode(members.tamper(method, response), type=method.response)
        except msgspec.DecodeError as error:
            raise UnavailableError(f"{peer}'s response can't be read.") from error


def names(manifest):
    return [tensor.name for tensor in manifest.header.tensors]


def pull(library, manifest, tensors=None):
    """Fetches the tensors (all by default) and returns their bytes by name."""
    tensors = names(manifest) if tensors is None else list(tensors)
    library.fetch(manifest, tensors, lambda progress: None)
    return {
        name: b"".join(read_range(Path(at.path), at.offset, manifest.tensor(name).nbytes))
        for name, at in library.locate(manifest, tensors).items()
    }


def file_of(library, manifest, tensor):
    """The file that a fetched tensor lies in."""
    return Path(library.locate(manifest, [tensor])[tensor].path)


def cancel_at(done_bytes):
    def report(progress):
        if progress.done_bytes >= done_bytes:
            raise CancelledError("Enough.")

    return report


def tensors_in(path):
    """As the gguf package reads them."""
    return {tensor.name: tensor.data.tobytes() for tensor in GGUFReader(path).tensors}


def split_gguf(whole, folder, stem, count):
    """Writes the parts as llama.cpp's gguf-split does, and returns their paths."""
    header, _ = read_header(Folder(whole.parent), whole.name)
    data = tensors_in(whole)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
    for number, path in enumerate(paths):
        keys = {
            "split.no": Single(int(GGUFValueType.UINT16), number),
            "split.count": Single(int(GGUFValueType.UINT16), count),
            "split.tensors.count": Single(int(GGUFValueType.INT32), len(data)),
        }
        part = Header(
            (header.metadata if number == 0 else {}) | keys, header.tensors[number::count]
        )
        write_gguf(path, part, lambda tensor: [data[tensor.name]])
    return paths


def random_safetensors(folder, layers=6, width=256):
    """A llama model with a byte-level tokenizer."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in [*printable, *range(256, 324)]] + ["ab", "<|end|>"]
    shapes = {"model.embed_tokens.weight": (len(tokens), width), "model.norm.weight": (width,)}
    for layer in range(layers):
        for part in ("q", "k", "v", "o", "gate", "up", "down"):
            group = "self_attn" if len(part) == 1 else "mlp"
            shapes[f"model.layers.{layer}.{group}.{part}_proj.weight"] = (width, width)
        for part in ("input", "post_attention"):
            shapes[f"model.layers.{layer}.{part}_layernorm.weight"] = (width,)
    random = np.random.default_rng(0)
    index, body = {}, bytearray()
    for name, shape in sorted(shapes.items()):
        data = random.standard_normal(shape, np.float32).astype("<f2").tobytes()
        span = [len(body), len(body) + len(data)]
        index[name] = {"dtype": "F16", "shape": shape, "data_offsets": span}
        body += data
    head = json.dumps(index).encode()
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(head)) + head + body)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "vocab_size": len(tokens),
        "tie_word_embeddings": True,
        "bos_token_id": len(tokens) - 1,
        "eos_token_id": len(tokens) - 1,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [{"id": len(tokens) - 1, "content": tokens[-1], "special": True}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def random_projector(path):
    """It has a projector's kind of header and tensors, though libmtmd couldn't run it."""
    writer = GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    random = np.random.default_rng(0)
    writer.add_tensor("v.patch_embd.weight", random.standard_normal((8, 3, 4, 4), np.float32))
    writer.add_tensor("mm.model.fc.weight", random.standard_normal((256, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
