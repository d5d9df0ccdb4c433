"""Tasks that go wrong: on one node, on some candidates, or everywhere."""

import pytest

from potluck import InvalidRequestError
from potluck.core.errors import CancelledError
from potluck.evolve import scoring, worker
from potluck.jobs.task import TaskError
from tests.evolve.harness import LINE, evolve

WRONG = {
    "raise ValueError('no good')": "raise ValueError('no good')\nValueError: no good",
    "raise SystemExit(3)": "SystemExit: 3",
    "import no_such_package": "needs the package no_such_package",
    "return float('nan')": "returned NaN",
    "return torch.tensor(float('inf'))": "returned inf",
    "return 'high'": "returned 'high'",
    "return None": "returned None",
    "return torch.ones(2)": "returned tensor([1., 1.])",
}


def failing(when, how):
    return f"{LINE}\ndef fitness(model, seed):\n if {when}:\n  {how}\n return -error(model)"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return evolve(tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize("how", WRONG)
def test_a_fault_on_one_node_is_reported_and_changes_nothing(tmp_path, reference, how):
    done = evolve(tmp_path, failing("node == 'b'", how), "ab")
    assert done.saved == reference.saved and done.node_names == ["a"] and not done.failed_candidates
    assert "On b: fitness() in task.py" in done.notes and WRONG[how] in done.notes


@pytest.mark.parametrize("how", WRONG)
def test_a_fault_everywhere_fails_the_job_with_its_cause(tmp_path, how):
    with pytest.raises(TaskError, match=r"gives no scores. On [ab]: fitness") as caught:
        evolve(tmp_path, failing("True", how), "ab")
    assert WRONG[how] in str(caught.value)
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_node_that_always_hangs_is_left_out(tmp_path):
    def end_once_left_out(context, status):
        context.stopping = any("b is left out" in note for note in status.notes)

    task = failing("node == 'b'", "time.sleep(0.6)")
    with pytest.raises(CancelledError):
        evolve(tmp_path, task, "ab", timeout=0.2, generations=3000, on_status=end_once_left_out)


def test_a_node_that_keeps_failing_is_left_out(tmp_path):
    done = evolve(tmp_path, failing("node == 'b'", "1 / 0"), "ab", generations=20)
    assert "b is left out" in done.notes and done.notes.count("Traceback") == 1


@pytest.mark.parametrize("when", ["model[1].bias.item() * 1000 % 1 < 0.3", "seed % 3 == 0"])
def test_candidates_that_fail_anywhere_rank_last_on_any_cluster(tmp_path, when):
    task = failing(when, "return float('nan')")
    one, three = (evolve(tmp_path / n, task, n, generations=12) for n in ("a", "abc"))
    assert one.saved == three.saved and one.failed_candidates == three.failed_candidates > 0
    assert one.best_fitness > one.first_fitness and "ranked last" in one.notes


@pytest.mark.parametrize("node", "ab")
def test_a_node_that_lacks_a_package_is_left_out_even_the_submitter(tmp_path, reference, node):
    done = evolve(tmp_path, f"{LINE}\nif node == {node!r}:\n import no_such_package", "ab")
    assert done.saved == reference.saved and done.nodes == 1
    assert f"On {node}: task.py needs the package no_such_package" in done.notes


def test_a_hang_is_ended_and_shown_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_SLOW_FAILURES_S", 0)
    with pytest.raises(TaskError, match=r"(?s)On a: .*timed out after 0.2 s.*time.sleep\(1.5\)"):
        evolve(tmp_path, failing("True", "time.sleep(1.5)"), timeout=0.2)
    with pytest.raises(TaskError, match=r"(?s)On a: build\(\) .*timed out.*time.sleep\(1.5\)"):
        evolve(tmp_path, f"{LINE}\ndef build():\n time.sleep(1.5)", timeout=0.05)


def test_a_slow_build_is_shown_before_its_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_SLOW_SETUP_S", 0.1)
    done = evolve(
        tmp_path, LINE.replace("    return model\n", "    return time.sleep(1) or model\n")
    )
    assert "On a: build() in task.py is slow or hung" in done.notes and "sleep(1)" in done.notes


@pytest.mark.parametrize(("times", "outcome"), [(1, "were replaced"), (99, "again and again")])
def test_drift_is_caught_and_repaired(tmp_path, times, outcome):
    task = f"""{LINE}
import sys
left = {times}

def fitness(model, seed):
    global left
    if node == "b" and left:
        left, frame = left - 1, sys._getframe()
        while not hasattr(evaluator := frame.f_locals.get("self"), "_search"):
            frame = frame.f_back
        evaluator._search._mean[0] += 1  # As faulty memory would.
    return -error(model)
"""
    done = evolve(tmp_path, task, "ab", generations=30)
    assert done.saved == evolve(tmp_path / "reference", generations=30).saved
    assert "weights on b drifted" in done.notes and outcome in done.notes


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("del fitness", r"lacks fitness\(model, seed\)"),
        ("build = lambda: 3", "returned int. It must return a torch.nn.Module"),
        ("build = lambda: torch.nn.ReLU()", "no parameter that requires gradients"),
        ("build = lambda: 1 / 0", "(?s)On a: build.*Traceback.*ZeroDivisionError"),
        ("SETTINGS = {'sigma': -1}", "SETTINGS in task.py can't have sigma=-1"),
        ("build = lambda: torch.nn.LazyLinear(1)", "(?s)On a: build.*uninitialized"),
        ("SETTINGS = 3", "must be a dict"),
        ("genome = lambda seed: 1", r"lacks mutate\(genome, seed\)"),
        ("genome = mutate = lambda *_: {1}", "what JSON can't hold"),
        ("genome = mutate = lambda *_: None", "must return the new genome"),
        ("genome = mutate = lambda *_: 1\nSETTINGS = {'method': 'es'}", "can't use a task's own"),
        ("fitness = lambda *_: -float('inf')", "minus infinity"),
    ],
)
def test_a_wrong_task_is_explained(tmp_path, addition, message):
    with pytest.raises(InvalidRequestError, match=message):
        evolve(tmp_path, f"{LINE}\n{addition}")
