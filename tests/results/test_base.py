"""What training starts from, and what it ends with, against transformers and peft."""

import errno
import json
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from potluck.core.errors import CancelledError, DiskError, PotluckError
from potluck.core.training import Lora
from potluck.models.convert import describe
from potluck.models.files import Folder
from potluck.train import export as exporting
from potluck.train.base import open_base
from potluck.train.export import export
from potluck.train.initial import InitialWeights
from potluck.train.model import resolve_targets
from potluck.train.servable import serving_notes
from tests.models.convert import families
from tests.results.tuned import TEMPLATE, load_model, logits, save_adapter, save_model
from tests.support.libraries import Members, cancel_at, pull
from tests.support.safetensors_models import edit_json, write_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA = Lora(rank=2, alpha=5, targets=("q_proj", "down_proj"))
ALL_LINEAR = Lora(rank=2, alpha=5, targets=("all-linear",))
SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "attention_bias": True,
    "initializer_range": 0.05,
}


def opened(model, from_scratch=False, report=lambda _: None, **options):
    return open_base(str(model), from_scratch=from_scratch, seed=3, report=report, **options)


def copy_out(base, out):
    export(base, None, base.shapes(), base.tensor, out)
    return load_model(out)


def tune(model, lora=LORA):
    """Returns it with a random adapter, and that adapter's tensors."""
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config).eval()
    return model, peft.get_peft_model_state_dict(model, save_embedding_layers=False)


@pytest.mark.parametrize("case", ["llama-biases", "mistral", "qwen2", "qwen3"])
def test_a_sharded_model_comes_out_as_it_went_in(case, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 60_000)
    folder, out = save_model(tmp_path / "in", case, max_shard_size="90KB"), tmp_path / "out"
    write_json(folder / "generation_config.json", {"eos_token_id": [257, 5]})
    model = copy_out(opened(folder), out)
    assert torch.equal(logits(model), logits(load_model(folder)))
    assert model.generation_config.eos_token_id == [257, 5]
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert len(list(out.glob("*.safetensors"))) > 3


@pytest.mark.parametrize(
    "case",
    ["qwen3-moe", "qwen3.5-moe-multimodal", "gemma3-multimodal", "gpt-oss", "granite-4-mamba-moe"],
)
def test_other_families_come_out_as_they_went_in_and_can_be_served(case, tmp_path):
    model, folder, out = families.random_model(case), tmp_path / "in", tmp_path / "out"
    (families.save_mxfp4 if case == "gpt-oss" else families.save)(model, folder)
    start = opened(folder)
    assert torch.equal(logits(copy_out(start, out)), logits(model))
    assert describe(Folder(out), "F16")
    assert not serving_notes(start, None)
    assert not serving_notes(start, resolve_targets(start.model, ALL_LINEAR))


def test_gpt2_gives_an_adapter_for_peft_and_a_warning_that_it_cannot_be_served(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=272)
    folder = families.save(transformers.GPT2Model(config), tmp_path / "in")  # As on the hub.
    start = opened(folder)
    lora = resolve_targets(start.model, ALL_LINEAR)
    model, factors = tune(load_model(folder), lora)
    export(start, lora, factors, factors.__getitem__, tmp_path / "out")
    again = peft.PeftModel.from_pretrained(load_model(folder), tmp_path / "out")
    assert torch.equal(logits(again), logits(model))
    for (note,) in serving_notes(start, lora), serving_notes(start, None):
        assert "can't serve" in note and "'gpt2'" in note


@pytest.mark.parametrize("case", ["granite-4-mamba-moe", "gemma3", "qwen3.5"])
def test_other_families_start_as_their_own_code_has_it(case):
    config = families.random_model(case).config
    ours = InitialWeights(config.to_dict(), 3)
    for name, values in transformers.AutoModelForCausalLM.from_config(config).named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # These few values may be drawn at random.
            assert torch.equal(ours.tensor(name), ours.tensor(name)) and ours.tensor(name).any()
        else:
            found = torch.std_mean(ours.tensor(name))
            torch.testing.assert_close(found, torch.std_mean(values), atol=0.01, rtol=0)


def test_export_keeps_small_changes_and_holds_one_tensor(base, tmp_path):
    load_model(base).bfloat16().save_pretrained(folder := shutil.copytree(base, tmp_path / "in"))
    start, alive = opened(folder), weakref.WeakSet()

    def nudged(name):
        assert not alive and start.tensor(name).dtype == torch.bfloat16
        alive.add(values := start.tensor(name).float() * 1.0001)
        return values

    export(start, None, start.shapes(), nudged, tmp_path / "out")
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(load_model(tmp_path / "out").state_dict()[name], nudged(name))


def test_a_failed_export_leaves_the_last_result(base, tmp_path):
    start = opened(base)
    expected = logits(copy_out(start, tmp_path / "out"))

    def full(name):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(DiskError, match="No space left"):
        export(start, None, start.shapes(), full, tmp_path / "out")
    assert torch.equal(logits(load_model(tmp_path / "out")), expected)


def test_an_adapter_names_its_repository_and_commit(base, hub, tmp_path, monkeypatch):
    with pytest.raises(CancelledError):
        opened("org/base", report=cancel_at(50_000))
    start, out = opened("org/base"), tmp_path / "out"
    model, factors = tune(load_model(base))
    export(start, LORA, factors, factors.__getitem__, out)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load_model(base), out)), logits(model))
    config = peft.PeftConfig.from_pretrained(out)
    assert (config.base_model_name_or_path, config.revision) == ("org/base", hub.commit)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE

    hub.publish("org/base", save_model(tmp_path / "later", "qwen3"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("org/base", start.folder):
        assert (opened(name).name, opened(name).revision) == ("org/base", hub.commit)
    library = Members(tmp_path / "stores").start("a")
    assert pull(library, library.resolve(str(out)))


@pytest.mark.parametrize("settings", [{}, {"target_modules": ["embed_tokens", "k_proj"]}])
def test_an_adapter_as_the_model_is_merged_in(settings, base, tmp_path):
    model = save_adapter(tmp_path / "first", base, **settings)
    start = opened(tmp_path / "first")
    merged = copy_out(start, tmp_path / "whole")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=0)
    again, factors = tune(merged)
    export(start, LORA, factors, factors.__getitem__, tmp_path / "whole")
    torch.testing.assert_close(
        logits(load_model(tmp_path / "whole")), logits(again), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_matrix_that_is_stored_twice(factor, base, tmp_path):
    path = shutil.copytree(base, tmp_path / "in") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": factor * weights["model.embed_tokens.weight"]}, path)
    start = opened(path.parent)
    assert ("lm_head.weight" in start.shapes()) == (factor != 1)
    torch.testing.assert_close(
        logits(copy_out(start, tmp_path / "out")), factor * logits(load_model(base))
    )
    path.write_bytes(path.read_bytes())
    with pytest.raises(PotluckError, match="has changed"):
        start.tensor("model.norm.weight")


def test_from_scratch_follows_transformers(base, hub, tmp_path):
    (tmp_path / "small.json").write_text("\ufeff" + json.dumps(SMALL), encoding="utf-8")
    start = opened(tmp_path / "small.json", tokenizer="org/base")
    assert not any(file.endswith(".safetensors") for file, _, _ in hub.sent)
    model = copy_out(start, tmp_path / "out")
    assert model.config.vocab_size == 258
    assert model.config.eos_token_id == 257 and model.generation_config.eos_token_id == 257
    theirs = transformers.AutoModelForCausalLM.from_config(model.config).state_dict()
    assert {name: tuple(values.shape) for name, values in theirs.items()} == start.shapes()
    for name, values in theirs.items():
        ours = InitialWeights(start.config, 3).tensor(name)
        assert torch.equal(ours, start.tensor(name))
        torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(values), atol=0.005, rtol=0)


def test_initial_weights_depend_on_seed_and_name_and_no_more():
    def initial_tensor(config, seed, name):
        return InitialWeights(config, seed).tensor(name)

    config = SMALL | {"vocab_size": 9, "pad_token_id": 2}
    q, k = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qk")
    assert initial_tensor(config, 3, q)[0, :2].tolist() == pytest.approx([0.00329626, 0.08770304])
    assert not torch.equal(initial_tensor(config, 3, q), initial_tensor(config, 3, k))
    assert not torch.equal(initial_tensor(config, 3, q), initial_tensor(config, 4, q))
    table = initial_tensor(config, 3, "model.embed_tokens.weight")
    assert [row for row in range(9) if not table[row].any()] == [2]


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new) and folder


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes) or folder


REFUSALS = {
    "GGUF file or a quantisation": lambda folder: folder / "model.gguf",
    "quantisation, which can't": lambda folder: f"{folder}:Q8_0",
    "only GGUF": rename("model.safetensors", "model.gguf"),
    "pickles.*a safetensors copy": rename("model.safetensors", "pytorch_model.bin"),
    "--from-scratch": rename("model.safetensors", "notes.txt"),
    "no tokenizer.json": rename("tokenizer.json", "notes.txt"),
    "'unheard_of'.*choose another model": config(model_type="unheard_of"),
    "quantised with awq.*original.$": config(quantization_config={"quant_method": "awq"}),
    "calls for": config(intermediate_size=5),
    "no place for the tensor model.layers.1": config(num_hidden_layers=1),
    "lack the tensor model.layers.2": config(num_hidden_layers=3),
    "no folder": lambda folder: folder / "absent",
    "org/absent was not found": lambda _: "org/absent",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, base, hub, tmp_path):
    with pytest.raises(PotluckError, match=message):
        opened(REFUSALS[message](shutil.copytree(base, tmp_path / "in")))


def test_a_vocabulary_too_small_for_the_tokenizer(base, tmp_path):
    write_json(tmp_path / "config.json", SMALL | {"vocab_size": 100})
    with pytest.raises(PotluckError, match=r"vocab_size is 100.*258 tokens"):
        opened(tmp_path, from_scratch=True, tokenizer=str(base))
