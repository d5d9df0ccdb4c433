"""Each kind of drafter, against a plainer way to the same logits."""

import random
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from potluck.core import memory
from potluck.stage.drafters import mtp
from potluck.stage.drafters.model import DraftModel
from potluck.stage.drafters.mtp import MtpDrafter
from potluck.stage.drafters.text import Spellings, TextDrafter
from potluck.stage.protocol import DraftSetup
from tests.engine.chain import Chain, Model, distance, options, tokens_of, vocabulary_of
from tests.support import llama_source
from tests.support.random_models import random_model
from tests.support.real_models import GRANITE_4, gguf_path
from tests.support.reference import Reference

CLOSE = 0.01
WITH_MTP = ["qwen35", "qwen35moe", "glm4moe"]
ALL_EXPERTS = {"expert_used_count": 4}  # Then rounding can't change the choice.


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


def compute(chain, drafter, tokens, start, request="r"):
    chain.logits(tokens[start:], start)
    drafter.observe(request, start, tokens[start:], chain.stages[-1].states)


def mtp_drafts(model, cuts, text, prompt_length, depth):
    """The greedy draft tokens at each position of the text."""
    found, start = [], 0
    with Chain(model, cuts, mtp=True, threads=1) as chain:
        drafter = MtpDrafter(chain.stages[-1].mtp)
        for end in range(prompt_length, len(text)):
            compute(chain, drafter, text[:end], start)
            start, drafts = end, []
            for _ in range(depth):
                drafts.append(int(drafter.logits(text[: end + 1] + drafts).argmax()))
            found.append(drafts)
    return found


@pytest.mark.sweep
@pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)
@pytest.mark.parametrize("variant", WITH_MTP)
def test_an_mtp_layer_drafts_what_llama_cpps_driver_does(tmp_path, variant):
    random_model(path := tmp_path / "m.gguf", variant, layers=6)
    code = (Path(llama_source.__file__).parent / "draft_driver.cpp").read_text(encoding="utf-8")
    text = tokens_of(40)
    done = llama_source.run_program(code, path, 4, 20, *text)
    assert done.returncode == 0, done.stderr[-2000:]
    expected = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert len({token for drafts in expected for token in drafts}) > 20
    for cuts in ((), (2, 5)):
        assert mtp_drafts(Model(path), cuts, text, 20, 4) == expected


@pytest.mark.parametrize("variant", WITH_MTP)
def test_an_mtp_layer_drafts_alike_whatever_came_before_and_changes_no_logit(tmp_path, variant):
    random_model(
        path := tmp_path / "m.gguf", variant, layers=6, keys=ALL_EXPERTS if "moe" in variant else {}
    )
    model, rng, text = Model(path), random.Random(0), tokens_of(30)
    with (
        Chain(model, (2, 5), mtp=True, threads=1) as chain,
        Chain(model, mtp=True, threads=1) as whole,
        Reference(path, 1) as reference,
    ):
        assert distance(chain.logits(text), reference.logits(text)) < 1e-5
        drafter, computed = MtpDrafter(chain.stages[-1].mtp), len(text)
        drafter.observe("r", 0, text, chain.stages[-1].states)
        for _ in range(40):
            text = text[: computed + rng.randint(0, 4)] + rng.choices(range(4, 380), k=1)
            if rng.random() < 0.5:
                end = rng.randint(computed + 1, len(text))
                compute(chain, drafter, text[:end], computed)
                computed = end
            whole.clear()
            whole.stages[0].mtp.clear()
            compute(whole, fresh := MtpDrafter(whole.stages[0].mtp), text[:computed], 0)
            assert distance(drafter.logits(text), fresh.logits(text)) < CLOSE


def test_an_mtp_layer_needs_neither_a_cached_prefix_nor_all_of_a_long_text(tmp_path, monkeypatch):
    monkeypatch.setattr(mtp, "MTP_STATES", 8)
    monkeypatch.setattr(mtp, "DRAFT_CONTEXT", 16)
    random_model(path := tmp_path / "m.gguf", "glm4moe", layers=2)
    text = tokens_of(60)
    with closing(Model(path).stage(mtp=True, threads=1)) as stage:
        drafter = MtpDrafter(stage.mtp)
        assert drafter.logits(text[:5]) is None
        for position, token in enumerate(text[:-1]):
            stage.forward([0], [position], [token], [0])
            if position >= 10:
                drafter.observe("r", position, [token], stage.states)
                assert drafter.logits(text[: position + 2]) is not None
                assert 0 < len(drafter._cached) <= 16
        drafter.observe("another", 3, [7], stage.states)
        assert drafter.logits(text) is None and not drafter.failure
