import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from potluck.core.errors import CancelledError, InvalidRequestError
from potluck.train.data import corpus, packing, records
from tests.support import real_models
from tests.train.data.opening import Opener, chat, epoch, examples, lines


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    return Opener(tmp_path_factory.mktemp("data"))


def facts(count, padding=lambda: 0):
    return lines(*(chat(f"Fact {n}?", f"It is {n}." + "." * padding()) for n in range(count)))


def test_long_text_is_cut_into_rows_with_the_tokens_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "PASSAGE_CHARS", 300)
    monkeypatch.setattr(corpus, "_BATCH_CHARS", 1000)
    folder = real_models.folder("135M")
    text = Path(__file__).read_text().strip()
    dataset = Opener(tmp_path, model=folder).open(text, "a.txt", length=50)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    cuts = range(0, len(ids) - 1, 50)
    expected = [(ids[:-1][at : at + 50], ids[1:][at : at + 50]) for at in cuts]
    assert sorted(examples(epoch(dataset))) == sorted(expected)
    assert not any("truncated" in note for note in dataset.notes)


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=30),
    st.none() | st.integers(2, 64),
    st.sampled_from([0, 0.3, 0.99]),
    st.integers(1, 40),
)
def test_every_token_is_trained_on_or_held_out_once(opener, sizes, length, share, window):
    rng = random.Random(0)
    texts = ["".join(rng.choices("cdefg", k=size)) for size in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_WINDOW", window)
        dataset = opener.open(lines(*texts), length=length, validation=share)
    whole = examples(epoch(opener.open(lines(*texts), length=128, validation=0)))
    step = dataset.length
    cut = [(a[n : n + step], b[n : n + step]) for a, b in whole for n in range(0, len(a), step)]
    assert sorted(examples(epoch(dataset)) + examples(dataset.validation)) == sorted(cut)
    assert sum(len(tokens) for tokens, _ in cut) == sum(sizes)
    assert dataset.rows_per_epoch


def test_the_stream_depends_on_its_position_and_seed_alone(opener):
    one, again, other = (opener.open(facts(40), seed=seed) for seed in (1, 1, 2))
    first, second = epoch(one), epoch(one, 1)
    assert examples(first) != examples(second) != examples(epoch(other, 1))
    assert sorted(examples(first)) == sorted(examples(second))
    across = again.rows(again.rows_per_epoch - 2, 5)
    assert np.array_equal(across.tokens, np.concatenate([first.tokens[-2:], second.tokens[:3]]))
    assert one.digest == again.digest != other.digest
    assert one.digest != opener.open(facts(40).replace("39", "93"), seed=1).digest


@pytest.mark.parametrize("share", [None, 0.02])
def test_a_dozen_facts_are_all_learnt_in_short_rows(opener, share):
    dataset = opener.open(facts(12), validation=share)
    assert (len(examples(epoch(dataset))), len(dataset.validation), dataset.length) == (12, 0, 40)


def test_the_held_out_share_is_reported_and_bounded(opener):
    dataset = opener.open(facts(200))
    held, kept = examples(dataset.validation), examples(epoch(dataset))
    assert (len(held), len(kept)) == (10, 190)
    assert not any(example in kept for example in held)
    assert "10 more are held out" in dataset.notes[0]
    assert opener.open("word " * 100_000, "a.txt").validation.counted <= 1 << 14


def test_the_default_length_wastes_little_and_ignores_a_giant(opener):
    rng = random.Random(0)
    dataset = opener.open(facts(300, lambda: rng.randint(30, 70)), validation=0)
    used = sum(len(tokens) for tokens, _ in examples(epoch(dataset)))
    assert used > 0.85 * dataset.length * dataset.rows_per_epoch
    assert dataset.length <= 224
    assert opener.open(facts(300) + lines(chat("q", "x" * 1500))).length == 512


def test_truncated_rows_are_counted(opener):
    rows = lines(
        chat("q", "x"), chat("q", "x" * 99), chat("q" * 99, "x"), chat("q", "x", "r" * 50, "y")
    )
    assert opener.shown(rows, length=24) == [
        "[user]q$\n[assistant]«x$»",
        "[user]q$\n[assistant]«x$»\n[",
        "[user]q$\n[assistant]«xxxxx»",
    ]
    assert (
        opener.open(rows, length=24)
        .notes[1]
        .startswith(
            "3 rows of the data were truncated to 24 tokens, the first at line 2 of data.jsonl. "
            "That left 1 "
        )
    )
    with pytest.raises(InvalidRequestError, match=r"No answer begins .* has 20\. Raise --length"):
        opener.open(rows, length=19)


@pytest.mark.parametrize("option", [{"length": 1}, {"length": 2049}, {"validation": 1.0}])
def test_impossible_settings_are_refused(opener, option):
    with pytest.raises(InvalidRequestError, match=f"--{next(iter(option))}"):
        opener.open(facts(2), **option)


def test_reading_can_be_cancelled_and_leaves_no_file(opener):
    def cancel(phase):
        raise CancelledError(phase)

    with pytest.raises(CancelledError, match=r"reading data\.jsonl"):
        opener.open(facts(2), report=cancel)
    assert not list((opener.folder / "scratch").iterdir())
