import pytest

from tests.support.nodes import Nodes
from tests.support.random_models import random_model


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path / "nodes") as started:
        yield started


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Six layers of random weights, for tests that are about the cluster and not the text."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    random_model(path, layers=6, context=32768)
    return str(path)
