"""Whether a model, cut anywhere, equals the whole one. Tests and a benchmark share this."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from potluck.core.memory import BATCH_ROWS, sequence_slots
from potluck.engine.native import abi, library
from tests.engine.chain import Chain, distance
from tests.support.reference import Reference

# In the longer context, sliding layers keep only their windows.
CONTEXTS = {"f16": 2048, "q8_0": 512}
SLOTS = 4
PROMPT_TOKENS = 37  # More than the generator's sliding window, and no multiple of a block's size.
# Of the logits' norm. A sequence that shares a batch is rounded otherwise than one that runs alone.
ROUNDING = 0.02


class Session:
    """One run of batches, copies and trims, which remembers what each sequence has read.

    Sequences for which the model has no slot are left out.
    """

    def __init__(self, chain):
        self.chain = chain
        self.logits = []  # Of each batch: a row for the last token of each of its sequences.
        self.histories = []  # For each of those rows, all the tokens that led to it.
        self._cached = {sequence: [] for sequence in range(_slots(chain.model))}
        self._random = np.random.default_rng(0)

    def run(self):
        """The first three batches have one sequence, and the last has every one."""
        self.batch({0: PROMPT_TOKENS})
        self.batch({0: 1})
        self.batch({0: 1})  # It reuses the graph.
        self.batch({3: 9, 1: 4, 0: 1})
        self.batch({3: 1, 0: 1, 1: 1})
        self.copy(0, 2)
        self.batch({2: 2, 0: 2})
        if not self.chain.model.shape.recurrent:
            self.trim(0, len(self._cached[0]) - 7)
        elif self.chain.model.shape.speculates:
            self.trim(1, 0)
            self.reject_drafts(0, 1)
        self.trim(1, 0)
        self.batch({0: 3, 1: 5, 2: 1, 3: 1})
        return self

    def run_full_batch(self):
        """After this, masks and indices are wider than the first block of the cache."""
        self.batch({0: BATCH_ROWS})
        self.batch({0: 1, 3: 1})
        return self

    def batch(self, counts):
        sequences, positions, tokens, outputs = [], [], [], []
        counts = {sequence: counts[sequence] for sequence in counts if sequence in self._cached}
        for sequence, count in counts.items():
            cached = self._cached[sequence]
            sequences += [sequence] * count
            positions += range(len(cached), len(cached) + count)
            cached += self._random.integers(0, 128, count).tolist()
            tokens += cached[-count:]
            outputs.append(len(tokens) - 1)
        self.logits.append(self.chain.forward(sequences, positions, tokens, outputs))
        self.histories.append([list(self._cached[sequence]) for sequence in counts])

    def reject_drafts(self, sequence, spare):
        """Two batches are taken back, and then one more from the same snapshot."""
        length = len(self._cached[sequence])
        self.chain.snapshot(sequence, spare, length)
        for counts in ((3, 1), (2,)):
            for count in counts:
                self.batch({sequence: count})
            self.chain.restore(sequence, spare, length)
            del self._cached[sequence][length:]

    def copy(self, source, target):
        if target in self._cached:
            self._cached[target] = list(self._cached[source])
            self.chain.copy(source, target, len(self._cached[source]))

    def trim(self, sequence, keep):
        if sequence in self._cached:
            del self._cached[sequence][keep:]
            self.chain.trim(sequence, keep)


def check_every_cut(model, kv_type="f16", *, singly=True):
    """Raises AssertionError unless each legal cut (`singly`), and all at once, change nothing.

    Gives the cuts at which that proves too little, since a tensor that crosses goes unnoticed.
    """
    cuts, unproven = model.shape.cuts, []
    with opened(model, (), kv_type=kv_type) as (chain, kernels):
        whole = Session(chain).run()
        _check_against_libllama(whole, kv_type)
        whole.run_full_batch()
    for some in dict.fromkeys([cuts, *((cut,) for cut in cuts if singly)] if cuts else []):
        where = f"cut at {some} with an {kv_type} cache"
        with opened(model, some, kv_type=kv_type) as (chain, stages_kernels):
            assert stages_kernels == kernels * len(chain.stages), f"{where}: {stages_kernels}"
            split = Session(chain).run()
            if some == cuts:
                split.run_full_batch()
            for index, logits in enumerate(split.logits):
                assert np.array_equal(logits, whole.logits[index]), (
                    f"{where}: batch {index} differs"
                )
            if len(some) == 1 and kv_type == "f16" and unnoticed_tensors(chain):
                unproven += some
    return unproven


def _check_against_libllama(whole, kv_type):
    """The uncut stage is the reference for several sequences, so it is held to libllama first."""
    with Reference(whole.chain.model.path, 1, CONTEXTS[kv_type], kv_type) as reference:
        start = 0
        for (logits,), (history,) in zip(whole.logits[:3], whole.histories, strict=False):
            expected, start = reference.logits(history[start:], start), len(history)
            assert np.array_equal(logits, expected), f"uncut, it differs after {start} tokens"
        if kv_type != "f16":
            return
        for index, history in enumerate(whole.histories[-1]):
            reference.reset()
            error = distance(whole.logits[-1][index], reference.logits(history))
            assert error < ROUNDING, f"uncut, sequence {index} is {error:.3f} from itself alone"


def contradicts_itself(path):
    """Whether libllama alone gives other logits for a prompt than for its tokens one at a time."""
    tokens = list(range(5, 17))
    with Reference(path, 1) as reference:
        at_once = reference.logits(tokens)
        reference.reset()
        *_, singly = (reference.logits([token], at) for at, token in enumerate(tokens))
    return distance(at_once, singly) > ROUNDING


def unnoticed_tensors(chain):
    """Those that cross the only cut and can be spoilt with no effect on the logits, by their index.

    If there were any, equal logits would not show that they had arrived whole.
    """
    first, head = chain.stages
    tokens = list(range(5, 17))
    batch = ([0] * len(tokens), range(len(tokens)), tokens, range(len(tokens)))
    chain.clear()
    sent = first.forward(*batch, [chain.model.embedded(tokens)])

    def logits(received):
        head.clear()
        return head.forward(*batch, received)[0].tobytes()

    def spoilt(index):
        other = np.full_like(sent[index], not sent[index].any())
        return [*sent[:index], other, *sent[index + 1 :]]

    expected = logits(sent)
    unnoticed = [index for index in range(len(sent)) if logits(spoilt(index)) == expected]
    assert logits(sent) == expected, "a cleared stage doesn't repeat itself"
    return unnoticed


@contextmanager
def opened(model, cuts, each=None, kv_type="f16"):
    """A chain, and what libllama decided about each fused kernel in each stage, in its words."""
    log, decisions = library.Log(), []
    options = {"threads": 1, "slots": _slots(model), "context": CONTEXTS[kv_type]}

    def listen(level, text, user):
        log.add(level, text, user)
        if text.startswith(b"resolve_fused_ops") and text.rstrip().endswith(b"abled"):
            decisions.append(text.decode().strip())

    callback = abi.LogCallback(listen)
    try:
        with mock.patch.object(library, "_listener", lambda: (log, callback)):
            chain = Chain(model, cuts, each, kv_type=kv_type, **options)
        with chain:
            yield chain, decisions
    finally:
        library.capture_log()  # libllama must not be left with a callback that has been freed.


def _slots(model):
    return min(SLOTS, sequence_slots(model.shape, CONTEXTS["f16"]))
