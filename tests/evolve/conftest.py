import sys

import pytest
import torch

from potluck.evolve import scoring, worker


@pytest.fixture(autouse=True)
def as_if_in_a_child(monkeypatch):
    """Undoes what an evaluator does to its process, and shortens the timers for short jobs."""
    threads = torch.get_num_threads()
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(scoring, "_RECONCILE_EVERY_S", 0.005)
    monkeypatch.setattr(worker, "_TICK_S", 0.05)
    yield
    torch.set_num_threads(threads)
