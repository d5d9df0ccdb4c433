"""Checkpoints and `--out` folders lose nothing, wherever a job is stopped."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch

from potluck.core.errors import DiskError, InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.jobs.checkpoints import Checkpoints
from potluck.jobs.out import claim, publishing


def save(checkpoints, step):
    with checkpoints.writing(step) as writer:
        writer.add({"a": torch.full((3,), step), "b": torch.ones(2, dtype=torch.bfloat16)})
        writer.add({"c": torch.tensor(step / 2)})
        writer.record({"position": step})


def step_in(out):
    latest = Checkpoints(out).latest()
    assert latest.names() == ["a", "b", "c"] and latest.tensor("b").dtype == torch.bfloat16
    assert (
        latest.tensor("a").tolist() == [latest.step] * 3 and latest.tensor("c") == latest.step / 2
    )
    assert latest.record(dict[str, int]) == {"position": latest.step}
    return latest.step


def publish(out, **files):
    with publishing(out, last="key") as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def result(out):
    return {p.name: p.read_text() for p in out.iterdir() if p.is_file() and p.name[0] != "."}


def job(out, **options):
    claim(JobSpec(**{"kind": "train", "name": "m", "out": str(out), "settings": {}} | options))


@contextmanager
def kills(out):
    """Returns copies of the folder as a kill would leave it, before each call to the system."""
    copies, numbers = [], itertools.count()
    calls = ("open", "write", "flush", "fsync", "rename", "replace", "unlink", "rmdir", "mkdir")

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in calls:
            copies.append(shutil.copytree(out, out.with_name(f"killed-{next(numbers)}")))

    sys.setprofile(watch)
    try:
        yield copies
    finally:
        sys.setprofile(None)


@pytest.fixture
def out(tmp_path):
    job(tmp_path / "out")
    return tmp_path / "out"


def test_a_kill_while_saving_leaves_the_old_or_the_new(out):
    checkpoints = Checkpoints(out, keep=1)
    save(checkpoints, 1)
    with kills(out) as copies:
        save(checkpoints, 2)
    steps = list(map(step_in, copies))
    assert steps == sorted(steps) and set(steps) == {1, 2}
    for copy in copies:
        job(copy, resume=True)
        save(Checkpoints(copy, keep=1), 3)
        assert step_in(copy) == 3 and len(listed(copy / "checkpoints")) == 1


def test_a_kill_while_publishing_leaves_no_mixture(out):
    old, new = {"key": "1", "both": "1", "gone": "1"}, {"key": "2", "both": "2", "come": "2"}
    save(Checkpoints(out), 1)
    publish(out, **old)
    with kills(out) as copies:
        publish(out, **new)
    loadable = [result(copy) for copy in copies if (copy / "key").exists()]
    assert (loadable[0], loadable[-1]) == (old, new) and all(r in (old, new) for r in loadable)
    for copy in copies:
        job(copy, resume=True)
        publish(copy, **new)
        assert result(copy) == new


def test_the_last_few_are_kept_and_the_last_written_is_the_latest(out):
    checkpoints = Checkpoints(out)
    assert checkpoints.latest() is None
    for step in (10, 20, 30, 30, 25):
        save(checkpoints, step)
    assert step_in(out) == 25 and len(listed(out / "checkpoints")) == 3


@pytest.mark.parametrize("file", ["index.json", "record.json", "00001.safetensors"])
@pytest.mark.parametrize("damage", ["lost", "cut", "flipped"])
def test_damage_falls_back_with_a_note(file, damage, out):
    for step in (1, 2):
        save(Checkpoints(out), step)
    path = out / "checkpoints" / "000002-step-2" / file
    data = path.read_bytes()
    path.unlink()
    if damage != "lost":
        path.write_bytes(data[:-1] + (b"" if damage == "cut" else bytes([data[-1] ^ 1])))
    checkpoints = Checkpoints(out, keep=2)
    assert checkpoints.latest().step == 1 and "000002-step-2 is damaged" in checkpoints.notes[0]
    save(checkpoints, 3)
    assert listed(out / "checkpoints") == ["000001-step-1", "000003-step-3"]


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "newer"), ("", "Every check")])
def test_a_job_never_silently_starts_again(text, message, out):
    save(Checkpoints(out), 1)
    next(out.glob("checkpoints/*/index.json")).write_text(text)
    with pytest.raises(InvalidRequestError, match=message):
        Checkpoints(out).latest()


def test_a_full_disk(out, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(Checkpoints(out), 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DiskError, match=r"No space left.*--resume"):
        save(Checkpoints(out), 2)
    assert step_in(out) == 1 and len(listed(out / "checkpoints")) == 1


def test_a_folder_is_used_again_only_when_asked(out):
    (out / ".DS_Store").touch()
    job(out)  # The first job left nothing.
    save(Checkpoints(out), 1)
    publish(out, key="1")
    with pytest.raises(InvalidRequestError, match=r"--resume.*--overwrite"):
        job(out)
    with pytest.raises(InvalidRequestError, match="potluck train"):
        job(out, kind="evolve", resume=True)
    job(out, resume=True, overwrite=True)
    assert step_in(out) == 1
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(InvalidRequestError, match="no checkpoint"):
        job(out, resume=True)
    job(out, overwrite=True)
    job(out, resume=True)  # As after a crash before the first checkpoint.
    assert result(out) == {"key": "1"}


def test_overwriting_deletes_only_what_a_job_wrote(out):
    save(Checkpoints(out), 1)
    publish(out, key="1", old="1")
    for name in ("notes", "new", "checkpoints/mine"):
        (out / name).write_text("mine")
    job(out, overwrite=True)
    assert Checkpoints(out).latest() is None
    publish(out, key="2", new="2")
    assert result(out) == {"key": "2", "new": "2", "notes": "mine", "new.1.kept": "mine"}
    assert listed(out / "checkpoints") == ["mine"]


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("notes", {}, "not empty"),
        ("notes", {"resume": True}, "no job to resume"),
        ("model.safetensors", {"overwrite": True}, "no job wrote"),
    ],
)
def test_other_peoples_folders(file, options, message, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(InvalidRequestError, match=message):
        job(tmp_path, **options)
    with pytest.raises(InvalidRequestError, match="is a file"):
        job(tmp_path / file, **options)
    with pytest.raises(InvalidRequestError, match="starts from"):
        job(tmp_path, name=str(tmp_path), **options)
    assert listed(tmp_path) == [file]
