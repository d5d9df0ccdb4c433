"""What describe() reads from a checkpoint, and what it refuses."""

import contextlib
import json
import re

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert import ConversionPlan, describe
from potluck.models.files import Folder
from tests.support.safetensors_models import END, edit_json, write_json, write_llama

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    write_llama(tmp_path)
    return tmp_path


def described(folder):
    return describe(Folder(folder), "Q8_0")


def value(folder, key):
    return described(folder).header.metadata[key].value


def test_a_conversion_survives_the_wire(folder):
    edit_json(folder / "config.json", rope_scaling={"rope_type": "llama3", "factor": 8})
    conversion = described(folder)
    assert conversion.conversions["rope_freqs.weight"].length == 0
    assert (
        msgspec.msgpack.decode(msgspec.msgpack.encode(conversion), type=ConversionPlan)
        == conversion
    )


def test_weights_cost_one_short_request(tmp_path):
    write_llama(tmp_path, width=256)
    lengths = []

    class Watched(Folder):
        def stream(self, name, start, length):
            lengths.extend([length] * (name == WEIGHTS))
            return super().stream(name, start, length)

    describe(Watched(tmp_path), "q8_0")
    assert lengths == [128 * 1024]


def test_a_header_longer_than_the_first_request(folder):
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, metadata={"note": "x" * 200_000})
    assert min(conversion.start for conversion in described(folder).conversions.values()) > 200_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, folder):
    (folder / "chat_template.jinja").write_text("a\nb")
    expected = described(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert described(folder) == expected


def test_whole_numbers_written_otherwise(folder):
    expected = described(folder)
    edit_json(folder / "config.json", hidden_size=32.0, intermediate_size="64")
    assert described(folder) == expected


def test_merges_in_the_older_spelling(folder):
    expected = described(folder)
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"merges": ["a b"]})
    assert described(folder) == expected


def test_chat_templates(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="one")
    assert value(folder, "tokenizer.chat_template") == "one"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "two"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert value(folder, "tokenizer.chat_template") == "two"
    assert value(folder, "tokenizer.chat_template.tool_use") == "tools"
    (folder / "chat_template.jinja").write_text("three")
    assert value(folder, "tokenizer.chat_template") == "three"


def test_add_bos_token_is_obeyed(folder):
    assert value(folder, "tokenizer.ggml.add_bos_token") is False
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token={"content": END})
    assert value(folder, "tokenizer.ggml.add_bos_token") is True
    assert value(folder, "tokenizer.ggml.bos_token_id") == 257


@pytest.mark.parametrize(("window", "context"), [(100, 100), (None, 500), (900, 500)])
def test_a_sliding_window_limits_the_context(window, context, folder):
    changes = {"model_type": "mistral", "max_position_embeddings": 500, "sliding_window": window}
    edit_json(folder / "config.json", **changes)
    assert value(folder, "llama.context_length") == context


def test_an_unknown_quantisation(folder):
    with pytest.raises(InvalidRequestError, match="Q4_K_M"):
        describe(Folder(folder), "IQ1_S")


def edit(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def config(**changes):
    return edit("config.json", **changes)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def add_tensor(name, array):
    return lambda folder: save_file(load_file(folder / WEIGHTS) | {name: array}, folder / WEIGHTS)


def lose_a_shard(folder):
    (folder / WEIGHTS).rename(folder / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    write_json(folder / "model.safetensors.index.json", index)


def bpe(**changes):
    return edit("tokenizer.json", model={"vocab": {"Ċ": 0}, "merges": []} | changes)


REFUSALS = {
    "is truncated": rewrite(WEIGHTS, lambda data: data[:-1]),
    "safetensors is truncated": rewrite(WEIGHTS, lambda data: data[:40]),
    "not a safetensors file": rewrite(WEIGHTS, lambda _: b"<html><body>Not found"),
    "git lfs pull": rewrite(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1"),
    "header of .* over the limit": rewrite(WEIGHTS, lambda data: b"\xff" * 8 + data[8:]),
    "not its shape's": rewrite(WEIGHTS, lambda data: data.replace(b'"F16"', b'"F32"', 1)),
    "b.safetensors.* is missing": lose_a_shard,
    "index.json is missing": rename(WEIGHTS, "model-00001-of-00002.safetensors"),
    "pickles": rename(WEIGHTS, "pytorch_model.bin"),
    "adapter": rename(WEIGHTS, "adapter_config.json"),
    "no safetensors": rename(WEIGHTS, "notes.txt"),
    "stored as I32": add_tensor("x.qweight", np.zeros(4, np.int32)),
    "no place for the tensor x.scale": add_tensor("x.scale", np.zeros(4, np.float32)),
    "lack the tensor lm_head": config(tie_word_embeddings=False),
    r"shape \[64, 32\].* \[65, 32\]": config(intermediate_size=65),
    "quantised with gptq": config(quantization_config={"quant_method": "gptq"}),
    "quantised with awq": config(quantization_config={"quant_method": "awq"}),
    "quantised with fp8": config(quantization_config={"quant_method": "fp8"}),
    "'falcon'.*GGUF": config(model_type="falcon"),
    "LlamaForSequenceClassification": config(architectures=["LlamaForSequenceClassification"]),
    "'longrope'": config(rope_scaling={"type": "longrope"}),
    "beta_fast": config(rope_scaling={"type": "yarn", "factor": 2, "beta_fast": 8}),
    "partial rotary": config(partial_rotary_factor=0.5),
    "rope_theta": config(rope_theta="nan"),
    "'gelu'": config(hidden_act="gelu"),
    "3 key-value heads": config(num_key_value_heads=3),
    "num_hidden_layers": config(num_hidden_layers=10**9),
    "config.json is missing": rename("config.json", "params.json"),
    "config.json can't be read": rewrite("config.json", lambda _: b'{"a":' + b"[" * 100_000),
    "config.json is 9 MiB": rewrite("config.json", lambda data: data + b" " * (9 << 20)),
    "no tokenizer.json": rename("tokenizer.json", "vocab.json"),
    "not a whole SentencePiece model": rename("tokenizer.json", "tokenizer.model"),
    "known to reproduce": edit("tokenizer.json", pre_tokenizer={"type": "Whitespace"}),
    "normalizer": edit("tokenizer.json", normalizer={"type": "Lowercase"}),
    "Unigram": bpe(type="Unigram"),
    "not pairs": bpe(merges=[["a", "b"], 7]),
    "has a token 900": bpe(vocab={"a": 900}),
    "single bytes": bpe(vocab={"a": 0}),
    "two ids": edit("tokenizer.json", added_tokens=[{"id": 260, "content": "ab"}]),
    "0 end tokens": edit("tokenizer_config.json", eos_token=None),
    "names none": edit("tokenizer_config.json", add_bos_token=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, folder):
    REFUSALS[message](folder)
    with pytest.raises(BadModelError) as caught:
        described(folder)
    cause = str(caught.value).removeprefix(f"Can't convert {folder}: ")
    assert re.search(message, cause), cause


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    write_llama(folder)
    return folder


@given(
    name=st.sampled_from([WEIGHTS, "config.json", "tokenizer.json"]),
    position=st.integers(0, 1200),
    byte=st.sampled_from(b'09-"{[,\\\xff'),
)
def test_any_damage_gives_a_model_or_a_clear_error(sound_files, name, position, byte):
    path = sound_files / name
    sound = path.read_bytes()
    position %= len(sound)
    path.write_bytes(sound[:position] + bytes([byte]) + sound[position + 1 :])
    try:
        with contextlib.suppress(BadModelError):
            size = (sound_files / WEIGHTS).stat().st_size
            assert all(
                r.start + r.length <= size for r in described(sound_files).conversions.values()
            )
    finally:
        path.write_bytes(sound)
