"""The real scheduler round a ring of fake stages, which run in a seeded random order.

A fake model's logits depend on every token in the stage's own cache, so any mix-up shows.
"""

import random
import zlib
from collections import defaultdict, deque
from itertools import chain

import numpy as np

from potluck.core.memory import BATCH_ROWS, OUTPUT_ROWS
from potluck.core.timing import RingCost, StageCost
from potluck.scheduler.costs import CostModel
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.protocol import Release, Restore, Snapshot, Spill, Trim
from potluck.scheduler.sampling import sample
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator

VOCABULARY = 24
END = 0
_NOISE = np.random.default_rng(0).standard_normal((10_007, VOCABULARY), np.float32)


def model(tokens, noise_seed=0):
    """Mostly follows the last token, so that text repeats and can be drafted."""
    text = bytes(tokens) if min(tokens) >= 0 else str(tokens).encode()
    logits = _NOISE[zlib.crc32(text, noise_seed) % len(_NOISE)].copy()
    logits[tokens[-1] * 7 % (VOCABULARY - 1) + 1] += 3
    logits[END] -= 1
    return logits


def plain_answer(prompt, generation, context, grammar=None):
    """One token at a time, with no ring. It uses the grammar up."""
    tokens = list(prompt)
    while len(tokens) < min(context, len(prompt) + (generation.max_tokens or context)):
        allowed = grammar.allowed() if grammar else None
        token = sample(model(tokens), generation.sampling, tokens, len(prompt), allowed).token
        if token == END and (grammar or not generation.ignore_eos):
            break
        if grammar:
            grammar.advance(token)
        tokens.append(token)
    return tokens[len(prompt) :]


class FakeDrafter:
    decode_s = 0.001

    def __init__(self, own_share=0.25):
        self._own_share = own_share

    def logits(self, tokens):
        share = self._own_share
        return (1 - share) * model(tokens) + share * model(tokens, noise_seed=1)


class FakeStage:
    """As strict as libllama: no gaps, no overflow, and no going back past the rollback."""

    def __init__(self, capacity, rollback):
        self.capacity, self.rollback = capacity, rollback
        self.floors = defaultdict(int)
        self.slots = defaultdict(list)
        self.snapshots = {}
        self.queue = deque()
        self.cancelled = set()
        self.rows_computed = 0

    def used(self):
        return len(set(map(id, chain.from_iterable(self.slots.values()))))

    def run(self):
        batch, skipped = self.queue.popleft()
        skipped = skipped or batch.number in self.cancelled
        for edit in batch.edits:
            if isinstance(edit, Trim):
                assert edit.keep == 0 or edit.keep >= self.floors[edit.slot]
                self.floors[edit.slot] = min(self.floors[edit.slot], edit.keep)
                del self.slots[edit.slot][edit.keep :]
                self.snapshots.pop(edit.slot, None)
            elif isinstance(edit, Snapshot):
                assert not self.slots[edit.spare] and edit.spare not in self.snapshots
                self.snapshots[edit.spare] = list(self.slots[edit.slot])
            elif isinstance(edit, Restore):
                assert len(self.snapshots[edit.spare]) == edit.length
                assert self.slots[edit.slot][: edit.length] == self.snapshots[edit.spare]
                self.floors[edit.slot] = edit.length
                del self.slots[edit.slot][edit.length :]
            elif not isinstance(edit, Release | Spill):
                source = self.slots[edit.source]
                # A cancelled branch may follow rows that were cancelled with it.
                is_branch = (edit.target, edit.length) in zip(
                    batch.slots, batch.positions, strict=True
                )
                assert len(source) >= edit.length or (skipped and is_branch)
                assert not self.slots[edit.target]
                assert edit.length >= self.floors[edit.source] and edit.target not in self.snapshots
                self.floors[edit.target] = 0 if self.rollback is None else edit.length
                self.slots[edit.target] = source[: edit.length]
        if skipped:
            return batch, None
        assert len(batch.tokens) <= BATCH_ROWS and len(batch.outputs) <= OUTPUT_ROWS
        logits = []
        rows = zip(batch.slots, batch.positions, batch.tokens, strict=True)
        for row, (slot, position, token) in enumerate(rows):
            assert position == len(self.slots[slot]) and slot not in self.snapshots
            self.slots[slot].append([token])
            if self.rollback is not None:
                self.floors[slot] = max(self.floors[slot], position + 1 - self.rollback)
            if row in batch.outputs:
                logits.append(model([cell[0] for cell in self.slots[slot]]))
        assert self.used() <= self.capacity
        self.rows_computed += len(batch.tokens)
        return batch, np.array(logits)


class Ring:
    def __init__(
        self,
        seed=0,
        *,
        stages=3,
        context=512,
        slots=8,
        rollback=None,
        speculate=False,
        draft=None,
        links_s=0.06,
        row_s=0.004,
        is_encoded=lambda request, token: True,
    ):
        self.random = random.Random(seed)
        self.cache = KVCacheManager(context, slots, rollback=rollback)
        stage_costs = tuple(StageCost(0.02, row_s, index) for index in range(stages))
        costs = CostModel(RingCost(stage_costs, links_s if stages > 1 else 0.0))
        self.speculator = Speculator(costs, draft, replays=rollback == 0) if speculate else None
        self.scheduler = Scheduler(self.cache, costs, self.speculator, END.__eq__, is_encoded)
        self.stages = [FakeStage(context, rollback) for _ in range(stages)]
        self.answers = defaultdict(list)
        self.finished = {}
        self.most_in_flight = 0
        self.batches = []
        self._cancellations = [deque() for _ in range(stages)]

    def send(self):
        if numbers := self.scheduler.cancel_batches():
            for inbox in self._cancellations:
                inbox.append(numbers)
        while batch := self.scheduler.next_batch():
            self.batches.append(batch)
            self.stages[0].queue.append((batch, False))
        while self.random.random() < 0.3 and self.scheduler.draft_ahead():
            pass
        self.most_in_flight = max(self.most_in_flight, sum(len(s.queue) for s in self.stages))
        self.cache.audit()

    def step(self):
        """One stage runs one batch. False when there is nothing left to do."""
        self.send()
        busy = [index for index, stage in enumerate(self.stages) if stage.queue]
        if not busy:
            return False
        index = self.random.choice(busy)
        # A cancellation may reach a stage at any time, or too late to matter.
        while self._cancellations[index] and self.random.random() < 0.6:
            self.stages[index].cancelled.update(self._cancellations[index].popleft())
        batch, logits = self.stages[index].run()
        if index + 1 < len(self.stages):
            self.stages[index + 1].queue.append((batch, logits is None))
            return True
        for sampled in self.scheduler.complete(batch.number, logits):
            self._record(sampled)
        return True

    def resume(self, request, prompt, generation, output_tokens, grammar=None):
        self.answers[request] = list(output_tokens)
        if ending := self.scheduler.submit(
            request, prompt, generation, output_tokens, grammar=grammar
        ):
            self._record(ending)

    def _record(self, sampled):
        assert sampled.request not in self.finished
        assert sampled.index == len(self.answers[sampled.request])
        if sampled.token is not None:
            self.answers[sampled.request].append(sampled.token)
        if sampled.finish:
            self.finished[sampled.request] = sampled

    def drain(self):
        for _ in range(100_000):
            if not self.step():
                break
        assert not self.scheduler.running and not self.scheduler.waiting
        for stage in self.stages:
            assert stage.used() == self.cache.used and not stage.snapshots
            for slot in self.cache.slots:
                assert [cell[0] for cell in stage.slots[slot.index]] == slot.tokens

    def ask(self, request, prompt, generation):
        self.scheduler.submit(request, prompt, generation)
        self.drain()
        return self.finished[request]
