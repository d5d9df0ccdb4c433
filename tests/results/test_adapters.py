"""Adapters are served and exported as peft runs them."""

import shutil
import tracemalloc

import msgspec
import numpy as np
import pytest
from gguf import GGUFReader, quants
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    DiskError,
    PotluckError,
    UnavailableError,
)
from potluck.engine.quantise import quantise
from potluck.models.convert import streaming
from potluck.models.export import export_gguf
from potluck.models.manifest import decode_manifest
from potluck.models.names import parse_name
from potluck.models.store import peers, transfer
from potluck.node.access import is_within
from tests.results.tuned import assert_runs_like, save_adapter, save_model
from tests.support.libraries import Members, cancel_at, names, pull, tensors_in
from tests.support.safetensors_models import edit_json, write_json, write_llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "plain": ("llama3-rope", {}),
    "rslora and patterns": (
        "qwen3",
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {r"layers\.1\..*_proj": 2, "^model.layers.0.mlp.up_proj": 11},
        },
    ),
    "biases": ("llama-biases", {"bias": "all", "target_modules": ["q_proj", "k_proj"]}),
    "tied table": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "tied head": ("qwen2", {"target_modules": ["lm_head"]}),
    "both, kept tied": ("qwen2", {"target_modules": TABLES, "ensure_weight_tying": True}),
    "table, kept tied": ("qwen2", {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
    "a copy of the table": ("qwen2", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "a shared copy": ("qwen2", {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
    "added tokens": ("mistral", {"modules_to_save": TABLES, "rows": 280}),
    "added tied tokens": ("qwen2", {"rows": 280}),
}


def to_gguf(model, path, report=lambda _: None):
    export_gguf(parse_name(str(model)), path, quantise, report)
    return path


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, base, modules_to_save=["norm"])
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "tuned")


@pytest.fixture
def members(tmp_path):
    return Members(tmp_path / "stores")


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_pefts(case, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK_VALUES", 1500)  # So that a matrix has several blocks.
    family, settings = CASES[case]
    model = save_adapter(tmp_path / "tuned", save_model(tmp_path / "base", family), **settings)
    assert_runs_like(to_gguf(f"{tmp_path}/tuned:F32", tmp_path / "out.gguf"), model)


def write_adapter(folder, base, factors):
    folder.mkdir()
    write_json(folder / CONFIG, {"base_model_name_or_path": str(base), "r": 1, "lora_alpha": 1})
    prefix = "base_model.model.model.layers.0.mlp.up_proj"
    tensors = {f"{prefix}.lora_{x}.weight": f for x, f in zip("AB", factors, strict=True)}
    save_file(tensors, folder / WEIGHTS)
    return folder


def test_a_change_far_below_a_quantisation_step_survives(tmp_path):
    write_llama(tmp_path / "base", width=256, ffn=2048)
    random = np.random.default_rng(1)
    a, b = (0.03 * random.standard_normal(s, np.float32) for s in ((1, 256), (2048, 1)))
    write_adapter(tmp_path / "tuned", tmp_path / "base", (a, b))

    def served(name):
        tensors = GGUFReader(to_gguf(tmp_path / name, tmp_path / f"{name}.gguf")).tensors
        tensor = next(t for t in tensors if t.name == "blk.0.ffn_up.weight")
        assert tensor.tensor_type.name == "Q8_0"  # Its steps are 0.02, and the change 0.001.
        return quants.dequantize(tensor.data, tensor.tensor_type)

    change, wanted = served("tuned") - served("base"), b @ a
    assert (change * wanted).sum() / (wanted**2).sum() == pytest.approx(1, abs=0.05)


def test_export_holds_no_whole_matrix_and_leaves_nothing_if_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_THREADS", 1)
    write_llama(tmp_path / "base", width=256, ffn=16384)  # 16 MiB a matrix, as float32.
    factors = np.ones((1, 256), np.float32), np.ones((16384, 1), np.float32)
    tuned = write_adapter(tmp_path / "tuned", tmp_path / "base", factors)
    (old := tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(CancelledError):
        to_gguf(tuned, old, cancel_at(1 << 20))
    assert old.read_bytes() == b"old" and not list(tmp_path.glob("*.partial"))
    with pytest.raises(DiskError, match=r"absent.out\.gguf: No such file"):
        to_gguf(tuned, tmp_path / "absent" / "out.gguf")
    tracemalloc.start()
    to_gguf(tuned, old)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


@pytest.mark.parametrize("places", ["disk, disk", "disk, hub", "hub, hub"])
def test_members_without_the_files_get_the_same_tensors(
    places, adapter, members, hub, tmp_path, monkeypatch
):
    for module in (transfer, peers):
        monkeypatch.setattr(module, "CHUNK_BYTES", 700)  # So that chunks straddle the factors.
    expected, name = tensors_in(to_gguf(adapter, tmp_path / "out.gguf")), str(adapter)
    if places.endswith("hub"):
        edit_json(adapter / CONFIG, base_model_name_or_path="org/base", revision=hub.commit)
        hub.publish("org/base", save_model(tmp_path / "later", "llama-linear"))
    if places.startswith("hub"):
        hub.publish(name := "org/tuned", adapter)
    a, b, c = map(members.start, "abc")
    manifest = b.manifest(a.resolve(name).key)
    half = names(manifest)[::2]
    assert pull(b, manifest, half) == {tensor: expected[tensor] for tensor in half}
    assert pull(c, manifest) == expected
    assert pull(a, manifest) == expected
    assert [model.key for model in members.start("a").models()] == [manifest.key]


def test_merged_tensors_serve_when_the_adapter_has_gone(adapter, members, hub):
    edit_json(adapter / CONFIG, base_model_name_or_path="org/base")
    a, b, c = map(members.start, "abc")
    manifest = a.resolve(str(adapter))
    expected = pull(b, manifest)
    members.down = {"a", "b"}
    with pytest.raises(UnavailableError, match="member that has the model"):
        pull(c, manifest)
    members.down = {"a"}
    assert pull(c, manifest) == expected


def test_the_key_follows_the_adapter_and_its_base_alone(adapter, base, members, tmp_path):
    own_base = shutil.copytree(base, tmp_path / "models" / "base")
    edit_json(adapter / CONFIG, base_model_name_or_path="models/base")
    library = members.start("a")
    keys = [library.resolve(str(adapter)).key]
    shutil.copytree(base, adapter / "checkpoints")
    (adapter / ".potluck-job").touch()
    to_gguf(adapter, adapter / "export.gguf")
    assert library.resolve(str(adapter)).key == keys[0]
    assert library.newer(str(adapter), keys[0], ask=False) is None
    for path in (adapter / WEIGHTS, own_base / "model.safetensors"):
        save_file({name: 2 * values for name, values in load_file(path).items()}, path)
        keys.append(library.newer(str(adapter), keys[-1], ask=False).key)
    assert len(set(keys)) == 3 and library.resolve(str(adapter)).key == keys[-1]


def test_a_base_in_another_machines_cache_means_its_repository(adapter, members, hub):
    path = f"C:\\Users\\x\\.cache\\hub\\models--org--base\\snapshots\\{hub.commit}"
    edit_json(adapter / CONFIG, base_model_name_or_path=path)
    source = members.start("a").resolve(str(adapter)).base
    assert (source.name, source.revision) == ("org/base", hub.commit)


def test_an_adapters_own_template_is_used(adapter, members):
    (adapter / "chat_template.jinja").write_text("mine")
    assert members.start("a").resolve(str(adapter)).header.chat_format()[0] == "mine"


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


REFUSALS = {
    "use_dora": config(use_dora=True),
    "'IA3', not LORA": config(peft_type="IA3"),
    "started with pissa": config(init_lora_weights="pissa"),
    "not a simple pattern": config(alpha_pattern={"(.*)*x": 1}),
    "doesn't name a base": config(base_model_name_or_path=None),
    "no folder /no/where": config(base_model_name_or_path="/no/where"),
    "needs the model.*HF_HUB_OFFLINE": config(base_model_name_or_path="org/base"),
    "over a whole model": lambda folder: config(base_model_name_or_path=str(folder))(folder),
    "pickles": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "no place": tensors(lambda t: {k.replace("layers.1", "layers.2"): t[k] for k in t}),
    "lacks a factor": tensors(lambda t: {k: t[k] for k in t if "lora_B" not in k}),
    "don't fit": tensors(lambda t: {k: t[k][1:] if "lora_B" in k else t[k] for k in t}),
    "adapter holds NaN": tensors(lambda t: {k: t[k] * np.nan for k in t if "lora" in k}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, adapter, tmp_path):
    REFUSALS[message](adapter)
    with pytest.raises(PotluckError, match=message):
        to_gguf(adapter, tmp_path / "out.gguf")
    assert not list(tmp_path.glob("out*"))


def test_an_adapter_opens_no_folder_that_its_caller_could_not(adapter, base, members, hub):
    assert is_within(adapter, [adapter, base]) and not is_within(adapter, [adapter])
    hub.publish("org/tuned", adapter)
    with pytest.raises(BadModelError, match="doesn't name a base"):
        members.start("a").resolve("org/tuned")
    manifest = members.start("a").resolve(str(adapter))
    b = members.start("b")
    assert not b.held(b.manifest(manifest.key)) - {"rope_freqs.weight"}


def test_a_members_factors_must_lie_in_the_adapter(adapter, members):
    manifest = members.start("a").resolve(str(adapter))
    sound = manifest.conversions["blk.0.attn_q.weight"]
    for change in ({"file": CONFIG}, {"start": 1 << 40}, {"shape": (4, 63)}, {"dtype": "I8"}):
        delta = replace(sound.delta, a=replace(sound.delta.a, **change))
        conversions = manifest.conversions | {"blk.0.attn_q.weight": replace(sound, delta=delta)}
        with pytest.raises(BadModelError, match="damaged"):
            decode_manifest(
                msgspec.msgpack.encode(replace(manifest, conversions=conversions)), manifest.key
            )
