"""Models in other programs' folders, and in --model-dir."""

import json
import shutil
import threading

import pytest

from potluck.core.errors import ModelNotFoundError, UnavailableError
from tests.support.libraries import file_of, names, pull, random_projector, tensors_in
from tests.support.ollama import add_to_ollama


@pytest.fixture
def home(hub, tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("potluck.models.scanning._OLLAMA_SERVICE", "")
    return home


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def listed(library):
    return sorted(model.name for model in library.models())


def test_every_kind_of_folder_serves_the_cluster(home, hub, members, originals, tmp_path):
    gguf, ollama, own = originals.gguf, home / ".ollama" / "models", tmp_path / "own"
    projector = random_projector(tmp_path / "projector")
    add_to_ollama(ollama, "library/tiny/3b", model=gguf, projector=projector, system=b"Hi")
    add_to_ollama(ollama, "org/via/Q4_K_M", host="hf.co", model=gguf)
    put(gguf, home / ".lmstudio/models/org/studio" / gguf.name)
    put(projector, home / ".lmstudio/models/org/studio/mmproj-model-f16.gguf")
    put(gguf, tmp_path / "moved/org/moved" / gguf.name)
    settings = {"downloadsFolder": str(tmp_path / "moved")}
    (home / ".lmstudio/settings.json").write_text(json.dumps(settings))
    for kind, source in (("gguf", gguf.parent), ("safetensors", originals.safetensors)):
        repository = tmp_path / "hf" / "hub" / f"models--org--{kind}"
        put(source, repository / "snapshots" / hub.commits[kind])
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(hub.commits[kind])
    put(gguf, own / "deep" / "My model.gguf")
    put(originals.safetensors, own / "tuned")
    a, b = members.start("a"), members.start("b")
    a.scan_now([own], True)
    assert listed(a) == [
        *("my-model", "org/gguf:Q4_K_M", "org/moved:Q4_K_M", "org/safetensors"),
        *("org/studio:Q4_K_M", "org/via:Q4_K_M", "tiny:3b", "tuned"),
    ]
    assert sorted(m.name for m in a.models() if m.projector) == ["org/studio:Q4_K_M", "tiny:3b"]
    for name in listed(a):
        model = b.resolve(name, download=False)
        assert pull(b, model) == originals.tensors["safetensors" if model.conversions else "gguf"]
        if model.projector:
            assert pull(b, model.projector) == tensors_in(projector)
        if not model.conversions:
            assert not file_of(a, model, names(model)[0]).is_relative_to(members.root)
    assert a.resolve("org/studio", refresh=True).local and not hub.requests


def test_what_is_no_model_or_outside_the_folder_is_not_listed(home, library, originals, tmp_path):
    ollama, own = home / ".ollama" / "models", tmp_path / "own"
    add_to_ollama(ollama, "library/half/latest", model=originals.gguf)["model"].write_bytes(b"G")
    add_to_ollama(ollama, "library/cloud/latest")
    (ollama / "manifests/registry.ollama.ai/library/cloud/broken").write_text("{")
    put(originals.gguf, own / "good.gguf")
    (own / "cut.gguf").write_bytes(originals.gguf.read_bytes()[:-100])
    (own / "link.gguf").symlink_to(originals.gguf)
    (own / "out").symlink_to(originals.safetensors)
    (own / "loop").symlink_to(own)
    random_projector(own / "speech.gguf")
    library.scan_now([own, tmp_path / "missing"], True)
    assert listed(library) == ["good"]


def test_removing_a_found_model_frees_only_the_store(home, members, library, originals, tmp_path):
    folder = put(originals.safetensors, tmp_path / "own" / "tuned")
    library.scan_now([folder.parent], False)
    model = library.resolve("tuned", download=False)
    pull(library, model)
    assert library.remove("tuned") > 0
    assert listed(library) == ["tuned"] and not library.held(model, converted=True)
    assert listed(members.start("a")) == []  # It is started without scanning.
    assert pull(library, model) == originals.tensors["safetensors"]


def test_a_name_follows_its_file_and_never_leads_to_a_hub(home, members, originals, tmp_path):
    file = put(originals.gguf, tmp_path / "own" / "mine.gguf")
    a, b = members.start("a"), members.start("b")
    announced = threading.Event()
    a.on_found = announced.set
    a.scan_now([file.parent], False)
    old = b.resolve("mine", download=False)
    pull(b, old, names(old)[:1])
    announced.clear()
    a.scan_now([file.parent], False)
    assert not announced.is_set()
    put(originals.gguf, file)
    a.scan_now([file.parent], False)
    assert announced.is_set() and b.resolve("mine", download=False).key != old.key
    with pytest.raises(UnavailableError, match="not on this machine"):
        pull(b, old)
    b.remove(old.key)
    file.unlink()
    a.scan_now([file.parent], False)
    with pytest.raises(ModelNotFoundError):
        b.resolve("mine", download=False)


def test_two_files_of_one_name_are_both_listed(home, library, originals, tmp_path):
    for folder in ("first", "second"):
        put(originals.gguf, tmp_path / "own" / folder / "model.gguf")
    library.scan_now([tmp_path / "own"], False)
    assert listed(library) == ["model", "second-model"]
