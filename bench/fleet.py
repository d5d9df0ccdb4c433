"""The share of requests answered by a fleet of real nodes, each in a network namespace.

They start at once, as pods do, with one DNS name for their peers and the same `--load`. Requests go
to every node in turn. Then a larger cluster runs in the simulator, and loses a node mid-response.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from bench.rig import machine, models
from bench.rig.compare import say
from bench.rig.simulation import simulate
from potluck.core.units import MIB
from tests.support.dns import NameServer
from tests.support.nodes import Nodes

TIMEOUT_S = 300
TOKENS = 8


def run(nodes=16, replicas=4, requests=200, idle_s=20, simulated=256):
    model = str(models.path("135M"))
    with (
        tempfile.TemporaryDirectory(prefix="potluck-bench-") as root,
        machine.network(nodes + 1) as net,
        NameServer(net.hosts[-1]) as dns,
        Nodes(root) as fleet,
    ):
        fleet.start("alone")  # So that the CPU is measured while it is quiet.
        fleet.wait_ready()
        fleet.all[0].stop()

        say(f"Starting {nodes} nodes")
        hosts = [dns.serving(host) for host in net.hosts[:-1]]
        dns.records["fleet.test"] = [host.address for host in hosts]
        load = f"{model} replicas={replicas} context={models.CONTEXT} draft=none"
        flags = ["--mesh-port", 8374, "--peer", "fleet.test.", "--load", load]
        members = [fleet.start(f"n{n}", host=h, peers=[], flags=flags) for n, h in enumerate(hosts)]
        figures = _converge(members, replicas)
        converged_at = time.monotonic()

        say(f"Sending {requests} requests")
        with ThreadPoolExecutor(nodes) as pool:
            failures = list(
                pool.map(lambda n: _request(members[n % nodes], model, n), range(requests))
            )
        figures["requests_s"] = time.monotonic() - converged_at
        figures["failures"] = list(filter(None, failures))

        say("Idling")
        # Past each link's second bandwidth probe. The third comes minutes later.
        time.sleep(max(5, converged_at + 3 * nodes - time.monotonic()))
        figures["idle_a_node"] = _idle(members, idle_s)
        views = list(map(_view, members))
        figures["replicas"] = [
            {"nodes": [s["node"] for s in p["stages"]], "tokens": p["activity"]["tokens"]}
            for p in views[0]["placements"]
        ]
        figures["false_losses"] = sum(node.log().count(" left\n") for node in members)
        assert len({str(sorted(p["id"] for p in view["placements"])) for view in views}) == 1
    if simulated:
        say(f"Simulating {simulated} nodes")
        figures["simulated"] = simulate(simulated, replicas)
    return {"ratio": failures.count(None) / requests} | figures


def _converge(members, replicas):
    """Seconds from the start until each of these holds on every node."""
    count, start, figures = len(members), time.monotonic(), {}
    for name, holds in {
        "up_s": bool,
        "members_agreed_s": lambda view: len(view["nodes"]) == count,
        "links_agreed_s": lambda view: len(view["links"]) == count * (count - 1),
        "serving_s": lambda view: [p["state"] for p in view["placements"]] == ["ready"] * replicas,
    }.items():
        for node in members:
            while not ((view := _view(node)) and holds(view)):
                if time.monotonic() - start > TIMEOUT_S:
                    raise TimeoutError(f"{node.name} never got to {name}.")
                time.sleep(0.2)
        figures[name] = time.monotonic() - start
    return figures


def _view(node):
    try:
        return node.http.get("/v1/cluster").raise_for_status().json()
    except httpx.TransportError:
        return None


def _request(node, model, number):
    """Why the request failed, or None."""
    messages = [{"role": "user", "content": f"Say something about the number {number}."}]
    body = {"model": model, "messages": messages, "max_tokens": TOKENS, "temperature": 0}
    try:
        response = node.http.post("/v1/chat/completions", json=body)
    except httpx.TransportError as error:
        return repr(error)
    answered = response.is_success and response.json()["choices"][0]["message"]["content"].strip()
    return None if answered else response.text


def _idle(members, seconds):
    def counters(node):
        process = psutil.Process(node.process.pid)
        interfaces = Path(f"/proc/{process.pid}/net/dev").read_text()
        sent_bytes = int(interfaces.partition("eth0:")[2].split()[8])
        cpu_s = sum(sum(each.cpu_times()[:2]) for each in (process, *node.children()))
        return sent_bytes, cpu_s, process.memory_info().rss

    before = list(map(counters, members))
    time.sleep(seconds)
    pairs = list(zip(before, map(counters, members), strict=True))
    return {
        "sent_bytes_per_s": statistics.mean(new[0] - old[0] for old, new in pairs) / seconds,
        "percent_of_a_core": statistics.mean(new[1] - old[1] for old, new in pairs) / seconds * 100,
        "resident_mib": statistics.mean(new[2] for _, new in pairs) / MIB,
    }
