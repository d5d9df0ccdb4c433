"""The job store, on a disk that the test can hold up."""

import asyncio
import os
import threading
from types import SimpleNamespace

import pytest

from potluck.core.errors import DiskError
from potluck.core.jobs import JobSpec, JobView
from potluck.jobhost.store import JobRecord, JobStore


def record(id, state="running"):
    job = {"kind": "train", "name": "model", "out": "/out"}
    view = JobView(id=id, submitter="a", state=state, started_at=0.0, **job)
    return JobRecord(JobSpec(settings={}, **job), view)


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(began=threading.Event(), released=threading.Event())

    def slow_fsync(_):
        disk.began.set()
        assert disk.released.wait(30)

    monkeypatch.setattr(os, "fsync", slow_fsync)
    return disk


def test_a_slow_disk_holds_up_only_a_flush_and_changes_keep_their_order(tmp_path, disk):
    store, done = JobStore(tmp_path), record("1", "done")

    async def scenario():
        store.save(record("1"))
        store.save(record("2"))
        store.save(done)
        store.delete("2")
        flush = asyncio.create_task(store.flush())
        assert not (await asyncio.wait([flush], timeout=0.05))[0]
        disk.released.set()
        await flush

    asyncio.run(scenario())
    assert store.read() == [done]


def test_a_submission_that_is_abandoned_during_its_write_leaves_no_record(tmp_path, disk):
    store = JobStore(tmp_path)

    async def scenario():
        create = asyncio.create_task(store.create(record("1")))
        assert await asyncio.to_thread(disk.began.wait, 30)
        create.cancel()
        await asyncio.wait([create])

    asyncio.run(scenario())
    disk.released.set()
    store.close()
    assert store.read() == []


def test_an_unwritable_folder_refuses_a_new_job_and_only_warns_of_a_running_one(tmp_path, caplog):
    store = JobStore(tmp_path)
    store.folder.touch()
    with pytest.raises(DiskError, match="POTLUCK_HOME"):
        asyncio.run(store.create(record("1")))
    store.save(record("1"))
    store.close()
    assert [entry.levelname for entry in caplog.records] == ["WARNING"]
