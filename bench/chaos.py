"""The share of streams that finish correctly, over random faults on four nodes under four clients.

For each fault a random victim is chosen, mostly the head, the coordinator or another node with a
stage. Four streams begin, half of them sampling with a seed, and the fault is injected during their
prefill or at a random token. It is healed when they have ended. A stream can't outlive the node
that it talks to, so where a whole node is lost the clients choose among the other three. Every
stream counts, and if the cluster stops healing, so do those that never ran. The short streams that
fill a queue may be refused with 429, and otherwise count too.

A stream is correct if it has all of its tokens, and the whole model, given the same prefix, would
have chosen each or one within a margin of it. The margin is measured, as the most that the whole
model's own logits move with the shape of its batches. A pause is a stream's longest wait for a
token after a fault on a node with a stage.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice, pairwise
from statistics import median

import httpx
import psutil

from bench.rig import faults, models
from bench.rig.compare import say
from bench.rig.four_nodes import SYSTEM, four_nodes
from bench.rig.judge import Judge, Output
from bench.rig.models import Size
from potluck.core.requests import Sampling

FAULTS = 300
CLIENTS = 4
TOKENS = 20
CROWD, CROWD_TOKENS = 150, 6  # A head has 32 slots, and a queue of 64.
TIMEOUT_S = 90
PROMPTS = (
    "Tell a story about a fox.",
    "Explain how bread rises.",
    "List ten rivers.",
    "Write a Python sort.",
)
SAMPLINGS = (Sampling(0.0), Sampling(0.7, seed=1), Sampling(0.0), Sampling(0.7, seed=2))
PAUSE_GOALS_S = {"kill": 3, "freeze": 8}


class Stream:
    """One streamed request, which records its tokens' arrival times and any problem."""

    def __init__(self, node, model, prompt, sampling, tokens=TOKENS):
        self.node, self._model, self._prompt, self._sampling = node, model, prompt, sampling
        self._tokens, self.accepted, self.refused = tokens, False, False
        self.arrivals = []  # When each token arrived.
        self.output = None
        self.problem = None

    def run(self):
        try:
            self.output = self._read()
        except (httpx.HTTPError, AssertionError, LookupError, TypeError, ValueError) as error:
            self.problem = f"after {len(self.arrivals)} tokens: {error!r}"

    def pause_s(self, injected_at):
        later = [injected_at, *(arrival for arrival in self.arrivals if arrival > injected_at)]
        return max((after - before for before, after in pairwise(later)), default=None)

    def _read(self):
        text, tokens, finish, usage = "", [], None, None
        for chunk in self._chunks():
            assert "error" not in chunk, chunk
            self.accepted = True
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                text += choice["delta"].get("content") or ""
                finish = choice.get("finish_reason") or finish
                for token in (choice.get("logprobs") or {}).get("content") or ():
                    tokens.append(bytes(token["bytes"]))
                    self.arrivals.append(time.monotonic())
        assert finish and usage, "It ended without a reason or its usage."
        ended, counted = finish == "stop", usage["completion_tokens"]
        assert counted - ended <= len(tokens) <= counted <= self._tokens, f"{usage} for {tokens}"
        assert ended or counted == self._tokens, f"It stopped short, at {usage}."
        assert text == b"".join(tokens).decode(errors="replace"), f"{text!r} is not {tokens}."
        return Output(self._prompt, self._sampling, tuple(tokens), ended)

    def _chunks(self):
        body = {
            "model": self._model,
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": self._prompt},
            ],
            "max_tokens": self._tokens,
            "temperature": self._sampling.temperature,
            "seed": self._sampling.seed,
            "logprobs": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        deadline = time.monotonic() + TIMEOUT_S
        path = "/v1/chat/completions"
        with self.node.http.stream("POST", path, json=body, timeout=TIMEOUT_S) as response:
            self.refused = response.status_code == 429
            assert response.is_success, f"{response.status_code} {response.read().decode()}"
            for line in response.iter_lines():
                assert time.monotonic() < deadline, f"It is still going after {TIMEOUT_S} s."
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


def run(model: Size = "360M", seed=1, quick=False):
    path, rng = models.path(model), random.Random(seed)
    kinds = list(islice(cycle(faults.KINDS), len(faults.KINDS) if quick else FAULTS))
    rng.shuffle(kinds)
    rounds, result = [], {}
    with four_nodes(path) as four:
        try:
            placement = four.ready_placement()
            for kind in kinds:
                # A generator of its own, so that one round's course doesn't shift the others'.
                _round(four, placement, kind, random.Random(rng.random()), rounds)
                before, placement = placement, four.ready_placement()
                rounds[-1][0]["replanned"] = placement["id"] != before["id"]
                say(f"{time.strftime('%X')} {len(rounds)}/{len(kinds)} {rounds[-1][0]}")
        except RuntimeError as error:
            result["stopped"] = str(error)
        result |= {"cap_mib": four.cap_mib, "logs": four.keep_logs()}
    result |= _check_outputs(path, [stream for _, streams in rounds for stream in streams])
    failures = [
        {"fault": number, "kind": fault["kind"], "node": s.node.name, "problem": s.problem}
        for number, (fault, streams) in enumerate(rounds, 1)
        for s in streams
        if s.problem
    ]
    records = [fault for fault, _ in rounds]
    ran = sum(len(streams) for _, streams in rounds)
    total = ran + CLIENTS * (len(kinds) - len(rounds))
    return {
        "ratio": (ran - len(failures)) / total,
        "streams": total,
        "refused": sum(fault.get("refused", 0) for fault in records),
        "missed": sum(fault.get("missed", False) for fault in records),
        "failures": failures,
        "pause_s": _pauses(records),
        **result,
        "faults": records,
    }


def _round(four, placement, kind, rng, rounds):
    """Adds the fault's record and its streams to `rounds`, even if it can't be healed."""
    by_name = {node.name: node for node in four.nodes}
    holders = [by_name[stage["node"]] for stage in placement["stages"]]
    coordinator = min(four.nodes, key=lambda node: psutil.Process(node.process.pid).create_time())
    choices = (holders[-1], coordinator, rng.choice(holders), rng.choice(four.nodes))
    (node,) = rng.choices(choices, (3, 2, 4, 1))
    if kind in faults.OF_A_STAGE and node not in holders:
        node = rng.choice(holders)
    entries = [n for n in four.nodes if n is not node or kind in faults.NODE_STAYS]
    streams = [
        Stream(rng.choice(entries), four.model, prompt, sampling)
        for prompt, sampling in zip(rng.sample(PROMPTS, CLIENTS), SAMPLINGS, strict=True)
    ]
    at_token = rng.choice((0, 1, *(rng.randrange(2, CLIENTS * TOKENS // 2) for _ in range(4))))
    fault = {
        "kind": kind.__name__,
        "victim": node.name,
        "ring": " ".join("{}:{}-{}".format(s["node"], *s["layers"]) for s in placement["stages"]),
        "holds": node in holders,
        "head": node is holders[-1],
        "coordinator": node is coordinator,
        "at_token": at_token,
        "pauses_s": [],
    }
    rounds.append((fault, streams))
    victim = faults.Victim(node, partial(_crowd, four, streams, fault))
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(stream.run) for stream in streams]
        time.sleep(rng.uniform(0, 0.1))
        while sum(len(s.arrivals) for s in streams) < at_token and wait(running, 0.005).not_done:
            pass
        fault["open"] = sum(not future.done() for future in running)
        injected_at = time.monotonic()
        with kind(victim):
            for future in running:
                future.result()
    fault["missed"] = victim.missed
    pauses_s = (stream.pause_s(injected_at) for stream in streams[:CLIENTS])
    fault["pauses_s"] = [round(pause_s, 2) for pause_s in pauses_s if pause_s]
    for stream in streams:
        if stream.problem:
            say(f"  The stream at {stream.node.name} failed {stream.problem}")


@contextmanager
def _crowd(four, streams, fault):
    """Enters once the queue has taken or refused each. Adds those that it took to `streams`."""

    def wait_until(is_done):
        while not is_done():
            time.sleep(0.005)

    wait_until(lambda: all(stream.accepted or stream.problem for stream in streams))
    crowd = [
        Stream(node, four.model, PROMPTS[0], SAMPLINGS[0], CROWD_TOKENS)
        for node in islice(cycle(four.nodes), CROWD)
    ]
    with ThreadPoolExecutor(CROWD) as pool:
        for stream in crowd:
            pool.submit(stream.run)
        wait_until(lambda: all(stream.accepted or stream.problem for stream in crowd))
        yield
    fault["refused"] = sum(stream.refused for stream in crowd)
    streams += [stream for stream in crowd if not stream.refused]


def _check_outputs(path, streams):
    """Gives a problem to each stream whose tokens the whole model rejects."""
    texts = list(dict.fromkeys(stream.output for stream in streams if stream.output))
    if not texts:
        return {}
    say(f"Checking {len(texts)} different texts")
    judge = Judge(path)
    margin, shortfalls = judge.margin(texts), {output: judge.shortfall(output) for output in texts}
    for stream in streams:
        if stream.output and shortfalls[stream.output] > margin:
            stream.problem = f"{shortfalls[stream.output]:.2f} logits off: {stream.output}"
    return {"texts": len(texts), "margin": margin, "worst_shortfall": max(shortfalls.values())}


def _pauses(records):
    found = {}
    for name in (*PAUSE_GOALS_S, *(kind.__name__ for kind in faults.KINDS)):
        hits = [fault for fault in records if fault["kind"].startswith(name) and fault["holds"]]
        if pauses_s := [pause_s for fault in hits for pause_s in fault["pauses_s"]]:
            goal = {"goal": PAUSE_GOALS_S[name]} if name in PAUSE_GOALS_S else {}
            found[name] = {"faults": len(hits), "median": median(pauses_s), "worst": max(pauses_s)}
            found[name] |= goal
    return found
