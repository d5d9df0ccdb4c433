"""Potluck as a contender: real nodes, driven through the command line and the HTTP API."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from bench.rig.compare import say
from bench.rig.machine import two_cores
from bench.rig.work import Response, Work
from tests.support.nodes import Nodes

TIMEOUT_S = 3600


@contextmanager
def cluster(members, fresh_probes=False):
    """`members` maps names to arguments of `Nodes.start`. Requests go to the last one."""
    with (
        tempfile.TemporaryDirectory(prefix="potluck-bench-") as root,
        Nodes(root, cache=Path(root, "probes") if fresh_probes else None) as nodes,
    ):
        # One by one, so that no node measures its device while another does.
        for name, settings in members.items():
            nodes.start(name, **settings)
            nodes.wait_ready()
        yield Ours(nodes)


@contextmanager
def pinned_pair(model, draft, context, prompt_tokens):
    """Two nodes on one core each, with the planner's cut for prompts of about that length."""
    members = {name: {"cores": [core]} for name, core in zip("ab", two_cores(), strict=True)}
    with cluster(members) as ours:
        ours.load(
            model, context, "--split", "a,b", "--draft", draft, "--prompt-tokens", prompt_tokens
        )
        yield ours


def split_flag(names, counts):
    entries = (f"{name}={count}" for name, count in zip(names, counts, strict=True))
    return f"--split={','.join(entries)}"


class Ours:
    """A running cluster with one model loaded, as a contender."""

    def __init__(self, nodes):
        self.nodes, self.wait_ready = nodes.all, nodes.wait_ready
        self._entry = nodes.all[-1]
        self._model = None

    def load(self, model, context, *flags, warm=True):
        say(f"potluck load {model} {' '.join(map(str, flags))}")
        self._model = str(model)
        done = self._entry.cli("load", model, "--context", context, *flags, timeout=TIMEOUT_S)
        if done.returncode:
            raise RuntimeError(f"potluck load failed: {done.stdout}{done.stderr}")
        # Requests go to the head, as the baselines' do, which keeps responses off the links.
        head = self.placement()["stages"][-1]["node"]
        self._entry = next(node for node in self.nodes if node.name == head)
        if warm:
            self.generate(Work(("Count to twenty.",), 16))

    def ask_through(self, node):
        self._entry = node

    def plan(self, context, *flags):
        done = self._entry.cli("plan", self._model, "--context", context, *flags, "--json")
        return json.loads(done.stdout)["placements"][0]

    def trace(self, **options):
        body = {"model": self._model, "messages": [{"role": "user", "content": "Hello."}]}
        response = self._entry.http.post(
            "/v1/chat/completions", json=body | options | {"trace": True}
        )
        return response.raise_for_status().json()["trace"]

    def placement(self):
        placements = self._entry.http.get("/v1/cluster").raise_for_status().json()["placements"]
        (placement,) = (found for found in placements if found["model"] == self._model)
        return placement

    def generate(self, work):
        pool = ThreadPoolExecutor(len(work.prompts))
        start = time.perf_counter()
        try:
            sent = [pool.submit(self._request, work, i, start) for i in range(len(work.prompts))]
            return [future.result() for future in sent]
        finally:
            pool.shutdown(wait=False)

    def _request(self, work, index, start):
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": work.prompts[index]}],
            "max_tokens": work.tokens,
            "temperature": work.temperature,
            "seed": work.seed + index,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": work.ignore_eos,
            "cache_prompt": False,
        }
        text, first_s, last_s, usage = "", None, None, None
        for chunk in self.stream(body):
            now_s = time.perf_counter() - start
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                delta = choice["delta"]
                text += delta.get("content") or delta.get("reasoning_content") or ""
                if first_s is None and (text or choice.get("finish_reason")):
                    first_s = now_s
                last_s = now_s
        assert usage, "The stream ended without its usage."
        # Text that never came would make the first token look late, and decoding quick.
        assert len(text) >= usage["completion_tokens"] // 2, f"Too little text to time: {text!r}."
        assert not usage["prompt_tokens_details"]["cached_tokens"], "The prefix cache helped."
        return Response(usage["prompt_tokens"], usage["completion_tokens"], first_s, last_s, text)

    def stream(self, body):
        path = "/v1/chat/completions"
        with self._entry.http.stream("POST", path, json=body, timeout=TIMEOUT_S) as response:
            if response.is_error:
                raise RuntimeError(f"The request was refused: {response.read().decode()}")
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise RuntimeError(f"The request failed: {chunk['error']}")
                    yield chunk
