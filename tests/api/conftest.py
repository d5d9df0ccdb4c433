import pytest

from tests.api.scripted import HELLO, serving


@pytest.fixture(scope="session")
def served():
    with serving() as node:
        yield node


@pytest.fixture
def node(served):
    served.script, served.requests = HELLO, []
    return served
