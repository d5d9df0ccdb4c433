"""Jobs on real nodes. `b` allows code, `c` doesn't, and all leave their work as they found it."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from potluck import (
    BadModelError,
    Client,
    DoesNotFitError,
    ForbiddenError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.units import MIB
from potluck.node.home import Home, owner_proof
from tests.jobhost.rig import SAMPLE_JOBS_ENV, all_end, counting, run, sample_job, until
from tests.support.nodes import Nodes, cap_with
from tests.support.random_models import random_model

CAP = 400 * MIB


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        env = SAMPLE_JOBS_ENV | {"HF_TOKEN": "hf_secret", "POTLUCK_DRAIN": 20}
        a = nodes.start("a", env=env)
        b = nodes.start("b", memory=cap_with(400), env=env, flags=["--allow-code", "--no-standby"])
        c = nodes.start("c", env=env, flags=["--no-standby"])
        nodes.wait_ready()
        yield SimpleNamespace(nodes=nodes, a=a, b=b, c=c)


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    """A client of `a`, run by the same user, that isn't told its home."""
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path / "elsewhere"))
    with Client(cluster.a.url) as client:
        yield client


def used_on_b(client):
    return next(node for node in client.status().nodes if node.name == "b").devices[0].planned_bytes


def test_code_runs_only_where_it_may_and_secrets_stay_with_the_leader(
    cluster, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    view = client.submit(sample_job("inspect_nodes", "out", runs_code=True))
    found = client.wait_job(view.id).result
    assert view.out == str(tmp_path / "out")
    assert [found[who]["token"] for who in ("leader", "a", "b")] == ["hf_secret", None, None]
    assert found["a"]["code"] and found["b"]["code"] and found["b"]["host"] == "127.0.0.1"
    assert not found["b"]["finds_kernels"] and not found["leader"]["finds_kernels"]
    assert found["leader"]["cwd"] == found["a"]["cwd"] == str(tmp_path) != found["b"]["cwd"]
    assert "--allow-code" in found["c"]["refusal"] and "--allow-code" in found["c"]["forced"]
    all_end(found[who]["pid"] for who in ("leader", "a", "b"))
    log = (cluster.b.home / "jobs" / f"{view.id}.log").read_text(encoding="utf-8")
    assert "worker: A worker prints." in log and "So does its native code." in log
    assert run(client, sample_job("inspect_nodes", "plain"))["c"]["code"] is False


def test_messages_of_any_size_arrive_whole_and_in_order_even_before_a_crash(client, tmp_path):
    sizes = [0, 1, 34 * MIB, 5, 140_000, 140_001, 9, 2 * MIB, 3]
    result = run(client, sample_job("exchange", tmp_path / "out", sizes=sizes))
    assert result["whole"] == [True] * 3
    reason, crashed = result["end"]
    assert crashed and "on b crashed with status 3" in reason and "Out of cheese" in reason


def test_a_worker_that_freezes_crashes_or_is_stopped_is_gone_with_its_children(client, tmp_path):
    result = run(client, sample_job("worker_failures", tmp_path / "out"))
    frozen, stopped, crashed = result["ends"]
    assert frozen == ["The worker on b froze.", True] and "froze" in result["send"]
    assert stopped == ["It was stopped.", False] and crashed[1]
    all_end(result["children"])


def test_workers_and_models_share_one_cap(client, tmp_path):
    twice, grown, after = run(client, sample_job("memory", tmp_path / "a", ram=CAP * 2 // 3))[
        "steps"
    ]
    assert twice.startswith("model_does_not_fit: b lacks") and grown and after is None
    random_model(model := tmp_path / "tiny.gguf", layers=2, context=512)
    until(lambda: used_on_b(client) == 0)
    client.load(model, split="b")
    with pytest.raises(DoesNotFitError):
        run(client, sample_job("count", tmp_path / "b", on=["b"], ram=CAP))
    client.unload(model)
    id = client.submit(sample_job("count", tmp_path / "c", on=["b"], ram=CAP)).id
    counting(client, id)
    assert used_on_b(client) == CAP
    with pytest.raises(DoesNotFitError, match=f"jobs cancel`: {id}"):
        client.load(model, split="b")
    client.cancel_job(id)
    until(lambda: used_on_b(client) == 0)


def test_a_refusal_fails_a_job_and_a_crash_restarts_it_a_few_times(client, tmp_path):
    with pytest.raises(BadModelError, match="That is no model"):
        run(client, sample_job("refuse", tmp_path / "a"))
    assert run(client, sample_job("crash", tmp_path / "b", times=1)) == {"tries": "nr"}
    with pytest.raises(PotluckError, match=r"(?s)ZeroDivisionError: by design.*4 times.*\.log"):
        run(client, sample_job("crash", tmp_path / "c", times=99))


def test_any_member_lists_and_cancels_and_a_folder_has_one_job(cluster, client, tmp_path):
    spec = sample_job("count", tmp_path / "out", on=["b"])
    id = client.submit(spec).id
    pids = counting(client, id)
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with pytest.raises(InvalidRequestError, match=f"jobs cancel {id}"):
        client.submit(replace(spec, out=str(tmp_path / "link"), overwrite=True))
    assert client.submit(replace(spec, resume=True)).id == id
    with Client(cluster.c.url) as other:
        with pytest.raises(InvalidRequestError, match="another node on this machine"):
            other.submit(replace(spec, resume=True))
        until(lambda: other.job(id).status.step > 20)
        for asked in (client, other):
            curve = asked.status().jobs[-1].status.curves["loss"]
            assert len(curve) == 100 and curve[0] == (1, 1.0)
    row = cluster.c.cli("jobs").stdout.splitlines()[-1].split()
    assert row[:5] == [id, "running", "train", "count", "a"] and row[-1] == spec.out
    answer = json.loads(cluster.c.cli("jobs", "cancel", id, "--json").stdout)
    assert answer["state"] == "cancelled"
    all_end(pids)
    place = int((tmp_path / "out" / "place").read_text())
    again = sample_job("count", tmp_path / "out", resume=True, steps=place + 1)
    assert run(client, again) == {"start": place, "final_loss": None, "nodes": []}
    assert cluster.c.http.delete("/v1/jobs/none").json()["error"]["code"] == "job_not_found"


def test_only_the_owner_submits(cluster, client, tmp_path, monkeypatch):
    node, out = cluster.a, tmp_path / "out"
    body = {"kind": "train", "name": "x", "out": str(out), "settings": {"sample": "refuse"}}
    token = Home.at(node.home).owner_token.read()
    for_another_port = {"Potluck-Owner": owner_proof(token, node.port + 1)}
    page = {"Origin": node.url, "Sec-Fetch-Site": "same-origin"}
    for headers in ({}, for_another_port, page):
        assert node.http.post("/v1/jobs", json=body, headers=headers).status_code == 403
    assert node.http.get("/v1/cluster/home", headers={"Via": "proxy"}).status_code == 403
    owner = {"Potluck-Owner": token}
    for wrong in ({"out": "relative"}, {"out": "/a\0b"}, {"kind": "os"}, {"name": "a\0"}):
        assert node.http.post("/v1/jobs", json=body | wrong, headers=owner).status_code == 400
    record = Home.at(node.home).owner_token.path
    assert record.stat().st_mode & 0o077 == 0
    hidden = record.rename(record.with_suffix(".hidden"))  # As it is to another user.
    try:
        with pytest.raises(ForbiddenError, match="only the node's owner"):
            client.submit(sample_job("refuse", out))
    finally:
        hidden.rename(record)
    assert not out.exists()


def test_no_proof_goes_to_the_same_port_of_another_loopback_address(cluster, tmp_path, monkeypatch):
    node, shown = cluster.a, []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            shown.append(self.headers["Potluck-Owner"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"home": str(node.home)}).encode())

        do_POST = do_GET

    def resolve(host, *rest, usual=socket.getaddrinfo, **options):
        return usual("127.0.0.2" if host == "localhost" else host, *rest, **options)

    monkeypatch.setenv("POTLUCK_HOME", str(node.home))
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with TCPServer(("127.0.0.2", node.port), Neighbour) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with Client(f"http://127.0.0.2:{node.port}") as client, pytest.raises(UnavailableError):
            client.submit(sample_job("refuse", tmp_path / "a"))
        with Client(f"http://localhost:{node.port}") as client, pytest.raises(BadModelError):
            run(client, sample_job("refuse", tmp_path / "b"))
        server.shutdown()
    assert shown and not any(shown)


def test_resuming_a_running_job_with_other_settings_applies_them(client, tmp_path):
    first = client.submit(sample_job("count", tmp_path / "out")).id
    until(lambda: client.job(first).status.step > 1)
    with pytest.raises(InvalidRequestError, match="running with another --seed"):
        client.submit(sample_job("count", tmp_path / "out", resume=True, seed=2))
    assert client.job(first).state == "running"
    result = run(client, sample_job("count", tmp_path / "out", resume=True, steps=1))
    assert result["start"] > 1 and client.job(first).state == "cancelled"


def test_a_second_cancel_ends_the_wait_for_a_checkpoint(client, tmp_path):
    id = client.submit(sample_job("ignore_stop", tmp_path / "out")).id
    until(lambda: client.job(id).status.phase == "deaf")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.cancel_job, id)
        until(lambda: client.job(id).status.phase == "stopping")
        assert not first.done()
        assert client.cancel_job(id).state == first.result().state == "cancelled"


def test_a_stopping_node_keeps_its_workers_until_their_leader_has_done(cluster, client, tmp_path):
    id = client.submit(sample_job("outlast_node", tmp_path / "out", name_of_node="b")).id
    until(lambda: client.job(id).status.phase == "spawned")
    assert cluster.b.stop() == 0  # Well before its --drain, or it would have been killed.
    cluster.b.restart()
    assert client.wait_job(id).result == {"response_from": "b"}
    cluster.nodes.wait_ready()


def test_a_frozen_node_is_gone_and_ends_its_workers_when_it_wakes(cluster, client, tmp_path):
    id = client.submit(sample_job("count", tmp_path / "out", on=["b"])).id
    _, *on_b = counting(client, id)
    cluster.b.process.send_signal(signal.SIGSTOP)
    try:
        until(lambda: client.job(id).state == "waiting")
    finally:
        cluster.b.process.send_signal(signal.SIGCONT)
    assert "b is out of reach from a." in client.job(id).status.notes
    all_end(on_b)
    client.cancel_job(id)
    cluster.nodes.wait_ready()


def test_a_job_resumes_when_its_node_starts_again(cluster, client, tmp_path):
    id = client.submit(sample_job("count", tmp_path / "out", on=["a"])).id
    first = counting(client, id)
    cluster.a.restart()
    cluster.nodes.wait_ready()
    second = counting(client, id, unlike=first)
    place = int((tmp_path / "out" / "place").read_text())
    assert f"from {place}" in client.job(id).status.notes
    cluster.a.kill()
    all_end(first + second)
    with Client(cluster.b.url) as other:
        until(lambda: other.job(id).status.phase == "paused")
        with pytest.raises(UnavailableError, match="paused, since a is away"):
            other.cancel_job(id)
    cluster.a.restart()
    cluster.nodes.wait_ready()
    (tmp_path / "out" / "enough").touch()
    assert client.wait_job(id).result["start"] == place
    with Client(cluster.b.url) as other:
        until(lambda: [view.state for view in other.jobs() if view.id == id] == ["done"])


def test_a_member_without_the_extra_is_left_out(cluster, client, tmp_path):
    cluster.c.env["WITHOUT_TORCH"] = "1"
    cluster.c.restart()
    cluster.nodes.wait_ready()
    assert (
        "`train` extra" in run(client, sample_job("inspect_nodes", tmp_path / "a"))["c"]["refusal"]
    )
    with Client(cluster.c.url) as other, pytest.raises(InvalidRequestError, match="pip install"):
        other.submit(sample_job("inspect_nodes", tmp_path / "b"))
    assert "Traceback" not in cluster.nodes.logs()


def test_no_node_has_waited_for_the_disk_on_its_event_loop(cluster, client, tmp_path):
    id = client.submit(sample_job("count", tmp_path / "out")).id
    assert client.cancel_job(id).state == "cancelled"
    stored = json.loads((cluster.a.home / "jobs" / f"{id}.json").read_text())
    assert stored["data"]["view"]["state"] == "cancelled"
    assert not [node.name for node in cluster.nodes.all if "fsync on the event loop" in node.log()]
