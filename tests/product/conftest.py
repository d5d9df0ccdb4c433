from types import SimpleNamespace

import pytest

from tests.product.asking import load
from tests.support import real_models
from tests.support.nodes import Nodes
from tests.support.random_models import random_model


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path / "nodes") as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    from tests.product.browsing import chromium  # The GPU tests run where Playwright is missing.

    with chromium() as started:
        yield started


@pytest.fixture
def visitor(browser):
    from tests.product.browsing import Visitor

    visitor = Visitor(browser)
    yield visitor
    visitor.leave()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Six layers of random weights, for tests that are about the cluster and not the text."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    random_model(path, layers=6, context=32768)
    return str(path)


@pytest.fixture(scope="session")
def split(tmp_path_factory, tiny):
    """Two nodes that share SmolLM2-135M and `tiny`. A test leaves them as it found them."""
    model = str(real_models.gguf_path("135M", "F16"))
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        a, b = (nodes.start(name, flags=["--no-standby"]) for name in "ab")
        nodes.wait_ready()
        for path in (model, tiny):
            load(a, path, split=["a", "b"], context=2048)
        yield SimpleNamespace(node=a, head=b, model=model, tiny=tiny)
