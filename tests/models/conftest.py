import shutil
from types import SimpleNamespace

import pytest

from potluck.models.hub import client
from tests.support.hub import StandInHub
from tests.support.libraries import Members, random_safetensors, tensors_in
from tests.support.random_models import random_model
from tests.support.real_models import convert_folder


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """One model of each kind, and its tensors as a reader that isn't ours sees them."""
    root = tmp_path_factory.mktemp("originals")
    (root / "gguf").mkdir()
    gguf = root / "gguf" / "tiny-Q4_K_M.gguf"
    random_model(gguf, layers=6, width=256, feed_forward=256, vocabulary=2048)
    folder = random_safetensors(root / "safetensors")
    return SimpleNamespace(
        gguf=gguf,
        safetensors=folder,
        tensors={
            "gguf": tensors_in(gguf),
            "safetensors": tensors_in(convert_folder(folder, "Q8_0", root / "converted.gguf")),
        },
    )


@pytest.fixture
def hub(originals, tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("TRANSFORMERS_OFFLINE", raising=False)
    # The stand-in speaks plain HTTP, and loading certificates would be most of a test's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setattr(client, "FIRST_DELAY_S", 0.001)
    with StandInHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        hub.commits = {
            "gguf": hub.publish("org/gguf", originals.gguf.parent),
            "safetensors": hub.publish("org/safetensors", originals.safetensors),
        }
        yield hub


@pytest.fixture
def members(hub, tmp_path):
    return Members(tmp_path / "stores")


@pytest.fixture
def library(members):
    return members.start("a")


@pytest.fixture(params=["gguf", "safetensors"])
def kind(request):
    return request.param


@pytest.fixture
def own_copy(originals, kind, tmp_path):
    """The path of a model that a test may change."""
    if kind == "gguf":
        return shutil.copy(originals.gguf, tmp_path / "my model.gguf")
    return shutil.copytree(originals.safetensors, tmp_path / "my model")
