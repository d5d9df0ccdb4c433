"""A model in stages, each in its own process, against plain transformers and peft in one."""

from collections import Counter
from contextlib import closing

import pytest

from potluck.core.errors import InvalidRequestError
from potluck.jobs.channel import Gone, Interrupted
from tests.train.pipeline import work
from tests.train.pipeline.ranks import Ranks
from tests.train.pipeline.reference import (
    ALL_LINEAR,
    FAMILIES,
    LORA,
    Case,
    assert_same,
    base_weights,
    expected,
    packed_rows,
)

THREE = (0, 1, 3, 4)


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(3)) as started:
        yield started


def compare(ranks, case):
    results = ranks.run(len(case.cuts) - 1, work.train, case)
    loss, gradients = expected(case, packed_rows(4))
    assert_same({k: v for result in results for k, v in result["gradients"].items()}, gradients)
    assert sum(len(result["gradients"]) for result in results) == len(gradients)
    *others, last = results
    assert last["loss"] == pytest.approx(loss, abs=1e-5)
    held_out = packed_rows(5, seed=2)
    summed = expected(case, held_out)[0] * held_out.counted
    assert last["evaluation"] == (pytest.approx(summed, rel=1e-5), held_out.counted)
    assert last["nothing"] == (0, 0)
    assert all(result["loss"] is result["evaluation"] is None for result in others)
    assert {result["total"] for result in results} == {int("1" * len(results))}
    assert not any(result["unpickled"] for result in results)
    return results


@pytest.mark.parametrize(("tied", "lora"), [(True, None), (False, None), (True, LORA)])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_gradients_equal_one_process(ranks, kind, tied, lora):
    compare(ranks, Case(kind, tied, lora, cuts=THREE if tied else (0, 3, 4)))


@pytest.mark.parametrize("kind", [*FAMILIES, "mistral"])
def test_other_families_give_transformers_gradients_in_stages(ranks, kind):
    compare(ranks, Case(kind, cuts=THREE, micro_rows=2))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_a_hybrid_that_recomputes_learns_an_adapter_in_stages(ranks, kind):
    compare(ranks, Case(kind, lora=ALL_LINEAR, cuts=(0, 2, 4), recompute=True))


@pytest.mark.parametrize(
    "case",
    [
        Case("qwen2", cuts=THREE, recompute=True),
        Case("qwen3", lora=LORA, cuts=THREE, recompute=True),
        Case(cuts=(0, 1, 4), micro_rows=2),
        Case(cuts=THREE, micro_rows=2),
        Case(lora=LORA, cuts=(0, 4, 4)),
    ],
    ids=["recompute", "lora-recompute", "two-rows", "few-micro-batches", "head-alone"],
)
def test_other_arrangements_give_the_same_gradients(ranks, case):
    compare(ranks, case)


def test_gloo_gives_the_same_and_listens_on_the_nodes_address_only(ranks):
    results = compare(ranks, Case(cuts=THREE, backend="gloo"))
    assert [result["listening"] for result in results] == [{"127.0.0.1"}] * 3


def test_a_rank_fetches_its_own_tensors_only_and_opens_no_port(ranks):
    case = Case(tied=False, cuts=THREE)
    results = ranks.run(3, work.train, case)
    assert Counter(name for r in results for name in r["fetched"]) == Counter(
        base_weights(case).keys()
    )
    assert all(name.startswith("model.layers.0.") for name in results[0]["fetched"])
    assert not any(result["listening"] for result in results)


def test_pickles_would_be_noticed(ranks):
    assert ranks.run(2, work.train_without_declared_shapes, Case(cuts=(0, 2, 4)))[1]


def test_tensors_are_matched_by_source_and_tag(ranks):
    found = ranks.run(3, work.exchange)[0]
    assert found == [[2, 6, 1], [1, 6, 1], [1, 5, 0], [2, 5, 0], [2, 5, 2], [1, 5, 2]]


@pytest.mark.parametrize("backend", ["mesh", "gloo"])
@pytest.mark.parametrize("stalled", [1, 2])
def test_an_interrupt_frees_waiting_ranks_to_build_another_runner(ranks, backend, stalled):
    case = Case(cuts=THREE, backend=backend)
    ranks.start(3, work.stall, case, stalled)
    results = [ranks.result(rank) for rank in range(3)]
    assert results.pop(stalled) is None
    assert [result.kind for result in results] == [Interrupted] * 2
    compare(ranks, case)


@pytest.mark.parametrize("backend", ["mesh", "gloo"])
def test_every_rank_learns_of_a_death_and_not_only_its_neighbour(backend):
    with closing(Ranks(3)) as own:
        own.start(3, work.die, Case(lora=LORA, cuts=THREE, backend=backend), 0)
        assert own.result(0) is None
        own.processes[0].kill()
        own.announce_death(0)
        assert [own.result(rank).kind for rank in (1, 2)] == [Gone] * 2


def test_nccl_is_refused_on_a_cpu(ranks):
    ranks.start(2, work.train, Case(cuts=(0, 2, 4), backend="nccl"))
    for result in ranks.result(0), ranks.result(1):
        assert result.kind is InvalidRequestError
        assert "--backend gloo" in result.text
