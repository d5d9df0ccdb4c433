"""The tokenizer, on awkward text."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.core.errors import BadModelError, InvalidRequestError, UnavailableError
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Single
from tests.engine.chain import Chain, Model, tokens_of, vocabulary_of
from tests.support.random_models import random_header, random_model
from tests.support.real_models import gguf_path

BOOL = 7


@pytest.fixture(scope="module")
def real():
    return vocabulary_of(gguf_path("135M", "Q8_0"))


def spelt(vocabulary, text):
    return b"".join(map(vocabulary.piece, vocabulary.tokenize(text, False))).decode()


@pytest.mark.parametrize(
    "text", ["", "a\0b", "def f():\r\n\treturn '🍲'  # 火锅", " " * 300 + "=" * 300]
)
def test_pieces_spell_the_text(real, text):
    assert spelt(real, text) == text


@given(st.text(st.characters(exclude_categories=()) | st.characters(categories=["Cs"])))
def test_any_string_gives_known_tokens(real, text):
    assert all(0 <= token < real.size for token in real.tokenize(text, True))


def test_surrogates_are_joined_or_replaced(real):
    assert spelt(real, "a\ud83cb \ud83c\udf72") == "a\ufffdb 🍲"


def test_special_tokens_are_parsed_and_silent(real):
    start, word, end = real.tokenize("<|im_start|>user<|im_end|>", True)
    assert [real.piece(token) for token in (start, word, end)] == [b"", b"user", b""]
    assert [real.name(token) for token in (start, word)] == [b"<|im_start|>", b"user"]
    assert real.is_end(end) and not real.is_end(word)
    assert real.size == 49152
    for token in (-1, real.size):
        with pytest.raises(InvalidRequestError):
            real.piece(token)


def test_a_bos_is_added_once(tmp_path):
    header = random_header()
    metadata = header.metadata | {"tokenizer.ggml.add_bos_token": Single(BOOL, True)}
    write_gguf(tmp_path / "m.gguf", replace(header, metadata=metadata), lambda t: [bytes(t.nbytes)])
    vocabulary = vocabulary_of(tmp_path / "m.gguf")
    plain = vocabulary.tokenize("hi", False)
    assert vocabulary.tokenize("hi", True) == vocabulary.tokenize("<s>hi", True) == [1, *plain]
    assert vocabulary.tokenize("<s>hi", False) == [1, *plain]


def test_a_head_tokenizes_while_it_computes(tmp_path):
    random_model(tmp_path / "m.gguf")
    text = "pass the salt " * 200
    expected = vocabulary_of(tmp_path / "m.gguf").tokenize(text, True)
    with Chain(tmp_path / "m.gguf", (2,)) as chain, ThreadPoolExecutor(1) as thread:
        vocabulary = chain.stages[-1].vocabulary
        answers = [thread.submit(vocabulary.tokenize, text, True) for _ in range(20)]
        chain.logits(tokens_of(256))
        assert all(answer.result() == expected for answer in answers)
    with pytest.raises(UnavailableError):
        vocabulary.tokenize(text, True)


def test_a_file_without_a_tokenizer_is_refused(tmp_path):
    random_model(tmp_path / "m.gguf", tokenizer=False)
    with pytest.raises(BadModelError, match="no tokenizer"):
        vocabulary_of(tmp_path / "m.gguf")
    stage = Model(tmp_path / "m.gguf").stage()
    with pytest.raises(BadModelError, match="no tokenizer"):
        _ = stage.vocabulary
    stage.close()
