import datetime
import http.server
import ipaddress
import shutil
import ssl
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    ModelNotFoundError,
    UnavailableError,
)
from potluck.core.units import MIB
from potluck.models.store.tensor_file import MARK_EVERY_BYTES
from tests.engine.chain import layout_here
from tests.support.libraries import cancel_at, names, pull, split_gguf
from tests.support.random_models import random_model


def source_bytes(manifest):
    return sum(extent.length for extent in manifest.extents.values())


def test_three_nodes_fetch_a_third_each_and_nothing_when_the_cuts_move(
    hub, members, originals, kind
):
    nodes = [members.start(name) for name in "abc"]
    resolved = nodes[0].resolve(f"org/{kind}")
    key, layout = resolved.key, layout_here(resolved.header)

    def load(cuts):
        def stage(node, first, end):
            return pull(node, node.manifest(key), layout.needed_by(first, end))

        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(stage, nodes, cuts, cuts[1:]))
        assert parts[0] | parts[1] | parts[2] == originals.tensors[kind]

    load([0, 2, 4, 6])
    assert hub.sent_bytes <= 1.1 * source_bytes(nodes[0].manifest(key))
    assert all(m.held_bytes < 0.6 * m.total_bytes for node in nodes for m in node.models())
    hub.requests.clear()
    load([0, 1, 5, 6])
    load([0, 4, 5, 6])
    assert hub.requests == []


def test_adjacent_tensors_share_a_request_and_others_are_left_alone(hub, library, kind):
    manifest = library.resolve(f"org/{kind}")
    hub.sent.clear()
    hub.requests.clear()
    got = pull(library, manifest, [n for n in names(manifest) if n.startswith(("blk.1", "blk.4"))])
    assert len(hub.sent) == 2
    assert hub.sent_bytes == sum(manifest.extents[name].length for name in got)
    assert [origin for origin, _, _ in hub.requests] == ["hub", "cdn", "cdn"]


def test_faults_cost_no_byte_twice(hub, library, originals, kind):
    manifest = library.resolve(f"org/{kind}")
    hub.sent.clear()
    hub.faults.extend([("status", 429, {"Retry-After": "0"}), ("status", 503, {}), ("expire",)])
    hub.faults.extend([("cut", 100_001)] * 12 + [("expire",), ("cut", 0)])
    assert pull(library, manifest) == originals.tensors[kind]
    assert not hub.faults
    assert hub.sent_bytes == source_bytes(manifest)


def test_the_wrong_range_is_not_trusted(hub, library, originals):
    manifest = library.resolve("org/gguf")
    hub.faults.append(("shift",))
    assert pull(library, manifest) == originals.tensors["gguf"]


@pytest.mark.parametrize("headers", [{"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}])
def test_a_rate_limit_is_waited_out_and_the_wait_can_be_cancelled(hub, library, headers):
    manifest = library.resolve("org/gguf")
    hub.sent.clear()
    hub.faults.append(("status", 429, headers))
    reports = []

    def report(progress):
        reports.append(progress)
        if len(reports) == 2:
            raise CancelledError("Enough.")

    with pytest.raises(CancelledError):
        library.fetch(manifest, names(manifest), report)
    assert hub.sent == []


@pytest.mark.parametrize("faults", [[(500, {})] * 20, [(429, {"Retry-After": "86400"})]])
def test_retries_end(hub, library, faults):
    manifest = library.resolve("org/gguf")
    hub.faults.extend(("status", *fault) for fault in faults)
    with pytest.raises(UnavailableError, match=str(faults[0][0])):
        pull(library, manifest)


def test_a_server_that_ignores_ranges_sends_the_file_once(hub, library, originals, kind):
    hub.ignore_ranges = True
    manifest = library.resolve(f"org/{kind}")
    hub.requests.clear()
    wanted = names(manifest)[::2]
    assert pull(library, manifest, wanted) == {n: originals.tensors[kind][n] for n in wanted}
    assert [origin for origin, _, _ in hub.requests] == ["hub", "cdn"]


def test_a_cancelled_fetch_resumes_inside_a_tensor(hub, members, originals, kind):
    tensor = "token_embd.weight"
    manifest = members.start("a").resolve(f"org/{kind}")
    hub.faults.append(("cut", 50_000))
    with pytest.raises(CancelledError):
        members.start("a").fetch(manifest, [tensor], cancel_at(1))
    hub.sent.clear()
    assert pull(members.start("a"), manifest, [tensor])[tensor] == originals.tensors[kind][tensor]
    assert hub.sent[-1][1] > manifest.extents[tensor].start


@pytest.fixture
def large(hub, tmp_path):
    """A repository whose embedding table takes 32 MiB."""
    (tmp_path / "large").mkdir()
    path = tmp_path / "large" / "large.gguf"
    random_model(path, layers=1, width=512, vocabulary=16384, tokenizer=False, tied=True)
    hub.publish("org/large", path.parent)
    return path


def test_a_killed_process_loses_little(hub, members, large):
    script = """
import os, sys, types, pathlib
from potluck.models.library import Library
alone = types.SimpleNamespace(peers=list, serve_blocking=lambda method, handler: None)
library = Library(pathlib.Path(sys.argv[1]), None, alone)
def report(progress):
    if progress.done_bytes > 22 << 20:
        os._exit(9)
library.fetch(library.resolve("org/large"), ["token_embd.weight"], report)
"""
    assert subprocess.run([sys.executable, "-c", script, members.root / "a"]).returncode == 9
    library = members.start("a")
    manifest = library.resolve("org/large", download=False)
    data = pull(library, manifest, ["token_embd.weight"])["token_embd.weight"]
    extent = manifest.extents["token_embd.weight"]
    assert data == large.read_bytes()[extent.start : extent.end]
    assert hub.sent[-1][1] - extent.start > 22 * MIB - MARK_EVERY_BYTES


def test_memory_does_not_grow_with_a_tensor(members, large):
    for name in "ab":  # From the hub, then from a peer.
        library = members.start(name)
        manifest = library.resolve("org/large")
        tracemalloc.start()
        library.fetch(manifest, ["token_embd.weight"], lambda progress: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 24 * MIB


def test_simultaneous_fetches_download_once(hub, library, originals, kind):
    manifest = library.resolve(f"org/{kind}")
    hub.sent.clear()
    together = threading.Barrier(4)

    def fetch(_):
        together.wait()
        return pull(library, manifest)

    with ThreadPoolExecutor(4) as pool:
        assert all(got == originals.tensors[kind] for got in pool.map(fetch, range(4)))
    assert hub.sent_bytes == source_bytes(manifest)


def test_progress_rises_to_the_total(library, kind):
    manifest = library.resolve(f"org/{kind}")
    reports = []
    library.fetch(manifest, names(manifest), reports.append)
    done = [progress.done_bytes for progress in reports]
    assert done == sorted(done)
    assert done[-1] == reports[0].total_bytes == library.models()[0].total_bytes


def test_the_token_opens_a_gate_and_stays_with_the_hub(hub, members, monkeypatch, tmp_path):
    hub.token = "hf_secret"
    with pytest.raises(ModelNotFoundError, match=r"gated.*HF_TOKEN"):
        members.start("a").resolve("org/gguf")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("\ufeffhf_secret\r\n", "utf-8")
    members.start("a").resolve("org/gguf")
    (tmp_path / "hf" / "token").write_text("hf_stale")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    library = members.start("a")
    pull(library, library.resolve("org/safetensors"))
    assert {token for origin, _, token in hub.requests if origin == "cdn"} == {None}


def test_unknown_models(hub, library):
    with pytest.raises(ModelNotFoundError, match="org/nothing was not found"):
        library.resolve("org/nothing")
    hub.requests.clear()
    with pytest.raises(ModelNotFoundError, match="potluck pull org/gguf"):
        library.resolve("org/gguf", download=False)
    assert hub.requests == []


def test_parts_in_a_subfolder(hub, library, originals, tmp_path):
    parts = split_gguf(originals.gguf, tmp_path / "repo" / "Q8_0", "my model-Q8_0", 6)
    hub.publish("org/parts", tmp_path / "repo")
    assert pull(library, library.resolve("org/parts:q8_0")) == originals.tensors["gguf"]
    parts[4].unlink()
    hub.publish("org/short", tmp_path / "repo")
    with pytest.raises(BadModelError, match=r"00005-of-00006\.gguf is missing"):
        library.resolve("org/short")


def test_members_keep_to_one_revision_until_told_to_refresh(hub, members, originals, tmp_path):
    a, b = members.start("a"), members.start("b")
    old = a.resolve("org/gguf")
    a.fetch(old, [], None)
    (tmp_path / "new").mkdir()
    random_model(tmp_path / "new" / originals.gguf.name, seed=1)
    commit = hub.publish("org/gguf", tmp_path / "new")
    assert b.resolve("ORG/gguf:q4_k_m", download=False).key == old.key
    assert pull(b, old) == originals.tensors["gguf"]
    new = b.resolve("org/gguf", refresh=True)
    assert new.revision == commit
    b.fetch(new, [], None)
    assert b.resolve("org/gguf").key == new.key != old.key


def fill_cache(tmp_path, kind, commit, originals):
    repo = tmp_path / "hf" / "hub" / f"models--org--{kind}"
    source = originals.gguf.parent if kind == "gguf" else originals.safetensors
    shutil.copytree(source, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)


@pytest.mark.parametrize("situation", ["current", "offline", "outdated"])
def test_the_hugging_face_cache(hub, members, originals, kind, tmp_path, monkeypatch, situation):
    commit = "0" * 40 if situation == "outdated" else hub.commits[kind]
    fill_cache(tmp_path, kind, commit, originals)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1" if situation == "offline" else "0")
    library = members.start("a")
    manifest = library.resolve(f"org/{kind}")
    assert manifest.revision == commit
    assert pull(library, manifest) == originals.tensors[kind]
    assert hub.sent == []
    assert bool(hub.requests) == (situation != "offline")
    (model,) = library.models()
    assert model.held_bytes == model.total_bytes
    assert (model.disk_bytes < MIB) == (kind == "gguf")


def test_offline_without_the_model(hub, members, monkeypatch):
    manifest = members.start("a").resolve("org/gguf")
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    library = members.start("a")
    hub.requests.clear()
    assert library.resolve("org/gguf", refresh=True).key == manifest.key
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        pull(library, manifest)
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE"):
        library.resolve("org/safetensors")
    assert hub.requests == []


def write_certificate(path, first_day, host):
    """A key and a self-signed certificate that is valid for two days, counted from today."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=hub")
    start = datetime.datetime.now(datetime.UTC) + datetime.timedelta(first_day)
    builder = x509.CertificateBuilder().subject_name(name).issuer_name(name).serial_number(1)
    builder = builder.not_valid_before(start).not_valid_after(start + datetime.timedelta(2))
    builder = builder.public_key(key.public_key())
    address = x509.IPAddress(ipaddress.ip_address(host))
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem = serialization.Encoding.PEM
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )


@pytest.mark.parametrize(
    ("first_day", "host", "suspect"),
    [
        (-9, "127.0.0.1", "machine's clock"),
        (9, "127.0.0.1", "machine's clock"),
        (-1, "127.0.0.2", "any proxy"),
    ],
)
def test_only_a_certificates_dates_point_to_the_clock(
    members, tmp_path, monkeypatch, first_day, host, suspect
):
    write_certificate(path := tmp_path / "hub.pem", first_day, host)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        monkeypatch.setenv("HF_ENDPOINT", f"https://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(UnavailableError, match=suspect):
                members.start("a").resolve("org/gguf")
        finally:
            server.shutdown()
