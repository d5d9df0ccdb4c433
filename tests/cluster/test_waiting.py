"""The limits on waiting for a model, with the deployment's health under the test's control."""

from types import SimpleNamespace

import pytest

from potluck.cluster import health
from potluck.cluster.health import ModelWait
from potluck.cluster.state import Cluster
from potluck.core.errors import DoesNotFitError, UnavailableError

DEPLOYMENT = SimpleNamespace(model=SimpleNamespace(name="m"), placements=())
TOO_BIG = DoesNotFitError("It is too big.").failure()


@pytest.fixture
def check(monkeypatch):
    wait = ModelWait()

    def check(now, failure=None, alive=()):
        monkeypatch.setattr(health, "stuck", lambda *_: failure)
        monkeypatch.setattr(health, "alive", lambda *_: alive)
        wait.check(Cluster(), DEPLOYMENT, now, timeout_s=3)

    return check


def test_a_failure_must_last_for_a_while_however_long_the_plan_took(check):
    check(0)
    check(10, TOO_BIG)
    check(11.9, TOO_BIG)
    with pytest.raises(DoesNotFitError):
        check(12, TOO_BIG)


def test_time_spent_loading_does_not_count(check):
    check(0)
    check(1000, alive=["loading"])
    check(1001)
    check(1030)
    with pytest.raises(UnavailableError, match="no new plan"):
        check(1031)
