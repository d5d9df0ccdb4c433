"""One long conversation on three nodes, whose middle one holds a quarter of the layers.

The nodes share this machine's two cores and keep no standby, so a new stage has to load. The time
to prefill is the shorter of two, one before the event and one after it.
"""

import time
from contextlib import contextmanager
from itertools import pairwise

from bench.rig import models
from bench.rig.ours import cluster, split_flag
from bench.rig.work import Work
from tests.product.asking import eventually, placements

TOKENS, CONTEXT = 3000, 4096
_EVENT_AFTER_TOKENS = 8


class Conversation:
    def __init__(self, ours, path):
        self.nodes, self._ours, self._model = ours.nodes, ours, str(path)
        self._prompt = models.long_prompt(path, TOKENS)
        self.messages = [{"role": "user", "content": self._prompt}]
        self._prefills_s = []

    def turn(self, tokens, event=None):
        """Gives when each token came, and the usage. `event` is called once, during the answer."""
        body = {
            "model": self._model,
            "messages": self.messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": True,  # So that a token without text is sent too.
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        start, arrivals, text, usage = time.perf_counter(), [], "", None
        for chunk in self._ours.stream(body):
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                text += choice["delta"].get("content") or ""
                arrivals += [time.perf_counter() - start] * bool(choice.get("logprobs"))
            if event and len(arrivals) >= _EVENT_AFTER_TOKENS:
                event, _ = None, event()
        assert usage["completion_tokens"] == tokens, usage
        if not usage["prompt_tokens_details"]["cached_tokens"]:
            self._prefills_s.append(arrivals[0])
        self.messages.append({"role": "assistant", "content": text})
        return arrivals, usage

    def longest_pause_s(self, tokens, event):
        """Of an answer that begins on one placement and ends on another."""
        before = self._ours.placement()["id"]
        arrivals, _ = self.turn(tokens, event)
        assert (after := self._ours.placement())["id"] != before and after["activity"]["tokens"]
        return max(later - earlier for earlier, later in pairwise(arrivals))

    def restart(self):
        """Returns once the model has loaded again."""
        for node in self.nodes:
            node.process.terminate()
        for node in self.nodes:
            node.process.wait()
        for node in self.nodes:
            node.restart()
        self._ours.wait_ready()
        eventually(lambda: [each["state"] for each in placements(self.nodes[0])] == ["ready"])

    def against_prefill(self, name, seconds):
        (again,) = self._ours.generate(Work((self._prompt,), tokens=1))
        prefills_s = [*self._prefills_s, again.first_s]
        stages = [(stage["node"], *stage["layers"]) for stage in self.stages()]
        figures = {name: seconds, "prefills_s": prefills_s, "stages_after": stages}
        return {"ratio": min(prefills_s) / seconds} | figures

    def stages(self):
        return self._ours.placement()["stages"]


@contextmanager
def conversation(size):
    path = models.path(size)
    with cluster({name: {"threads": 2, "flags": ["--no-standby"]} for name in "abc"}) as ours:
        counts = models.layer_counts(path, (3 / 8, 1 / 4, 3 / 8))
        ours.load(path, CONTEXT, split_flag("abc", counts), "--draft", "none")
        ours.ask_through(ours.nodes[0])
        yield Conversation(ours, path)
