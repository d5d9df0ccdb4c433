"""The disk's cap and reserve, and tensors prefetched in case a node is lost."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from potluck.core.errors import CancelledError, DiskError, UnavailableError
from potluck.core.units import GIB
from potluck.models.store import store
from tests.support.libraries import names, pull

TENSOR = "blk.0.attn_q.weight"


def quietly(progress):
    pass


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def with_free(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=free))


def test_held_is_what_needs_no_network(library, kind, own_copy):
    remote, own = library.resolve(f"org/{kind}"), library.resolve(str(own_copy))
    assert library.held(remote) == set()
    pull(library, remote, [TENSOR])
    assert library.held(remote) == {TENSOR}
    assert library.held(own) == set(names(own))


def test_prefetched_tensors_come_from_peers_and_never_from_the_hub(hub, members, library, kind):
    manifest = library.resolve(f"org/{kind}")
    expected = pull(library, manifest, [TENSOR])
    b = members.start("b")
    hub.requests.clear()
    with pytest.raises(UnavailableError):
        b.fetch(manifest, names(manifest), quietly, prefetch=True)
    assert b.held(manifest) == {TENSOR}
    assert pull(b, manifest, [TENSOR]) == expected
    assert hub.requests == []


@pytest.mark.parametrize("other", ["fetch", "remove"])
def test_a_prefetch_is_preempted(members, library, other):
    manifest = library.resolve("org/gguf")
    pull(library, manifest)
    b, begun = members.start("b"), threading.Event()

    def slowly(progress):
        begun.set()
        time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        prefetch = pool.submit(b.fetch, manifest, names(manifest), slowly, prefetch=True)
        begun.wait()
        assert pull(b, manifest, [TENSOR]) if other == "fetch" else b.remove(manifest.key)
        with pytest.raises(CancelledError):
            prefetch.result()


def test_prefetched_tensors_are_evicted_unless_they_have_been_needed(members, library, originals):
    first, second = library.resolve("org/gguf"), library.resolve("org/safetensors")
    pull(library, first)
    pull(library, second)
    cap = sum(model.disk_bytes for model in library.models()) - 10_000
    b = members.start("b", cap)
    b.fetch(first, names(first), quietly, prefetch=True)
    pull(b, first, [TENSOR])
    b.fetch(first, names(first), quietly, prefetch=True)
    b = members.start("b", cap)
    assert b.held(first) == set(names(first))
    assert pull(b, second) == originals.tensors["safetensors"]
    assert b.held(first) == {TENSOR}
    with pytest.raises(DiskError, match="--disk"):
        b.fetch(first, names(first), quietly, prefetch=True)


def test_a_reserve_stays_free_and_a_larger_one_for_prefetched_tensors(
    library, originals, monkeypatch
):
    manifest = library.resolve(str(originals.safetensors))
    with_free(monkeypatch, 10 * GIB)
    with pytest.raises(DiskError, match="must stay"):
        library.fetch(manifest, [TENSOR], quietly, prefetch=True)
    assert pull(library, manifest, [TENSOR])
    with_free(monkeypatch, GIB)
    with pytest.raises(DiskError, match="must stay"):
        pull(library, manifest)
    with pytest.raises(DiskError, match="must stay"):
        library.resolve("org/gguf")


def test_the_cap_counts_what_a_running_fetch_has_yet_to_write(members, originals):
    cap = sum(map(len, originals.tensors["gguf"].values())) + 500_000
    library = members.start("capped", cap)
    first, second = library.resolve("org/gguf"), library.resolve("org/safetensors")
    refusals = []

    def pull_the_second(progress):
        if not refusals:
            with pytest.raises(DiskError, match="--disk") as refusal:
                pull(library, second)
            refusals.append(refusal)

    library.fetch(first, names(first), pull_the_second)
    assert refusals and size(members.root / "capped") <= cap
    library.remove("org/gguf")
    assert pull(library, second) == originals.tensors["safetensors"]


def test_unlisted_models_do_not_pile_up(members, library, monkeypatch):
    monkeypatch.setattr(store, "MAX_UNLISTED", 2)
    pull(library, library.resolve("org/gguf"), [TENSOR])
    keys = [library.resolve(f"org/safetensors:{q}").key for q in ("F16", "F32", "Q8_0", "Q4_0")]
    kept = {path.name for path in (members.root / "a" / "models").iterdir()}
    assert kept == {library.models()[0].key, *keys[-2:]}


def test_the_latest_model_stays_the_latest_when_the_clock_goes_back(library, monkeypatch):
    first, second = library.resolve("org/gguf"), library.resolve("org/safetensors")
    library.fetch(first, [], quietly)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    library.fetch(second, [], quietly)
    assert [model.key for model in library.models()] == [second.key, first.key]
