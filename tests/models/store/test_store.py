import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from xxhash import xxh3_128_digest

from potluck.core.errors import (
    BadModelError,
    BusyError,
    CancelledError,
    DiskError,
    InvalidRequestError,
    ModelNotFoundError,
    UnavailableError,
)
from tests.support.libraries import cancel_at, file_of, names, pull, split_gguf

TENSOR = "blk.0.attn_q.weight"


def flip_a_bit(path, offset=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_listing_and_removing(library, originals, kind):
    manifest = library.resolve(f"org/{kind}")
    assert library.resolve(f"org/{kind}:{manifest.quant.lower()}").key == manifest.key
    assert library.models() == []
    with pytest.raises(ModelNotFoundError):
        library.resolve(f"org/{kind}", download=False)
    library.fetch(manifest, [], None)
    assert library.models()[0].held_bytes == 0
    expected = originals.tensors[kind][TENSOR]
    pull(library, manifest, [TENSOR])
    at = library.locate(manifest, [TENSOR])[TENSOR]
    assert Path(at.path).read_bytes()[at.offset : at.offset + len(expected)] == expected
    assert at.digest == xxh3_128_digest(expected)
    (model,) = library.models()
    assert (model.name, model.architecture) == (f"org/{kind}", "llama")
    assert model.held_bytes == len(expected) < model.disk_bytes
    with pytest.raises(UnavailableError, match="not on this machine"):
        library.locate(manifest, ["blk.1.attn_q.weight"])
    assert library.remove(f"org/{kind}:{manifest.quant}") == model.disk_bytes
    assert library.models() == []
    with pytest.raises(ModelNotFoundError):
        library.remove(f"org/{kind}")


def test_each_quantisation_is_a_model_of_its_own(library):
    default, half = library.resolve("org/safetensors"), library.resolve("org/safetensors:f16")
    assert default.key != half.key
    assert len(pull(library, half)[TENSOR]) > len(pull(library, default)[TENSOR])
    library.remove(default.key)
    assert [model.name for model in library.models()] == ["org/safetensors:F16"]


def test_a_model_is_not_removed_under_a_fetch(library):
    manifest = library.resolve("org/gguf")
    with pytest.raises(BusyError):
        library.fetch(manifest, [TENSOR], lambda progress: library.remove("org/gguf"))


def test_a_path_is_only_ever_read(hub, library, originals, kind, own_copy):
    paths = [own_copy, *own_copy.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    times = [path.stat().st_mtime_ns for path in paths]
    manifest = library.resolve(str(own_copy))
    assert pull(library, manifest) == originals.tensors[kind]
    assert (file_of(library, manifest, TENSOR) == own_copy) == (kind == "gguf")
    library.remove(str(own_copy))
    assert [path.stat().st_mtime_ns for path in paths] == times
    assert hub.requests == []


def test_a_changed_file_is_a_new_revision(members, library, kind, own_copy):
    old = library.resolve(str(own_copy))
    library.fetch(old, [], None)
    weights = own_copy if kind == "gguf" else own_copy / "model.safetensors"
    later = weights.stat().st_mtime + 5
    flip_a_bit(weights, -1)
    os.utime(weights, (later, later))
    with pytest.raises(BadModelError, match="has changed"):
        pull(library, old)
    new = library.resolve(str(own_copy), download=False)
    library.fetch(new, [], None)
    assert [model.key for model in library.models()] == [new.key, old.key]
    assert [model.key for model in members.start("a").models()] == [new.key]


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a file's name")
def test_a_colon_in_a_file_name(library, originals, tmp_path):
    path = shutil.copy(originals.gguf, tmp_path / "llama3:8b.gguf")
    manifest = library.manifest(library.resolve(str(path)).key)
    assert file_of(library, manifest, TENSOR) == path


def test_a_model_in_parts(library, originals, tmp_path):
    parts = split_gguf(originals.gguf, tmp_path / "parts", "m", 3)
    for path in (parts[1], parts[0].parent):
        manifest = library.resolve(str(path))
        assert pull(library, manifest) == originals.tensors["gguf"]
        assert not any(key.startswith("split.") for key in manifest.header.metadata)
    alone = parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(BadModelError, match="part 1 of 3"):
        library.resolve(str(alone))
    with pytest.raises(BadModelError, match=r"m-00001-of-00003\.gguf is missing"):
        library.resolve(str(parts[1]))


def test_bad_paths(library, originals, tmp_path):
    (tmp_path / "short.gguf").write_bytes(originals.gguf.read_bytes()[:-100])
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "empty").mkdir()
    for name, error, words in [
        (tmp_path / "short.gguf", BadModelError, "truncated"),
        (tmp_path / "page.gguf", BadModelError, "not a GGUF"),
        (tmp_path / "empty", BadModelError, "neither"),
        (tmp_path / "absent.gguf", ModelNotFoundError, "Check the path"),
        (f"{originals.gguf}:Q8_0", InvalidRequestError, "Leave out :Q8_0"),
        (originals.safetensors / "model.safetensors", InvalidRequestError, "its folder"),
    ]:
        with pytest.raises(error, match=words):
            library.resolve(str(name))


def test_a_damaged_tensor_is_noticed_and_fetched_again(hub, library, originals, kind):
    manifest = library.resolve(f"org/{kind}")
    pull(library, manifest)
    hub.sent.clear()
    flip_a_bit(file_of(library, manifest, TENSOR))
    assert pull(library, manifest) == originals.tensors[kind]
    assert hub.sent_bytes == manifest.extents[TENSOR].length


def test_a_damaged_unfinished_tensor_and_manifest_are_not_used(members, library, originals):
    manifest = library.resolve("org/gguf")
    with pytest.raises(CancelledError):
        library.fetch(manifest, ["token_embd.weight"], cancel_at(1))
    (part,) = members.root.rglob("*.part")
    flip_a_bit(part)
    flip_a_bit(next(members.root.rglob("manifest")), 2000)
    assert library.resolve("org/gguf") == manifest
    assert pull(library, manifest) == originals.tensors["gguf"]


def edited(change):
    return lambda path: path.write_text(json.dumps(change(json.loads(path.read_text()))))


def renamed(field):
    return edited(lambda entry: {"other" if k == field else k: v for k, v in entry.items()})


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "missing": Path.unlink,
    "unreadable": lambda path: (path.unlink(), path.mkdir()),
    "newer": edited(lambda entry: {"version": 2, "data": entry}),
    "renamed": renamed("quant"),
    "renamed flag": lambda path: (
        edited(lambda entry: entry | {"added_at": 1.0})(path),  # Too old to keep if unlisted.
        renamed("listed")(path),
    ),
    "another key": edited(lambda entry: entry | {"key": "0" * 16}),
    "no name": edited(lambda entry: entry | {"name": "?"}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(hub, members, library, originals, caplog, damage):
    pull(library, library.resolve("org/gguf"))
    (before,) = library.models()
    path = next(members.root.rglob("entry.json"))
    DAMAGE[damage](path)
    hub.requests.clear()
    for _ in range(2):
        library = members.start("a")
    (warning,) = caplog.messages
    assert str(path) in warning
    assert "pull it again" in warning
    assert path.with_name("entry.json.damaged").exists() == (damage != "missing")
    (after,) = library.models()
    assert (after.name, after.key, after.held_bytes) == ("org/gguf", before.key, before.held_bytes)
    assert pull(library, library.resolve("org/gguf", download=False)) == originals.tensors["gguf"]
    assert hub.requests == []
    library.remove("org/gguf")
    assert not path.parent.exists()


def test_a_rebuilt_entry_still_reads_the_users_file(members, library, originals):
    manifest = library.resolve(str(originals.gguf))
    library.fetch(manifest, [], None)
    renamed("quant")(next(members.root.rglob("entry.json")))
    assert file_of(members.start("a"), manifest, TENSOR) == originals.gguf


@pytest.mark.parametrize("files", [["manifest"], ["entry.json", "manifest"]], ids="+".join)
def test_tensors_outlast_a_damaged_manifest(hub, members, library, originals, caplog, files):
    manifest = library.resolve("org/gguf")
    pull(library, manifest)
    folder = next(members.root.rglob("manifest")).parent
    for file in files:
        DAMAGE["truncated"](folder / file)
    assert members.start("a").resolve("org/gguf") == manifest
    (warning,) = caplog.messages
    assert str(folder / files[0]) in warning
    assert "again, which reuses the tensors" in warning
    library = members.start("a")
    assert [model.key for model in library.models()] == [manifest.key]
    hub.sent.clear()
    assert pull(library, manifest) == originals.tensors["gguf"]
    assert hub.sent_bytes == 0


def test_a_model_that_nothing_describes_can_be_removed(members, library):
    manifest = library.resolve("org/gguf")
    pull(library, manifest, [TENSOR])
    folder = next(members.root.rglob("manifest")).parent
    for file in ("entry.json", "manifest"):
        DAMAGE["empty"](folder / file)
    assert members.start("a").remove(manifest.key) >= manifest.tensor(TENSOR).nbytes
    assert not folder.exists()


def test_an_interrupted_removal_is_finished(members, library, monkeypatch):
    pull(library, library.resolve("org/gguf"), [TENSOR])
    folder = next(members.root.rglob("manifest")).parent
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda path, ignore_errors: None)
        library.remove("org/gguf")
    assert folder.exists()
    assert members.start("a").models() == []
    assert not folder.exists()


def test_a_damaged_version_file_names_itself(members, library):
    library.fetch(library.resolve("org/gguf"), [], None)
    (members.root / "a" / "version").write_text("")
    with pytest.raises(DiskError, match="version is damaged"):
        members.start("a")
    (members.root / "a" / "version").unlink()
    assert [model.name for model in members.start("a").models()] == ["org/gguf"]


def test_too_little_space_is_found_before_downloading(hub, library, monkeypatch):
    manifest = library.resolve("org/gguf")
    hub.requests.clear()
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(total=1 << 40, free=1 << 20)
    )
    with pytest.raises(DiskError, match=r"needs \d+ MiB.*has 1 MiB free"):
        pull(library, manifest)
    assert hub.requests == []


def test_a_disk_that_fills_meanwhile(library, originals, kind, monkeypatch):
    manifest = library.resolve(f"org/{kind}")
    library.fetch(manifest, [], None)
    real_open, appends = Path.open, iter(range(9))

    def open_until_full(path, mode="r", *args, **options):
        if mode == "ab" and next(appends, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_until_full)
        with pytest.raises(DiskError, match="disk is full"):
            library.fetch(manifest, names(manifest), lambda progress: None)
    assert pull(library, manifest) == originals.tensors[kind]


def test_opening_deletes_an_earlier_releases_scratch_and_refuses_a_newer_store(members, library):
    (scratch := members.root / "a" / "scratch").mkdir()
    (scratch / "slice.gguf").touch()
    members.start("a")
    assert not scratch.exists()
    (members.root / "a" / "version").write_text("2\n")
    with pytest.raises(DiskError, match="newer version"):
        members.start("a")
