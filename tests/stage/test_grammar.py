"""Grammars on real tokenizers: byte-pair, and SentencePiece that puts a space before any text."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Single
from potluck.stage.grammar import GrammarCompiler
from tests.engine.chain import vocabulary_of
from tests.support.random_models import random_header
from tests.support.real_models import gguf_path

BOOL = 7


@pytest.fixture(scope="module", params=["byte-pair", "sentencepiece"])
def vocabulary(request, tmp_path_factory):
    if request.param == "byte-pair":
        return vocabulary_of(gguf_path("135M", "F16"))
    header, path = random_header(), tmp_path_factory.mktemp("spm") / "m.gguf"
    metadata = header.metadata | {"tokenizer.ggml.add_space_prefix": Single(BOOL, True)}
    write_gguf(path, replace(header, metadata=metadata), lambda t: [bytes(t.nbytes)])
    return vocabulary_of(path)


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return GrammarCompiler(vocabulary)


def worst_answer(grammar, vocabulary):
    """What a model would say that never wants to stop."""
    names = []
    while not grammar.complete:
        allowed = np.flatnonzero(grammar.allowed())
        token = next((int(t) for t in allowed if not vocabulary.is_end(t)), None)
        if token is None:
            break
        grammar.advance(token)
        names.append(vocabulary.name(token))
    return names


PARTS = ["<|im_start|>", "<|im_end|>", "<|im", " ", "\n", "pass", '{"', "é", "🍲", "火", "ab" * 140]


@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=5))
def test_forced_text_comes_out_exactly(vocabulary, compiler, parts):
    text = "".join(parts)
    grammar = compiler.compile(f"start: {json.dumps(text, ensure_ascii=False)}")
    assert b"".join(worst_answer(grammar, vocabulary)).decode() == text


def test_a_named_control_token_is_forced_whole_and_others_are_masked(vocabulary, compiler):
    names = worst_answer(compiler.compile('start: "<|im_start|>" "a"'), vocabulary)
    assert names == [b"<|im_start|>", b"a"]
    allowed = np.flatnonzero(compiler.compile("start: /(?s:.*)/").allowed())
    silent = {token for token in allowed if not vocabulary.piece(token)}
    assert silent == {token for token in range(vocabulary.size) if vocabulary.is_end(token)}


def test_no_end_token_is_allowed_before_the_text_may_end(vocabulary, compiler):
    allowed = np.flatnonzero(compiler.compile("start: /.{30}/").allowed())
    assert all(vocabulary.piece(token) for token in allowed)


@pytest.mark.parametrize(
    "source", ["", "start: missing", "start: /(/", 'start: %json {"type": "strung"}', "{"]
)
def test_a_bad_grammar_is_refused(compiler, source):
    with pytest.raises(InvalidRequestError, match=r"schema can't be used: ."):
        compiler.compile(source)


def test_a_draft_token_that_exhausts_the_lexer_leaves_the_answer_alone(vocabulary, compiler):
    grammar = compiler.compile('start: "b" /[0-9]{3}/ | "c" /a{100000000}/')
    fork = grammar.fork()
    with pytest.raises(InvalidRequestError, match="lexer error"):
        fork.advance(*compiler(b"c"))
        worst_answer(fork, vocabulary)
    grammar.advance(*compiler(b"b"))
    assert b"".join(worst_answer(grammar, vocabulary)).isdigit()
