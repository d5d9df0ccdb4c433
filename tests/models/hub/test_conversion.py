"""Repositories of safetensors whose tensors are joined or split, or that can't be converted."""

import shutil

import pytest

from potluck.core.errors import BadModelError, CancelledError
from tests.models.convert.families import random_model, save, save_mxfp4
from tests.support.libraries import cancel_at, names, pull, tensors_in
from tests.support.real_models import convert_folder
from tests.support.safetensors_models import edit_json

SAVES = {
    "two tensors in one": lambda folder: save(random_model("granite-moe"), folder),
    "a tensor for each expert, over several files": lambda folder: save(
        random_model("qwen3-moe"), folder, max_shard_size="150KB"
    ),
    "blocks and scales": lambda folder: save_mxfp4(random_model("gpt-oss"), folder),
}


@pytest.fixture(scope="module", params=SAVES)
def saved(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    folder = SAVES[request.param](root / "model")
    return folder, tensors_in(convert_folder(folder, "Q8_0", root / "whole.gguf"))


def source_bytes(manifest, tensors):
    return sum(at.length for at in {at for name in tensors for at in manifest.source_of(name)})


def test_a_node_downloads_only_its_own_sources_and_each_once(hub, library, saved):
    folder, expected = saved
    hub.publish("org/experts", folder)
    manifest = library.resolve("org/experts")
    hub.sent.clear()
    layer = [name for name in names(manifest) if name.startswith("blk.1.")]
    assert pull(library, manifest, layer) == {name: expected[name] for name in layer}
    assert hub.sent_bytes == source_bytes(manifest, layer)


def test_a_download_continues_within_a_source(hub, members, saved):
    folder, expected = saved
    hub.publish("org/experts", folder)
    manifest = members.start("a").resolve("org/experts")
    tensor = manifest.tensor("blk.1.ffn_up_exps.weight")
    hub.faults.extend([("cut", 1500)] * 10)
    with pytest.raises(CancelledError):
        members.start("a").fetch(manifest, [tensor.name], cancel_at(tensor.nbytes // 20))
    hub.faults.clear()
    hub.sent.clear()
    assert pull(members.start("a"), manifest, [tensor.name]) == {tensor.name: expected[tensor.name]}
    assert 0 < hub.sent_bytes <= 0.95 * source_bytes(manifest, [tensor.name])


def test_a_peer_converts_from_another_members_folder(members, saved, monkeypatch):
    for module in ("peers", "transfer"):  # A chunk then ends within one of a source's extents.
        monkeypatch.setattr(f"potluck.models.store.{module}.CHUNK_BYTES", 20_000)
    folder, expected = saved
    key = members.start("a").resolve(str(folder)).key
    other = members.start("b")
    assert pull(other, other.manifest(key)) == expected


@pytest.fixture
def refusal(hub, library, originals, tmp_path):
    folder = shutil.copytree(originals.safetensors, tmp_path / "falcon")
    edit_json(folder / "config.json", model_type="falcon")
    hub.publish("org/falcon", folder)
    hub.tags = {
        "other/falcon-AWQ": {"base_model:quantized:org/falcon"},
        "other/llama-GGUF": {"base_model:quantized:org/llama", "gguf"},
    }

    def text():
        with pytest.raises(BadModelError, match="'falcon'") as caught:
            library.resolve("org/falcon")
        return str(caught.value)

    return text


def test_a_refusal_names_a_gguf_repository_of_the_model(hub, refusal):
    hub.tags["other/falcon-GGUF"] = {"base_model:quantized:org/falcon", "gguf"}
    assert "The hub lists other/falcon-GGUF as" in refusal()


@pytest.mark.parametrize("status", [200, 403, 429, 500])
def test_otherwise_it_says_where_to_look_without_waiting(hub, refusal, status):
    hub.tags["not a name\x1b[2J"] = {"base_model:quantized:org/falcon", "gguf"}
    hub.search_status = status
    assert refusal().endswith("/models?library=gguf&other=base_model:quantized:org/falcon")
    assert sum(path.startswith("/api/models?") for _, path, _ in hub.requests) == 1
