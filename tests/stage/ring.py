"""The real scheduler and real stages in this process, whose placement a test can change."""

import random
from collections import Counter
from itertools import pairwise

from potluck.core import memory
from potluck.core.hardware import CPU
from potluck.core.requests import Generation, Sampling
from potluck.core.timing import RingCost, StageCost
from potluck.scheduler.costs import CostModel
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator
from potluck.stage import protocol, saved
from potluck.stage.runner import ModelRunner
from potluck.stage.watchdog import Watchdog
from tests.engine.chain import Chain, distance


class _RecordingScheduler(Scheduler):
    def _sample(self, request, logits):
        self.seen.append((list(request.tokens), logits.copy()))
        return super()._sample(request, logits)


class Ring:
    """All stages share one folder, as if every saved cache had been carried across."""

    def __init__(self, model, cuts, folder=None, *, context=1024, seed=0, **settings):
        self.model, self.folder, self.context = model, folder, context
        self.cap_bytes = settings.get("cap_bytes", 1 << 30)
        self.kept_bytes = settings.get("kept_bytes", memory.kept_output_bytes(model.shape, context))
        self.slots = settings.get("slots", min(8, memory.sequence_slots(model.shape, context)))
        self.speculates = settings.get("speculates", False)
        self.device = settings.get("device", CPU)  # Of the stages that start from now on.
        self.random = random.Random(seed)
        self.runners = {}  # By their layers.
        self.computed = Counter()  # Rows since the last placement, by a stage's first layer.
        self.seen = []  # Each sample's tokens and logits.
        self.open = {}  # The prompt, options and output of each request that hasn't ended.
        self.outputs, self.cached = {}, {}
        self.place(cuts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for runner in self.runners.values():
            runner.stage.close()

    def place(self, cuts, *, lost=(), ended=()):
        """Stages that the cuts leave out end in order, and so do `ended`. Those `lost` don't."""
        spans = list(pairwise((0, *cuts, self.model.layers)))
        cost = RingCost(tuple(StageCost(0.02, 0.004, index) for index in range(len(spans))), 0.06)
        for span, runner in list(self.runners.items()):
            if span[0] not in lost and (span not in spans or span[0] in ended):
                runner.bind(protocol.Rebind("", 0, cost))
                runner.sequences.save_leftovers()
            if span not in spans or span[0] in (*lost, *ended):
                self.runners.pop(span).stage.close()
        self.runners = {span: self.runners.get(span) or self._start(*span) for span in spans}
        self.stages = list(self.runners.values())
        for position, runner in enumerate(self.stages):
            runner.bind(protocol.Rebind("", position, cost))
        rollback = memory.rollback(self.model.shape, self.context)
        self.cache, costs = (
            KVCacheManager(self.context, self.slots, rollback=rollback),
            CostModel(cost),
        )
        self.scheduler = _RecordingScheduler(
            self.cache,
            costs,
            Speculator(costs, None, replays=rollback == 0) if self.speculates else None,
            is_end=lambda token: False,
            find_saved=self.stages[-1].sequences.find_saved,
        )
        self.scheduler.seen = self.seen
        self.computed.clear()
        for id, request in self.open.items():
            self.scheduler.submit(id, *request)

    def restart(self, cuts):
        self.place(cuts, ended=[first for first, _ in self.runners])

    def submit(self, prompt, max_tokens, **options):
        id = str(len(self.outputs))
        self.outputs[id] = []
        generation = Generation(max_tokens=max_tokens, sampling=Sampling(temperature=0), **options)
        self.open[id] = prompt, generation, self.outputs[id]
        self.scheduler.submit(id, prompt, generation)
        return id

    def ask(self, prompt, max_tokens=4):
        id = self.submit(prompt, max_tokens)
        self.drain()
        return id

    def cancel(self, id):
        self.scheduler.cancel(id)
        del self.open[id]

    def drain(self):
        while self.step():
            pass
        assert not self.open

    def step(self):
        """One stage runs one batch. False when there is nothing left to do."""
        numbers = self.scheduler.cancel_batches()
        for runner in self.stages:
            runner.cancel_batches(numbers if self.random.random() < 0.7 else [])
        while batch := self.scheduler.next_batch():
            has_rows = batch.tokens and len(self.stages) > 1 and not any(batch.skips[:1])
            self._send(0, batch, (), [self.model.embedded(batch.tokens)] if has_rows else [], ())
        self.cache.audit()
        if not (busy := [index for index, runner in enumerate(self.stages) if runner.queue]):
            return False
        runner = self.stages[index := self.random.choice(busy)]
        before = len(runner.queue[0][1].timings)
        batch, output, timings, _, held = runner.run_next()
        self.computed[runner.stage.layers.start] += len(batch.tokens) * (len(timings) - before)
        if index + 1 < len(self.stages):
            self._send(index + 1, batch, timings, output, held)
            return True
        for sampled in self.scheduler.complete(batch.number, output[0] if output else None, held):
            self.outputs[sampled.request].append(sampled.token)
            self.cached[sampled.request] = sampled.cached
            if sampled.finish:
                del self.open[sampled.request]
        return True

    def worst_distance(self, most=12):
        """Of some samples' logits, from those of the whole model with an empty cache."""
        distances = []
        with Chain(self.model, context=1024, threads=1) as whole:
            for tokens, logits in self.seen[:: -max(1, len(self.seen) // most)]:
                whole.clear()
                for start in range(0, len(tokens), 256):
                    expected = whole.logits(tokens[start : start + 256], start)
                distances.append(distance(logits, expected))
        return max(distances)

    def _send(self, position, batch, timings, tensors, held):
        envelope = b"".join(protocol.pack_forward("", position, batch, timings, tensors, held=held))
        forward = protocol.read_message(envelope, protocol.STAGE_INPUTS)
        self.stages[position].queue.append((0.0, forward, envelope))

    def _start(self, first, end):
        file, options = self.model.part(
            first, end, context=self.context, slots=self.slots, threads=1, device=self.device
        )
        variant = saved.variant_of("f16", "f32")
        saving = self.folder and protocol.Saving(str(self.folder / "key"), variant, self.cap_bytes)
        kept_bytes = 0 if options.head else self.kept_bytes
        setup = protocol.Setup("", 0, file, options, "f32", None, kept_bytes, saving)
        return ModelRunner(setup, None, protocol.Outbox(lambda *_: None), Watchdog())
