"""The deployment store, on a disk that the test can hold up."""

import asyncio
import json
import os
import threading

import pytest

from potluck.cluster.state import Deployment, ModelRef
from potluck.control.persistence import DeploymentStore
from potluck.core.plan import Constraints, LoadOptions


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


@pytest.mark.parametrize("name", ["orders.json", "contexts.json"])
@pytest.mark.parametrize(
    ("text", "reason"), [('{"version": 1, "da', "truncated"), ('{"version": 1, "data": 7}', "int")]
)
def test_an_unreadable_file_is_kept_beside_the_new_one(tmp_path, caplog, name, text, reason):
    (tmp_path / name).write_text(text)
    store = DeploymentStore(tmp_path, restore=True)
    assert not store.restored and not store.contexts
    options = LoadOptions(Constraints(context=512))
    loaded = Deployment(ModelRef("key", "m"), (1, "a"), options, pinned=True)
    store.save([loaded])
    store.close()
    again = DeploymentStore(tmp_path, restore=True)
    assert (again.restored, again.contexts) == ([loaded], {"key": 512})
    assert (tmp_path / f"{name}.damaged").read_text() == text
    (warning,) = caplog.messages
    assert f"{name}.damaged" in warning and reason in warning.partition("(")[2]


def test_unloads_from_before_the_roster_are_kept_for_members_that_may_have_missed_them(tmp_path):
    store = DeploymentStore(tmp_path, restore=True)
    store.save([Deployment(ModelRef("key", "m"), (2, "a"), LoadOptions(), wanted=False)])
    store.close()
    (unknown,) = DeploymentStore(tmp_path, restore=True).roster.members.values()
    assert unknown.loads == {"key"}
    store.save_roster(store.roster)
    store.close()
    assert not DeploymentStore(tmp_path, restore=True).roster.members
