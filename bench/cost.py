"""Ten times a request's processor time, over that of a request of ten times its size.

The larger one is at a stated limit, and the ratio is the worst over the limits, so 1 is linear and
0.1 quadratic. Times are those of the node and its children, and count as at least 50 ms. While it
runs, short chats go on, and their longest wait is reported. Last, ten large bodies arrive at once,
and the memory of the node and its children is read before, at its peak and afterwards.
"""

import contextlib
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from bench.rig import limits, models
from bench.rig.compare import say
from bench.rig.ours import cluster
from potluck.core.units import MIB

LEAST_S = 0.05
CONTEXT = 256  # So that no prompt here is prefilled at one size and refused at the other.


def run():
    model, found = str(models.path("135M")), {}
    with tempfile.TemporaryDirectory() as folder, cluster({"a": {}}) as ours:
        (node,), embedder = ours.nodes, limits.embedding_model(Path(folder))
        assert node.cli("load", embedder).returncode == 0
        ours.load(model, CONTEXT)
        for name in limits.LIMITS:
            sizes = [limits.request(name, share, model, embedder) for share in (0.01, 0.1, 1)]
            _, small_s, large_s = (_processor_s(node, *request) for request in sizes)
            waited_s = _longest_wait_s(node, model, sizes[-1])
            found[name] = {"tenth_s": small_s, "limit_s": large_s, "other_waits_s": waited_s}
            say(f"{name}: {found[name]}")
        memory = [_memory_mib(node, model, chars) for chars in (10_000_000, 8_000_000)]
    ratio = min(10 * each["tenth_s"] / each["limit_s"] for each in found.values())
    return {"ratio": ratio, "limits": found, "ten_bodies_mib": memory}


def _family(node):
    return psutil.Process(node.process.pid), *node.children()


def _processor_s(node, path, body):
    def spent_s():
        return sum(sum(process.cpu_times()[:4]) for process in _family(node))

    before_s = spent_s()
    limits.check(node.http.post(path, content=body))
    return round(max(LEAST_S, spent_s() - before_s), 2)


def _longest_wait_s(node, model, request):
    chat, longest_s = {"model": model, "messages": limits.HI, "max_tokens": 1}, 0.0
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(node.http.post, request[0], content=request[1])
        while not (longest_s and large.done()):
            started_s = time.perf_counter()
            node.http.post(limits.CHAT, json=chat).raise_for_status()
            longest_s = max(longest_s, time.perf_counter() - started_s)
    return round(longest_s, 2)


def _memory_mib(node, model, chars):
    """Bodies of 10 MB are past the limit on a prompt, and those of 8 MB reach the head."""

    def resident():
        total = 0
        for process in _family(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total // MIB

    messages = [{"role": "user", "content": "word " * (chars // 5)}]
    body = json.dumps({"model": model, "messages": messages}).encode()
    time.sleep(2)
    before = peak = resident()
    with ThreadPoolExecutor(10) as pool:
        sent = [pool.submit(node.http.post, limits.CHAT, content=body) for _ in range(10)]
        while wait(sent, 0.01).not_done:
            peak = max(peak, resident())
    assert {each.result().status_code for each in sent} == {400}
    time.sleep(3)
    return {"bodies": 10 * len(body) // MIB, "before": before, "peak": peak, "after": resident()}
