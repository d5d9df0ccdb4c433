"""Reading and running task files."""

import sys

import pytest

from potluck import ForbiddenError, InvalidRequestError
from potluck.jobs.pytorch import seed_everything
from potluck.jobs.task import MAX_BYTES, TaskSource, load_task, read_task
from potluck.train.task import TaskRunner
from tests.evolve.harness import LINE


@pytest.fixture(autouse=True)
def _restore_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"def build(:\n", "(?s)not valid Python.*line 1"),
        (b"x = 1\0", "not valid Python"),
        ("x = 'é'".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * (MAX_BYTES + 1), "larger than 1 MiB"),
        (b"x = " + b"(" * 100_000, "not valid Python"),
        (None, "No such file"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_task_is_refused_without_running(tmp_path, content, message):
    if content:
        (tmp_path / "task.py").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=message):
        read_task(tmp_path / "task.py")


def test_a_file_may_have_a_byte_order_mark_crlf_and_neighbours(tmp_path):
    (tmp_path / "neighbour_of_task.py").write_text("WORD = 'caf'")
    text = "from neighbour_of_task import WORD\r\nWORD += 'é'\r\n"
    (tmp_path / "task.py").write_bytes(text.encode("utf-8-sig"))
    assert load_task(read_task(tmp_path / "task.py"), may_run_code=True).module.WORD == "café"


def test_a_worker_that_may_not_run_code_runs_none():
    with pytest.raises(ForbiddenError, match="--allow-code"):
        load_task(TaskSource("task.py", "1 / 0"), may_run_code=False)


def test_data_that_a_training_task_draws_at_its_top_is_the_same_for_every_worker():
    text = f"""{LINE}
import numpy, random
DRAWN = torch.rand(1).item(), numpy.random.rand(), random.random()
batches = loss = lambda *_: None
"""

    def drawn(state):
        seed_everything(state)  # As each process begins with its own.
        return TaskRunner(TaskSource("task.py", text), True, 0, 60).code.module.DRAWN

    assert drawn(1) == drawn(2)
