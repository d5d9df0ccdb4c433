import pytest

from potluck.models.hub import client
from tests.results.tuned import save_model
from tests.support.hub import StandInHub


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tied llama."""
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


@pytest.fixture
def hub(base, monkeypatch):
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(client, "FIRST_DELAY_S", 0.001)
    with StandInHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        # Or huggingface_hub would ask the real hub for a list, whatever endpoint it is given.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        hub.commit = hub.publish("org/base", base)
        yield hub
