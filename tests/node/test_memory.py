"""What a node offers of each pool, with GPUs that are only figures."""

import pytest

from potluck.core.errors import UnavailableError
from potluck.core.hardware import RAM, budget_pool
from potluck.core.memory import HELPER_BYTES, NODE_BYTES
from potluck.core.units import GIB, MIB
from potluck.engine.devices import MemoryPool
from potluck.node import memory
from potluck.node.memory import MemoryBudget

GPU = "CUDA0"


@pytest.fixture(autouse=True)
def plenty_of_ram(monkeypatch):
    monkeypatch.setattr(memory, "free_ram", lambda: 60 * GIB)


def budget_of(pools, cap=None):
    """Later polls read `pools` as it then is."""
    pools[RAM] = MemoryPool(60 * GIB, 64 * GIB)
    return MemoryBudget(cap, dict(pools), lambda: pools)


def offered(budget, pool=GPU, held=None):
    return budget.available(held or {}, NODE_BYTES + HELPER_BYTES)[pool]


@pytest.mark.parametrize(("total", "spare"), [(24, 1024), (2, 512), (1, 400)])
def test_a_card_keeps_some_memory_spare(total, spare):
    budget = budget_of({GPU: MemoryPool(total * GIB, total * GIB)})
    assert offered(budget) == total * GIB - spare * MIB


def test_what_a_stage_took_since_the_last_poll_is_not_offered_twice():
    pools = {GPU: MemoryPool(20 * GIB, 24 * GIB)}
    budget = budget_of(pools)
    assert offered(budget, held={GPU: 10 * GIB}) == 19 * GIB
    pools[GPU] = MemoryPool(7 * GIB, 24 * GIB)  # The stage has 10, and a game has taken 3.
    budget.refresh(lambda: {GPU: 10 * GIB})
    assert offered(budget) == offered(budget, held={GPU: 10 * GIB}) == 16 * GIB


def test_the_spare_memory_stays_spare_where_the_driver_always_says_that_all_is_free():
    budget = budget_of({GPU: MemoryPool(24 * GIB, 24 * GIB)})
    budget.refresh(lambda: {GPU: 10 * GIB})
    assert offered(budget) == 23 * GIB


@pytest.mark.parametrize("held", [[None], [{}, None], [{}, {GPU: GIB}]])
def test_a_poll_is_dropped_if_stages_load_meanwhile(held):
    pools = {GPU: MemoryPool(20 * GIB, 24 * GIB)}
    budget = budget_of(pools)
    pools[GPU] = MemoryPool(2 * GIB, 24 * GIB)
    budget.refresh(iter(held).__next__)
    assert offered(budget) == 19 * GIB


def test_a_full_card_that_reports_nothing_keeps_what_its_stages_hold():
    pools = {GPU: MemoryPool(24 * GIB, 24 * GIB)}
    budget = budget_of(pools)
    pools[GPU] = MemoryPool(0, 0)
    budget.refresh(lambda: {GPU: 23 * GIB})
    assert offered(budget) == 23 * GIB and budget.limits()[GPU] == 24 * GIB


def test_a_card_that_was_full_at_the_start_is_offered_once_it_is_free():
    pools = {GPU: MemoryPool(0, 0)}
    budget = budget_of(pools)
    assert offered(budget) == 0
    pools[GPU] = MemoryPool(24 * GIB, 24 * GIB)
    budget.refresh(dict)
    assert offered(budget) == 23 * GIB <= budget.limits()[GPU]


def test_a_poll_that_fails_changes_nothing():
    def poll():
        raise UnavailableError("The driver crashed.")

    pools = {RAM: MemoryPool(GIB, GIB), GPU: MemoryPool(20 * GIB, 24 * GIB)}
    budget = MemoryBudget(None, pools, poll)
    budget.refresh(dict)
    assert offered(budget) == 19 * GIB


def test_the_cap_holds_for_every_pool_and_counts_the_nodes_own_processes():
    unified = budget_pool("MTL0")
    budget = budget_of({unified: MemoryPool(48 * GIB, 48 * GIB)}, cap=8 * GIB)
    held = {RAM: 7 * GIB, unified: 7 * GIB}
    budget.refresh(lambda: held)
    assert offered(budget, unified, held) == 8 * GIB
    assert offered(budget, RAM, held) == budget.limits()[RAM] == 8 * GIB - NODE_BYTES - HELPER_BYTES


def test_an_integrated_gpus_budget_does_not_cap_the_cpu():
    integrated = budget_pool("Vulkan0")
    budget = budget_of({integrated: MemoryPool(2 * GIB, 2 * GIB)})
    assert offered(budget, integrated) == 2 * GIB and offered(budget, RAM) > 59 * GIB
