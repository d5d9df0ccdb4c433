"""Grammars, matched by llguidance.

A grammar describes text, in which a control token stands for its name. So one grammar fits every
model of a family, whether `<tool_call>` is a control token there, an ordinary one or several. A
control token that the grammar doesn't name is never allowed. End tokens have no text: all of them
are allowed wherever the text may end.
"""

import json
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.engine.vocabulary import Vocabulary
from potluck.scheduler.sampling import Mask

# An object takes four items a row for each optional property, so the default stops at 500 of them.
_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
# Forced text is tokenised again at every step. So only this much of it goes through the model's
# tokenizer, and the rest is spelt byte by byte.
_WINDOW_BYTES = 512
_LEAD = "\x01"  # This character takes the space that some tokenizers put before a text.
_MAX_REASON_CHARS = 300


class GrammarCompiler:
    """Compiles grammars for one vocabulary.

    It is also the tokenizer that llguidance wraps, which calls it and reads its public attributes.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        ids = range(vocabulary.size)
        self.tokens = [vocabulary.name(token) for token in ids]
        self.special_token_ids = [token for token in ids if vocabulary.is_end(token)]
        self.eos_token_id = next(iter(self.special_token_ids), None)
        self.bos_token_id = None
        self._ends = set(self.special_token_ids)
        self._controls = {
            token: name.decode(errors="replace")
            for token, name in enumerate(self.tokens)
            if name and token not in self._ends and not vocabulary.piece(token)
        }
        self._bytes = {name[0]: token for token, name in enumerate(self.tokens) if len(name) == 1}
        adds_space = b"".join(self.tokens[t] for t in vocabulary.tokenize("a", False)) != b"a"
        self._lead = _LEAD if adds_space else ""
        self._lead_tokens = len(vocabulary.tokenize(self._lead, False))
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(self), eos_token=self.special_token_ids or None
        )

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, as the model is used to seeing it where possible."""
        tokens: list[int] = []
        done = 0
        while done < min(len(text), _WINDOW_BYTES):
            began, rest = done, self._lead + text[done:_WINDOW_BYTES].decode(errors="ignore")
            for token in self._vocabulary.tokenize(rest, False)[self._lead_tokens :]:
                if token in self._ends or not text.startswith(self.tokens[token], done):
                    break
                tokens.append(token)
                done += len(self.tokens[token])
            if done == began:
                tokens += self._bytewise(text[done : done + 1])
                done += 1
        return tokens + self._bytewise(text[done:])

    def compile(self, source: str, output_tokens: Sequence[int] = ()) -> "GuidanceGrammar":
        """The grammar, at the place that follows `output_tokens`."""
        unnamed = [
            token
            for token, name in self._controls.items()
            if name not in source and json.dumps(name)[1:-1] not in source
        ]
        matcher, fork_source = (
            LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS) for _ in range(2)
        )
        if matcher.is_error():
            raise InvalidRequestError(f"The schema can't be used: {_reason(matcher)}. Change it.")
        grammar = GuidanceGrammar(
            matcher, fork_source, len(self.tokens), np.array(unnamed, np.intp)
        )
        for token in output_tokens:
            grammar.advance(token)
        grammar.allowed()  # A grammar that nothing matches fails here, before any output.
        return grammar

    def _bytewise(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class GuidanceGrammar:
    """The scheduler's Grammar, on llguidance. `unnamed` are the control tokens to rule out."""

    def __init__(
        self,
        matcher: LLMatcher,
        fork_source: LLMatcher | None,
        size: int,
        unnamed: NDArray[np.intp],
    ) -> None:
        self._matcher = matcher
        # Copies share a lexer, and fail together when it runs out of fuel. So forks are copied
        # from a second compilation, which keeps pace with the first.
        self._fork_source = fork_source
        self._size = size
        self._unnamed = unnamed

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        mask[self._unnamed] = False
        if not mask.any():
            raise _dead_end("none of this model's tokens fits")
        return mask

    def accepts(self, token: int) -> bool:
        return token not in self._unnamed and self._matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        if self._fork_source:
            self._fork_source.consume_token(token)

    def fork(self) -> "GuidanceGrammar":
        fork = GuidanceGrammar(
            (self._fork_source or self._matcher).deep_copy(), None, self._size, self._unnamed
        )
        fork._check()
        return fork

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _dead_end(_reason(self._matcher))


def _dead_end(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The answer can't be held to its schema: {reason}. Simplify it.")


def _reason(matcher: LLMatcher) -> str:
    """The error's first line. The others quote the grammar, which the user didn't write."""
    return matcher.get_error().partition("\n")[0][:_MAX_REASON_CHARS].rstrip(".")
