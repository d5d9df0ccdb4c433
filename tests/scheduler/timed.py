"""The real scheduler on a ring with a clock, to see whether speculation saves time.

Stages that share cores slow each other down, and every machine's speed may drift and flicker.
"""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from potluck.core.requests import Generation, Sampling
from potluck.core.timing import RingCost, RoundTrip, StageCost, StageTiming
from potluck.scheduler.costs import CostModel, Estimate
from potluck.scheduler.kv_cache import KVCacheManager, common_length
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator

VOCABULARY = 4096


@dataclass
class Text:
    tokens: list[int]  # The prompt, and then the model's output.
    prompt_length: int
    # For each output token: the draft model's, its margin, and its runner-up.
    drafts: list[tuple[int, float, int]]


@dataclass
class Setting:
    steps_s: tuple[float, ...]
    resources: tuple[int, ...]
    hop_s: float
    factors: dict[int, float]  # A batch's time over one row's. Other sizes lie on the line.
    draft_s: float
    noise: float = 0.0
    misjudged: float = 1.0  # The planner's prediction over the truth.

    def factor(self, rows):
        most = max(self.factors)
        inside = np.interp(rows, list(self.factors), list(self.factors.values()))
        return float(inside) * max(1.0, rows / most)


def invented_text(seed, acceptance, length=128, second=0.0):
    """The draft model is more often right where it is surer, as a real one is.

    Where it is wrong, its runner-up is right with the probability `second`.
    """
    rng = random.Random(seed)
    tokens = [rng.randrange(1, VOCABULARY) for _ in range(40 + length)]
    drafts = [
        (token, rng.expovariate(0.4)) if rng.random() < acceptance else (0, rng.expovariate(1.4))
        for token in tokens[40:]
    ]
    seconds = [token if rng.random() < second else 1 for token in tokens[40:]]
    return Text(tokens, 40, [(*draft, each) for draft, each in zip(drafts, seconds, strict=True)])


def _logits(token, margin, runner_up=1):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[runner_up] = 1e-4
    logits[token] = margin + 1e-3
    return logits


class _Draft:
    def __init__(self, ring):
        self._ring, self._held = ring, []
        self._step = Estimate(ring.setting.draft_s)
        self.owed_s = 0.0

    @property
    def decode_s(self):
        return self._step.value

    def logits(self, tokens):
        keep = common_length(self._held, tokens, len(tokens) - 1)
        rows = tokens[keep : keep + 64]
        self._held[keep:] = rows
        spent_s = self._ring.setting.draft_s * (0.75 + 0.25 * len(rows)) * self._ring.slowness()
        self.owed_s += spent_s
        self._ring.drafting_s += spent_s
        if len(rows) == 1:
            self._step.observe(spent_s)
        text = self._ring.text
        if len(self._held) == len(tokens):
            return _logits(*text.drafts[(len(tokens) - text.prompt_length) % len(text.drafts)])
        return None


class TimedRing:
    def __init__(self, setting, *, speculate, seed=0):
        self.setting, self.now, self.drafting_s = setting, 0.0, 0.0
        self._random = random.Random(seed)
        wrong = setting.misjudged
        stages = tuple(
            StageCost(step_s * wrong, step_s * wrong * setting.factor(32) / 32, resource)
            for step_s, resource in zip(setting.steps_s, setting.resources, strict=True)
        )
        self._costs = CostModel(RingCost(stages, setting.hop_s * len(stages)))
        self._draft = _Draft(self)
        speculator = Speculator(self._costs, self._draft) if speculate else None
        cache = KVCacheManager(4096, 8, rollback=None)
        self._scheduler = Scheduler(cache, self._costs, speculator, lambda token: False)
        self._queues = [deque() for _ in stages]
        self._cancelled = [set() for _ in stages]
        self._messages, self._numbers = [], itertools.count()
        self._stages = [self._stage(index) for index in range(len(stages))]
        self._in_flight = 0
        self._work = {}  # What each busy stage has left to do.

    def slowness(self):
        drift = math.sin(self.now / 1.3) + math.sin(self.now / 4.7)
        return math.exp(self.setting.noise * (drift + self._random.gauss()))

    def tokens_per_s(self, text):
        self.text, self._sampled_at = text, []
        length = len(text.drafts)
        generation = Generation(sampling=Sampling(temperature=0.0), max_tokens=length)
        self._scheduler.submit(str(self.now), text.tokens[: text.prompt_length], generation)
        while len(self._sampled_at) < length:
            self._advance()
        return (length - 1) / (self._sampled_at[-1] - self._sampled_at[0])

    def _advance(self):
        for index, stage in enumerate(self._stages):
            if index not in self._work and (work_s := next(stage)) is not None:
                self._work[index] = work_s
        resources = self.setting.resources
        sharing = Counter(resources[index] for index in self._work)
        waits = [left * sharing[resources[index]] for index, left in self._work.items()]
        wait_s = min(waits + [arrival - self.now for arrival, *_ in self._messages[:1]], default=0)
        self.now += wait_s
        for index in list(self._work):
            self._work[index] -= wait_s / sharing[resources[index]]
            if self._work[index] < 1e-9:
                del self._work[index]
        while self._messages and self._messages[0][0] <= self.now + 1e-9:
            _, _, index, message = heapq.heappop(self._messages)
            if isinstance(message, list):
                self._cancelled[index].update(message)
            else:
                self._queues[index].append((self.now, *message))

    def _transmit(self, index, message):
        arrival = self.now + self.setting.hop_s
        heapq.heappush(self._messages, (arrival, next(self._numbers), index, message))

    def _stage(self, index):
        """Yields work to do, or None when there is none."""
        is_head, queue = index == len(self._queues) - 1, self._queues[index]
        while True:
            if is_head:
                yield from self._send()
            if not queue:
                yield None
                continue
            arrived_s, batch, sent_s, timings = queue.popleft()
            if (
                batch.tokens
                and len(timings) == index
                and batch.number not in self._cancelled[index]
            ):
                start_s, factor = self.now, self.setting.factor(len(batch.tokens))
                yield self.setting.steps_s[index] * factor * self.slowness()
                timings += (StageTiming(start_s - arrived_s, self.now - start_s),)
            if is_head:
                self._finish(batch, RoundTrip(sent_s, self.now, len(batch.tokens), timings))
            else:
                self._transmit(index + 1, (batch, sent_s, timings))

    def _finish(self, batch, trip):
        self._in_flight -= 1
        self._costs.observe(trip, more_in_flight=self._in_flight > 0)
        tokens = self.text.tokens
        after = [tokens[(batch.positions[row] + 1) % len(tokens)] for row in batch.outputs]
        sampled = self._scheduler.complete(batch.number, [_logits(token, 1) for token in after])
        self._sampled_at += [self.now] * len(sampled)
        if numbers := self._scheduler.cancel_batches():
            self._cancelled[-1].update(numbers)
            for index in range(len(self._queues) - 1):
                self._transmit(index, numbers)

    def _send(self):
        while True:
            batch = self._scheduler.next_batch()
            paused = not (batch or self._queues[-1]) and self._scheduler.draft_ahead()
            if self._draft.owed_s:
                owed_s, self._draft.owed_s = self._draft.owed_s, 0.0
                yield owed_s
            if batch:
                self._in_flight += 1
                self._transmit(0, (batch, self.now, ()))
            elif not paused:
                return
