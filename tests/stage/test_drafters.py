"""Each kind of drafter, against a plainer way to the same logits."""

import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from potluck.core import memory
from potluck.stage.drafters import states
from potluck.stage.drafters.model import DraftModel
from potluck.stage.drafters.states import BlockDrafter, ChainDrafter
from potluck.stage.drafters.text import Spellings, TextDrafter
from potluck.stage.protocol import DraftSetup
from tests.engine.chain import Chain, Model, distance, options, tokens_of, vocabulary_of
from tests.support import llama_source
from tests.support.random_drafters import random_drafter
from tests.support.random_models import random_model
from tests.support.real_models import GRANITE_4, gguf_path
from tests.support.reference import Reference

CLOSE = 0.01
KINDS = [
    *((variant, "own") for variant in ("qwen35", "qwen35moe", "glm4moe")),
    *(("qwen35", kind) for kind in ("mtp", "dflash")),
    *(("qwen3", kind) for kind in ("eagle3", "dspark")),
]


def draft_model(model, context=512):
    recurrent = model.shape.recurrent
    own = options(context=context, slots=memory.RECURRENT_SLOTS if recurrent else 1, threads=1)
    own = replace(own, recurrent=recurrent, batching=model.layout.batching)
    return DraftModel(DraftSetup(model.file(), own))


def caught_up(drafter, tokens):
    return next(found for _ in range(20) if (found := drafter.logits(tokens)) is not None)


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen35"])
def test_a_draft_model_goes_back_to_any_point_of_its_text(tmp_path, variant):
    random_model(tmp_path / "m.gguf", variant, layers=3)
    model, rng, tokens = Model(tmp_path / "m.gguf"), random.Random(0), tokens_of(70)
    drafter = draft_model(model)
    with Reference(model.path, 1) as reference:
        for _ in range(120):
            back = rng.choice([0] * 12 + [1, 1, 2, 5, 20, 60])
            tokens = tokens[: max(1, len(tokens) - back)]
            tokens += rng.choices(range(4, 380), k=rng.choice([0, 1, 1, 1, 1, 3, 9]))
            reference.reset()
            assert distance(caught_up(drafter, tokens), reference.logits(tokens)) < CLOSE


def test_a_draft_model_reads_the_end_of_a_text_that_is_too_long(tmp_path):
    random_model(tmp_path / "m.gguf", layers=2)
    model, tokens = Model(tmp_path / "m.gguf"), tokens_of(1000)
    drafter = draft_model(model, context=256)
    with Reference(model.path, 1) as reference:
        for length, first in ((800, 673), (790, 673), (928, 673), (929, 802), (100, 1)):
            reference.reset()
            expected = reference.logits(tokens[:1] + tokens[first:length])
            assert distance(caught_up(drafter, tokens[:length]), expected) < CLOSE


PROSE = "It was 1995, and the extraordinary thing was that nobody noticed. Żółw, 你好!\n\n"
CODE = "def main(rows):\n    n = 0\n    for row in rows:\n        n += row\n    return n\n\n\n"


@pytest.fixture(scope="module")
def through_text():
    """SmolLM2 drafts in Granite's vocabulary, which has twice as many tokens."""
    target = vocabulary_of(gguf_path(GRANITE_4, "Q8_0"))
    model = Model(gguf_path("135M", "Q8_0"))
    return TextDrafter(draft_model(model), target), target, vocabulary_of(model.path)


def test_the_text_is_tokenised_as_a_whole_however_it_has_grown_and_shrunk(through_text):
    drafter, target, own = through_text
    tokens, rng = target.tokenize((PROSE + CODE) * 2, False), random.Random(0)
    for length in [*range(1, len(tokens)), *rng.choices(range(1, len(tokens)), k=50)]:
        text = b"".join(map(target.name, tokens[:length])).decode(errors="ignore")
        assert drafter._own_tokens(tokens[:length]) == own.tokenize(text, True)


@pytest.mark.parametrize("text", [PROSE.partition(" Ż")[0] + "\n\n", CODE], ids=["prose", "code"])
def test_a_repeated_text_is_drafted_in_the_targets_own_tokens(through_text, text):
    drafter, target, own = through_text
    tokens = target.tokenize(text * 5, False)
    assert {target.name(token) for token in tokens} - set(Spellings(own).of), "It is too easy."
    for at in range(3 * len(tokens) // 5, 4 * len(tokens) // 5):
        drafted = int(caught_up(drafter, tokens[:at]).argmax())
        assert target.name(drafted) == target.name(tokens[at])


class Drafted:
    """A chain, and on its head a drafter that reads its states."""

    def __init__(self, model, drafter, cuts=()):
        is_own = drafter is model
        shape = memory.own_drafter(model.shape) if is_own else drafter.shape
        self.chain = Chain(model, cuts, mtp=is_own, reader=shape.reader, threads=1)
        self._context = self.chain.stages[-1].open_drafter(None if is_own else drafter.file())
        self.restart()

    def restart(self):
        self.chain.clear()
        self._context.clear()
        kind = BlockDrafter if self._context.reader.kind == "dflash" else ChainDrafter
        self.drafter = kind(self._context)
        assert not self.drafter.failure

    def compute(self, tokens, start, request="r"):
        logits = self.chain.logits(tokens[start:], start)
        by_name = {name: each for stage in self.chain.stages for name, each in stage.states.items()}
        joined = np.hstack([by_name[name] for name in self.chain.stages[-1].state_names])
        if request:
            self.drafter.observe(request, start, tokens[start:], list(joined))
        return logits

    def close(self):
        self.chain.__exit__()


@pytest.fixture(params=KINDS, ids="-".join)
def pair(request, tmp_path):
    """A model and its drafter."""
    variant, kind = request.param
    keys = {"expert_used_count": 4} if "moe" in variant else {}  # So rounding can't change those.
    random_model(tmp_path / "m.gguf", variant, layers=6, keys=keys)
    model = Model(tmp_path / "m.gguf")
    if kind == "own":
        return model, model
    return model, Model(random_drafter(tmp_path / "d.gguf", kind, variant))


@pytest.mark.sweep
@pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)
def test_each_kind_drafts_what_llama_cpps_driver_does(pair):
    code = (Path(llama_source.__file__).parent / "draft_driver.cpp").read_text(encoding="utf-8")
    text, prompt_length, reader = tokens_of(60), 40, pair[1].shape.reader
    depth = reader.block - reader.first_row if reader and reader.kind == "dflash" else 4
    done = llama_source.run_program(code, pair[0].path, pair[1].path, depth, prompt_length, *text)
    assert done.returncode == 0, done.stderr[-2000:]
    expected = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert len({token for drafts in expected for token in drafts}) > 8
    for cuts in ((), (2, 5)):
        start = 0
        with closing(Drafted(*pair, cuts)) as ours:
            for end, drafts in zip(range(prompt_length, len(text)), expected, strict=True):
                ours.compute(text[:end], start)
                start = end
                assert len(drafts) == depth
                for count, token in enumerate(drafts):
                    logits = ours.drafter.logits(text[: end + 1] + drafts[:count])
                    assert logits.max() - logits[token] < 0.005  # Batches differ in shape.


def test_each_kind_drafts_alike_whatever_came_before_and_changes_no_logit(pair):
    rng, text = random.Random(0), tokens_of(40)
    with (
        closing(Drafted(*pair, (2, 3))) as ours,
        closing(Drafted(*pair)) as fresh,
        Reference(pair[0].path, 1) as reference,
    ):
        assert distance(ours.compute(text, 0), reference.logits(text)) < 1e-5
        computed = len(text)
        for _ in range(30):
            text = text[: computed + rng.randint(0, 3)] + rng.choices(range(4, 380), k=1)
            if rng.random() < 0.5:
                end = rng.randint(computed + 1, len(text))
                ours.compute(text[:end], computed)
                computed = end
            if computed < len(text):
                fresh.restart()
                fresh.compute(text[:computed], 0)
                both = (each.drafter.logits(text) for each in (ours, fresh))
                assert distance(*(np.maximum(logits, -100) for logits in both)) < CLOSE


def test_each_kind_needs_neither_a_cached_prefix_nor_all_of_a_long_text(pair, monkeypatch):
    monkeypatch.setattr(states, "KEPT_STATES", 8)
    monkeypatch.setattr(states, "DRAFT_CONTEXT", 48)
    text = tokens_of(60)
    with closing(Drafted(*pair)) as ours:
        ours.compute(text[:10], 0, request=None)
        assert ours.drafter.logits(text[:11]) is None
        for end in range(11, len(text)):
            ours.compute(text[:end], end - 1)
            assert ours.drafter.logits(text[: end + 1]) is not None
            assert 0 < len(ours.drafter._cached) <= 18
        ours.compute(text, len(text) - 1, request="another")
        assert ours.drafter.logits(text[:50]) is None and not ours.drafter.failure
