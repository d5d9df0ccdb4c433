"""Caches of windows, driven by the scheduler's own record, against caches that keep everything."""

import random

import pytest

from potluck.core import memory
from potluck.core.errors import InvalidRequestError
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.protocol import Copy, Trim
from tests.engine.chain import Chain, Model, distance, layout_here, tokens_of
from tests.support.random_models import random_header, random_model

CLOSE = 0.01  # Another layout of the cells sums in another order.
CONTEXT, SLOTS = 4096, 4


def wander(model, cuts, seed, steps):
    """Random appends, trims and copies, as the record allows. Gives each text and its logits."""
    rng, seen = random.Random(seed), []
    record = KVCacheManager(CONTEXT, SLOTS, rollback=memory.rollback(model.shape, CONTEXT))
    busy = []
    with Chain(model, cuts, context=CONTEXT, slots=SLOTS, threads=1) as chain:
        for _ in range(steps):
            if len(busy) == SLOTS - 1 or (busy and rng.random() < 0.15):
                slot = busy.pop(rng.randrange(len(busy)))
                record.release(slot, len(slot.tokens))
            if not busy or rng.random() < 0.3:
                source = rng.choice(record.slots)
                length = rng.randint(source.floor, len(source.tokens))
                busy.append(record.acquire(source if length else None, length))
            slot = rng.choice(busy)
            if rng.random() < 0.2:
                record.checkpoint(slot)
            keep = rng.choice([slot.floor, len(slot.tokens)])
            record.trim(slot, keep if keep < 400 and rng.random() < 0.9 else 0)
            start, tokens = len(slot.tokens), rng.choices(range(4, 100), k=rng.choice([1, 5, 150]))
            record.append(slot, tokens)
            slot.committed = len(slot.tokens)
            for edit in record.take_edits():
                if isinstance(edit, Trim):
                    chain.trim(edit.slot, edit.keep)
                elif isinstance(edit, Copy):
                    chain.copy(edit.source, edit.target, edit.length)
            seen.append((list(slot.tokens), chain.logits(tokens, start, slot.index)))
    return seen


def assert_equal_to_fresh_runs(model, seen):
    with Chain(model, context=1024, threads=1) as whole:
        for text, logits in seen:
            whole.clear()
            for start in range(0, len(text), 256):
                expected = whole.logits(text[start : start + 256], start)
            assert distance(logits, expected) < CLOSE


@pytest.mark.parametrize(("variant", "window"), [("gemma3", 8), ("gemma3", 100), ("gpt-oss", 60)])
def test_a_cache_of_windows_gives_what_a_full_one_does(tmp_path, variant, window):
    keys = {"attention.sliding_window": window}
    if variant == "gpt-oss":  # With every expert chosen, rounding can't change the choice.
        keys["expert_used_count"] = 4
    random_model(tmp_path / "m.gguf", variant, layers=6, keys=keys)
    model = Model(tmp_path / "m.gguf")
    assert_equal_to_fresh_runs(model, wander(model, (3,), window, 80))


def test_going_back_past_the_rollback_is_refused(tmp_path):
    random_model(tmp_path / "m.gguf", "gemma3", layers=6)
    with Chain(tmp_path / "m.gguf", context=CONTEXT) as chain:
        chain.logits(tokens_of(100))
        for edit in (lambda: chain.trim(0, 91), lambda: chain.copy(0, 1, 91)):
            with pytest.raises(InvalidRequestError, match="position 91"):
                edit()
        chain.trim(0, 92)


def test_gemma_3_27b_caches_a_fifth_of_what_full_windows_take():
    sizes = {"width": 5376, "heads": 32, "kv_heads": 16, "head_size": 128, "layers": 62}
    keys = {"attention.sliding_window": 1024}
    shape = layout_here(random_header("gemma3", context=1 << 17, keys=keys, **sizes)).shape
    slots = memory.sequence_slots(shape, 1 << 17)
    total = sum(memory.layer_bytes(layer, 1 << 17, "f16", slots) for layer in shape.layers)
    cache = total - sum(layer.weight_bytes for layer in shape.layers)
    assert 62 * 8192 * (1 << 17) / cache == pytest.approx(5, abs=0.1)
    assert (slots, memory.rollback(shape, 1 << 17)) == (4, 64)
    assert (memory.sequence_slots(shape, 4096), memory.rollback(shape, 4096)) == (32, None)
