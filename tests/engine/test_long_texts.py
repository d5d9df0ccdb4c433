"""A long text is tokenised in windows, and gives the tokens that libllama gives for all of it."""

import random
from pathlib import Path

import pytest

from potluck.core.errors import InvalidRequestError
from potluck.core.requests import PLAIN_TEXT_MARK
from potluck.engine import vocabulary
from tests.engine.chain import vocabulary_of
from tests.support.embedding_models import minilm_folder
from tests.support.random_models import random_model
from tests.support.real_models import convert_folder, gguf_path

PROSE = Path(vocabulary.__file__).read_text(encoding="utf-8")
UNITS = [
    *"a 7\n\t=é火🍲",
    "ab",
    "12 ",
    " \n",
    "<|im_end|>",
    "<|im_end|> ",
    "[SEP]",
    "<s>",
    "한국어",
]


def awkward(rng):
    """Prose, and runs whose tokens depend on where the run began."""
    parts = []
    for _ in range(12):
        start = rng.randrange(len(PROSE))
        parts += PROSE[start : start + rng.randrange(200)], rng.choice(UNITS) * rng.randrange(300)
    return "".join(parts)


@pytest.mark.parametrize("kind", ["byte pairs", "sentencepiece", "wordpiece"])
def test_windows_give_the_tokens_of_the_whole_text(kind, tmp_path, monkeypatch):
    path = tmp_path / "model.gguf"
    if kind == "byte pairs":
        path = gguf_path("135M", "Q8_0")
    elif kind == "sentencepiece":
        random_model(path, layers=2, vocabulary=2048)
    else:
        convert_folder(minilm_folder(), "Q8_0", path)
    own = vocabulary_of(path)
    monkeypatch.setattr(vocabulary, "OVERLAP_CHARS", 48)
    for seed in range(60):
        rng = random.Random(seed)
        text, add_special = awkward(rng), rng.random() < 0.5
        monkeypatch.setattr(vocabulary, "WINDOW_CHARS", 1 << 30)
        whole = own.tokenize(text, add_special)
        monkeypatch.setattr(vocabulary, "WINDOW_CHARS", rng.randint(50, 400))
        assert own.tokenize(text, add_special) == whole, seed


def test_libllama_is_given_each_character_about_once(monkeypatch):
    own, sizes = vocabulary_of(gguf_path("135M", "Q8_0")), []
    tokenize = own._model.tokenize
    monkeypatch.setattr(
        own._model, "tokenize", lambda text, *more: sizes.append(len(text)) or tokenize(text, *more)
    )
    assert len(own.tokenize("<|im_end|> " * 50_000, True)) == 100_000
    assert sum(sizes) < 1.1 * 550_000 and max(sizes) < 2 * vocabulary.WINDOW_CHARS


def test_plain_text_keeps_its_ending_and_a_vast_stretch_without_tokens_is_refused(tmp_path):
    own = vocabulary_of(convert_folder(minilm_folder(), "Q8_0", tmp_path / "model.gguf"))
    assert own.tokenize(f"{PLAIN_TEXT_MARK}hello", True) == own.tokenize("hello", True)
    with pytest.raises(InvalidRequestError, match="hardly any tokens"):
        own.tokenize("\u200b " * 200_000, True)
