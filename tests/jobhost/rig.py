"""Running the jobs of kinds/sample_jobs.py on real nodes."""

import json
import os
import time
from pathlib import Path

import psutil

from potluck.core.jobs import JobSpec

KINDS = str(Path(__file__).parent / "kinds")
SAMPLE_JOBS_ENV = {
    "PYTHONPATH": os.pathsep.join(filter(None, [KINDS, os.environ.get("PYTHONPATH")]))
}


def sample_job(name, out, *, runs_code=False, resume=False, **settings):
    settings = {"sample": name, **settings}
    flags = {"runs_code": runs_code, "resume": resume}
    return JobSpec(kind="train", name=name, out=str(out), settings=settings, **flags)


def run(client, spec):
    return client.wait_job(client.submit(spec).id).result


def until(check, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def counting(client, id, *, unlike=()):
    """The ids of a `count` job's processes once it counts: the leader, workers, their children."""

    def check():
        notes = [n for n in client.job(id).status.notes if n.startswith("pids ")]
        pids = json.loads(notes[0].removeprefix("pids ")) if notes else None
        return pids != unlike and pids

    return until(check)


def all_end(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return until(lambda: not any(map(alive, pids)))
