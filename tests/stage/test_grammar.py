"""Grammars on real tokenizers: byte-pair, and SentencePiece that puts a space before any text."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.engine.stage import Vocabulary
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Single
from potluck.stage.grammar import GrammarCompiler
from tests.support.random_models import random_header
from tests.support.real_models import gguf_path

BOOL = 7


@pytest.fixture(scope="module", params=["byte-pair", "sentencepiece"])
def vocabulary(request, tmp_path_factory):
    if request.param == "byte-pair":
        return Vocabulary.from_file(gguf_path("135M", "F16"))
    header, path = random_header(), tmp_path_factory.mktemp("spm") / "m.gguf"
    metadata = header.metadata | {"tokenizer.ggml.add_space_prefix": Single(BOOL, True)}
    write_gguf(path, replace(header, metadata=metadata), lambda t: [bytes(t.nbytes)])
    return Vocabulary.from_file(path)


@pytest.fixture(scope="module")
def alphabet(vocabulary):
    return GrammarCompiler(vocabulary)


def worst_answer(matcher, vocabulary):
    """What a model would say that never wants to stop."""
    names = []
    while not matcher.complete:
        allowed = np.flatnonzero(matcher.allowed())
        token = next((int(t) for t in allowed if not vocabulary.is_end(t)), None)
        if token is None:
            break
        matcher.advance(token)
        names.append(vocabulary.name(token))
    return names


PARTS = ["<|im_start|>", "<|im_end|>", "<|im", " ", "\n", "pass", '{"', "é", "🍲", "火", "ab" * 140]


@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=5))
def test_forced_text_comes_out_exactly(vocabulary, alphabet, parts):
    text = "".join(parts)
    matcher = alphabet.matcher(f"start: {json.dumps(text, ensure_ascii=False)}")
    assert b"".join(worst_answer(matcher, vocabulary)).decode() == text


def test_a_named_control_token_is_forced_whole_and_others_are_masked(vocabulary, alphabet):
    names = worst_answer(alphabet.matcher('start: "<|im_start|>" "a"'), vocabulary)
    assert names == [b"<|im_start|>", b"a"]
    allowed = np.flatnonzero(alphabet.matcher("start: /(?s:.*)/").allowed())
    silent = {token for token in allowed if not vocabulary.piece(token)}
    assert silent == {token for token in range(vocabulary.size) if vocabulary.is_end(token)}


def test_no_end_token_is_allowed_before_the_text_may_end(vocabulary, alphabet):
    allowed = np.flatnonzero(alphabet.matcher("start: /.{30}/").allowed())
    assert all(vocabulary.piece(token) for token in allowed)


@pytest.mark.parametrize(
    "source", ["", "start: missing", "start: /(/", 'start: %json {"type": "strung"}', "{"]
)
def test_a_bad_grammar_is_refused(alphabet, source):
    with pytest.raises(InvalidRequestError, match=r"schema can't be used: ."):
        alphabet.matcher(source)


def test_a_guess_that_exhausts_the_lexer_leaves_the_answer_alone(vocabulary, alphabet):
    matcher = alphabet.matcher('start: "b" /[0-9]{3}/ | "c" /a{100000000}/')
    fork = matcher.fork()
    with pytest.raises(InvalidRequestError, match="lexer error"):
        fork.advance(*alphabet(b"c"))
        worst_answer(fork, vocabulary)
    matcher.advance(*alphabet(b"b"))
    assert b"".join(worst_answer(matcher, vocabulary)).isdigit()
