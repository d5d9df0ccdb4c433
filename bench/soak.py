"""The share of mixed requests that get the right outcome, or 0 if any process grows meanwhile.

Four clients send short requests to four nodes, in all three dialects, streamed and not. A response
must be the whole model's, on prompts where its choice is clear. A request that is oversized,
malformed, too long for the context or for no known model must get its status and its dialect's
error. An abandoned one, which asked for a long response, must be gone by the end of its hundred.
Memory, threads and descriptors are sampled after each hundred.

Each stated limit has a request too. Those are a hundredth of their size in the first half, and at
the limit in the second, whose last samples must be back at the first half's level.
"""

import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from bench.rig import growth, limits, models
from bench.rig.compare import say
from bench.rig.dialects import DIALECTS
from bench.rig.four_nodes import four_nodes
from bench.rig.judge import Judge
from bench.rig.models import CONTEXT, Size
from potluck.core.units import MIB

BLOCKS = 20
CLIENTS = 4
MIX = {"answer": 58, "abandoned": 14, "malformed": 16, "too_long": 6, "oversized": 3, "unknown": 3}
COUNTRIES = (
    "Austria Canada Chile Cuba Denmark Egypt Finland France Ghana Greece Hungary Iceland Ireland "
    "Italy Japan Kenya Nepal Norway Peru Poland Portugal Spain Sweden Thailand"
)
CLEAR_LEAD = 2.0  # Logits. Batches of another shape move them by less.
MAX_TOKENS = 6
OVERSIZED_BYTES = 17 * MIB
GONE_S = 4
SETTLE_S = 1.5  # Memory is given back a second after a large request.


class Request:
    """One request of any kind. Each kind's method raises unless the outcome is right."""

    def __init__(self, rng, clients, four, expected):
        self._rng, self._four, self._model, self._expected = rng, four, four.model, expected
        self._http = rng.choice(clients)
        self._dialect, self._stream = rng.choice(DIALECTS), rng.random() < 0.5

    def outcome(self, kind):
        """What went wrong, if anything."""
        try:
            self.at_limit(kind) if kind in limits.LIMITS else getattr(self, kind)()
        except (httpx.HTTPError, AssertionError, LookupError, TypeError, ValueError) as error:
            return f"{kind}, {self._dialect.path}, stream {self._stream}: {error!r:.400}"
        return None

    def answer(self):
        prompt, tokens = self._rng.choice(self._expected)
        count = self._rng.randint(1, len(tokens))
        response = self._http.post(self._dialect.path, json=self._body(prompt, count))
        assert response.status_code == 200, response.text
        found = self._dialect.read(list(_events(response)) if self._stream else response.json())
        assert found == (b"".join(tokens[:count]).decode(), count, True), found

    def abandoned(self):
        """A new prompt each time, which also keeps the prefix cache turning over."""
        body = self._body(f"Write a very long story about {self._rng.randrange(1000)} bees.", 1000)
        if not self._stream:
            with suppress(httpx.ReadTimeout):
                timeout = httpx.Timeout(10, read=self._rng.uniform(0.01, 0.3))
                self._http.post(self._dialect.path, json=body, timeout=timeout).raise_for_status()
            return
        with self._http.stream("POST", self._dialect.path, json=body) as response:
            response.raise_for_status()
            if self._rng.random() < 0.5:
                assert any(map(self._dialect.text_in, _events(response))), "No text came."

    def malformed(self):
        body = self._body("Hello", 1)
        whole = json.dumps(body).encode()
        wrong = (
            b"",
            b"[]",
            whole[: self._rng.randrange(1, len(whole))],
            whole.replace(b"Hello", b"\xff\xfe"),
            b"[" * 100_000,
            json.dumps(body | {"messages": "Hello"}).encode(),
            json.dumps(body | {"messages": [{"role": 7, "content": "Hello"}]}).encode(),
            json.dumps(body | {"model": None}).encode(),
        )
        self._refused(self._rng.choice(wrong), 400)

    def too_long(self):
        message = self._refused(json.dumps(self._body("again and " * CONTEXT, 1)), 400)
        assert "context" in message, message

    def oversized(self):
        self._refused(json.dumps(self._body("x " * (OVERSIZED_BYTES // 2), 1)), 413)

    def at_limit(self, name):
        path, body = limits.request(name, self._four.share, self._model, self._four.embedder)
        limits.check(self._http.post(path, content=body))

    def unknown(self):
        self._refused(json.dumps(self._body("Hello", 1) | {"model": "no-such-model"}), 404)

    def _body(self, prompt, tokens):
        body = self._dialect.body(prompt, tokens, self._stream)
        return body | {"model": self._model, "stream": self._stream}

    def _refused(self, content, status):
        response = self._http.post(self._dialect.path, content=content)
        assert response.status_code == status, f"{response.status_code} {response.text}"
        message = self._dialect.error(response.json())
        assert isinstance(message, str) and message and "Traceback" not in message, message
        return message


def run(model: Size = "360M", seed=1, quick=False):
    path, rng = models.path(model), random.Random(seed)
    expected = _clear_outputs(path, COUNTRIES.split()[: 6 if quick else None])
    sent, failures, samples = Counter(), [], []
    blocks, names = 4 if quick else BLOCKS, list(limits.LIMITS)
    with tempfile.TemporaryDirectory() as folder, four_nodes(path) as four:
        before, four.embedder = four.ready_placement(), limits.embedding_model(Path(folder))
        assert four.nodes[0].cli("load", four.embedder).returncode == 0
        for block in range(blocks):
            four.share = 0.01 if block < blocks // 2 else 1
            mix = list(Counter(MIX).elements())
            kinds = rng.sample(mix, len(mix) // 2 if quick else len(mix))
            for name in names[block % (blocks // 4) :: blocks // 4]:  # Each once a quarter.
                kinds.insert(rng.randrange(len(kinds)), name)
            problems = _block(four, kinds, rng, expected)
            sent.update(kinds)
            failures += problems
            time.sleep(SETTLE_S)
            samples.append(growth.sample(four.nodes))
            say(f"{time.strftime('%X')} block {block + 1}: {len(problems)} wrong {problems[:3]}")
        replanned = four.ready_placement()["id"] != before["id"]
        logs = four.keep_logs()
    share, sizes = 1 - len(failures) / sent.total(), growth.compare(samples)
    return {
        "ratio": 0.0 if sizes["grown"] else share,
        "share_right": share,
        "requests": dict(sent),
        "failures": failures[:50],
        **sizes,
        "replanned": replanned,
        "logs": logs,
    }


def _clear_outputs(path, countries):
    judge = Judge(path)
    prompts = [f"What is the capital of {country}?" for country in countries]
    starts = [(prompt, judge.clear_start(prompt, MAX_TOKENS, CLEAR_LEAD)) for prompt in prompts]
    expected = [(prompt, tokens) for prompt, tokens in starts if len(tokens) > 1]
    assert expected, "The model answers none of the prompts clearly."
    return expected


def _block(four, kinds, rng, expected):
    """Sends the requests and gives their problems. It leaves the nodes holding no connection."""
    headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [
            stack.enter_context(
                httpx.Client(
                    base_url=node.url,
                    transport=node.host.transport(),
                    headers=headers,
                    timeout=60,
                    trust_env=False,
                )
            )
            for node in four.nodes
        ]
        requests = [Request(random.Random(rng.random()), clients, four, expected) for _ in kinds]
        outcomes = list(pool.map(Request.outcome, requests, kinds))
    deadline = time.monotonic() + GONE_S
    while (running := four.ready_placement()["requests"]) and time.monotonic() < deadline:
        time.sleep(0.1)
    stuck = f"abandoned: {running} requests still run after {GONE_S} s" if running else None
    problems = (
        outcome or (stuck if kind == "abandoned" else None)
        for outcome, kind in zip(outcomes, kinds, strict=True)
    )
    return [problem for problem in problems if problem]


def _events(response):
    """The JSON objects in server-sent events or in JSON lines."""
    for line in response.iter_lines():
        if (data := line.removeprefix("data: ")).startswith("{"):
            yield json.loads(data)
