"""The deployment store, on a disk that the test can hold up."""

import asyncio
import json
import os
import threading

from potluck.cluster.state import Deployment, ModelRef
from potluck.control.persistence import DeploymentStore
from potluck.core.plan import LoadOptions


def deployment(count):
    return Deployment(ModelRef("key", "m"), (count, "a"), LoadOptions())


def test_a_slow_disk_holds_up_only_a_flush_and_gets_only_the_latest_value(tmp_path, monkeypatch):
    began, released, syncs = threading.Event(), threading.Event(), []

    def slow_fsync(_):
        syncs.append(threading.current_thread())
        began.set()
        assert released.wait(30)

    async def scenario():
        store = DeploymentStore(tmp_path, restore=True)
        store.save([deployment(1)])
        assert began.wait(30)
        for count in range(2, 10):
            store.save([deployment(count)])
        flush = asyncio.create_task(store.flush())
        assert not (await asyncio.wait([flush], timeout=0.05))[0]
        released.set()
        await flush

    monkeypatch.setattr(os, "fsync", slow_fsync)
    asyncio.run(scenario())
    assert len(syncs) == 2 and threading.current_thread() not in syncs
    assert DeploymentStore(tmp_path, restore=True).restored == [deployment(9)]


def test_closing_writes_what_is_left_under_the_stored_names(tmp_path):
    store = DeploymentStore(tmp_path, restore=True)
    store.save([deployment(3)])
    store.close()
    (stored,) = json.loads((tmp_path / "orders.json").read_text())["data"]
    assert stored["stamp"] == [3, "a"] and "wishes" in stored["options"]
