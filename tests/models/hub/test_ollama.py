import pytest

from potluck.core.errors import BadModelError, ModelNotFoundError, UnavailableError
from tests.support.libraries import names, pull, random_projector, tensors_in
from tests.support.ollama import StandInRegistry, add_to_ollama


@pytest.fixture
def registry(hub, tmp_path, monkeypatch):
    with StandInRegistry(tmp_path / "registry") as registry:
        monkeypatch.setenv("POTLUCK_OLLAMA_REGISTRY", registry.url)
        monkeypatch.setenv("HF_TOKEN", "for-the-hub")
        yield registry


def test_members_share_a_download_from_the_registry(registry, members, originals, hub, tmp_path):
    projector = random_projector(tmp_path / "projector")
    layers = {"params": b'{"stop":["<e>"],"temperature":0.6}', "system": "Sé breve.".encode()}
    add_to_ollama(
        registry.root, "library/tiny/1b-q4_K_M", model=originals.gguf, projector=projector, **layers
    )
    a, b = members.start("a"), members.start("b")
    with pytest.raises(ModelNotFoundError, match="potluck pull tiny:1b"):
        a.resolve("tiny:1b-q4_K_M", download=False)
    assert not registry.requests
    model = a.resolve("Tiny:1B-Q4_K_M")
    assert model.defaults == {"stop": ["<e>"], "temperature": 0.6, "system": "Sé breve."}
    registry.faults += [("cut", 1000), ("expire",)]
    pull(a, model, names(model)[::2])
    assert registry.sent_bytes < 0.9 * originals.gguf.stat().st_size
    assert pull(b, b.resolve("tiny:1b-q4_K_M", download=False)) == originals.tensors["gguf"]
    assert pull(b, b.manifest(model.projector.key)) == tensors_in(projector)
    assert registry.sent_bytes < 1.3 * originals.gguf.stat().st_size
    assert [each.name for each in b.models()] == ["tiny:1b-q4_K_M"]
    assert not hub.requests and not any(token for *_, token in registry.requests)


def test_only_a_pull_looks_for_a_newer_revision(registry, members, originals):
    library, name = members.start("a"), "registry.ollama.ai/user/tiny"
    add_to_ollama(registry.root, "user/tiny/latest", model=originals.gguf, system=b"Old")
    pull(library, library.resolve(name), [])
    add_to_ollama(registry.root, "user/tiny/latest", model=originals.gguf, system=b"New")
    assert library.resolve(name).defaults == {"system": "Old"}
    pull(library, library.resolve(name, refresh=True), [])
    assert library.resolve(name).defaults == {"system": "New"}


@pytest.mark.parametrize(
    ("layers", "error", "words"),
    [
        (None, ModelNotFoundError, "Check the name and its tag"),
        ({"adapter": b"GGUF"}, BadModelError, "an adapter"),
        ({"params": b"[1]"}, BadModelError, "parameters"),
        ({"params": b'{"seed":%d}' % 10**30}, BadModelError, "parameters"),
        ({"system": b"\xff"}, BadModelError, "system prompt"),
        ({"model": b"<html>" * 9}, BadModelError, "GGUF"),
    ],
)
def test_what_cannot_be_used_is_refused(registry, members, originals, layers, error, words):
    if layers:
        add_to_ollama(registry.root, "library/tiny/latest", **{"model": originals.gguf} | layers)
    with pytest.raises(error, match=words):
        members.start("a").resolve("tiny")


def test_a_registry_that_is_down_is_named(library):
    with pytest.raises(UnavailableError, match=r"127\.0\.0\.1.*POTLUCK_OLLAMA_REGISTRY"):
        library.resolve("llama3.2")
