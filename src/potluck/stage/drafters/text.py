"""Drafting with a model of another vocabulary, through the text that both sets of tokens spell."""

import bisect
from collections.abc import Sequence

import numpy as np

from potluck.engine.vocabulary import Vocabulary
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.sampling import Logits
from potluck.stage.drafters.base import TimedDrafter
from potluck.stage.drafters.model import DraftModel

_MOST_STEPS = 4  # Of the draft model, to spell one of the target's tokens.
_LONGEST_SEGMENT = 64  # In the target's tokens. Text without spaces is cut anywhere after so many.
_LEAD = "\n"  # Goes before a segment, since some tokenizers add a space at the start of a text.
_NEVER = -1e4  # The logit of a token that the draft model can't spell.


class Spellings:
    """A vocabulary's tokens by their bytes. A control token is spelt by its name."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.of = [vocabulary.name(token) for token in range(vocabulary.size)]
        # Of tokens with one spelling, the last comes last. The others are single bytes' stand-ins.
        order = sorted(range(vocabulary.size), key=self.of.__getitem__)
        self._sorted, self._ids = [self.of[token] for token in order], np.array(order, np.int32)

    def longest_at_start(self, text: bytes) -> int | None:
        while text and (after := bisect.bisect_right(self._sorted, text)):
            if (found := self._sorted[after - 1]) and text.startswith(found):
                return int(self._ids[after - 1])
            text = text[: common_length(text, found, len(text))]
        return None

    def may_go_on(self, text: bytes) -> bool:
        """Whether a longer token starts with it."""
        after = bisect.bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


def _agree(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)


class TextDrafter(TimedDrafter):
    """Gives each of the draft model's logits to the target's token that starts the same text.

    So both models sample with the same noise. The target's token may be longer than the draft
    model's best, so that one is continued first. Those steps serve the next call too.
    """

    def __init__(self, model: DraftModel, target: Vocabulary) -> None:
        super().__init__()
        self._model, self._target = model, target
        self._ours, self._theirs = Spellings(model.vocabulary), Spellings(target)
        found = (self._theirs.longest_at_start(text) for text in self._ours.of)
        self._their_ids = np.array([target.size if token is None else token for token in found])
        self._blanks = [token for token, text in enumerate(self._ours.of) if text.isspace()]
        self._lead = len(model.vocabulary.tokenize(_LEAD, False))
        self._their_tokens: list[int] = []  # As far as the last segment, which may still grow.
        self._our_tokens: list[int] = []
        self._segments = [(0, 0)]  # Where each starts, in the target's tokens and in ours.
        self._decode_s.observe(model.decode_s)

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        logits = self._translated(self._own_tokens(tokens), self._theirs.of[tokens[-1]])
        self.failure = self._model.failure
        self._decode_s.value = self._model.decode_s
        return logits

    def _translated(self, path: list[int], before: bytes) -> Logits | None:
        ours, theirs, text = self._ours, self._theirs, b""
        translated = np.full(len(theirs.of) + 1, _NEVER, np.float32)
        # How blanks are cut depends on what follows. So those that end the text are taken back, for
        # the model to spell them as it likes, and to say how far they go on.
        blanks = b""
        for _ in range(_MOST_STEPS):
            if len(path) > 1 and ours.of[path[-1]].isspace():
                blanks = ours.of[path.pop()] + blanks
        while blanks:
            if (logits := self._model.logits(path)) is None:
                return None
            fitting = [token for token in self._blanks if _agree(ours.of[token], blanks)]
            if not fitting:
                return None
            fitting.sort(key=logits.item)
            path.append(fitting[-1])
            text = ours.of[path[-1]][len(blanks) :]
            for token in fitting if text else ():
                if (first := theirs.longest_at_start(ours.of[token][len(blanks) :])) is not None:
                    translated[first] = logits[token]
            blanks = blanks[len(ours.of[path[-1]]) :]
        if not text:
            if (logits := self._model.logits(path)) is None:
                return None
            np.maximum.at(translated, self._their_ids, logits)
            path.append(int(logits.argmax()))
            text = ours.of[path[-1]]
        first = theirs.longest_at_start(text)
        for _ in range(_MOST_STEPS):
            if not theirs.may_go_on(text) or (logits := self._model.logits(path)) is None:
                break
            path.append(int(logits.argmax()))
            text += ours.of[path[-1]]
        if first is not None and (whole := self._first_token(before, text)) not in (None, first):
            translated[whole], translated[first] = translated[first], _NEVER
        return translated[:-1]

    def _first_token(self, before: bytes, text: bytes) -> int | None:
        """The target's token at the start of `text`, if its tokenizer would start one there."""
        left = len(text)
        for token in reversed(
            self._target.tokenize((before + text).decode(errors="ignore"), False)
        ):
            if (left := left - len(self._theirs.of[token])) <= 0:
                return None if left else token
        return None

    def _own_tokens(self, tokens: Sequence[int]) -> list[int]:
        """The text in the draft model's tokens. Only its last segment is tokenised each time."""
        shared, segments = (
            common_length(self._their_tokens, tokens, len(tokens) - 1),
            self._segments,
        )
        while segments[-1][0] > shared:
            segments.pop()
        start, our_start = segments[-1]
        del self._their_tokens[start:], self._our_tokens[our_start:]
        for end in range(start + 1, len(tokens)):
            if self._starts_segment(tokens, end, end - start):
                self._their_tokens += tokens[start:end]
                self._our_tokens += self._tokenize(tokens[start:end], is_first=not start)
                segments.append((start := end, len(self._our_tokens)))
        return self._our_tokens + self._tokenize(tokens[start:], is_first=not start)

    def _starts_segment(self, tokens: Sequence[int], at: int, length: int) -> bool:
        """Tokenizers agree on cutting before a word that follows one space."""
        before, text = self._theirs.of[tokens[at - 1]], self._theirs.of[tokens[at]]
        if length >= _LONGEST_SEGMENT:
            return not b"\x80" <= text < b"\xc0"  # Not within a character.
        return text[:1] == b" " and text[1:2].isalpha() and not before[-1:].isspace()

    def _tokenize(self, tokens: Sequence[int], *, is_first: bool) -> list[int]:
        text = b"".join(self._theirs.of[token] for token in tokens).decode(errors="ignore")
        if is_first:
            return self._model.vocabulary.tokenize(text, True) or [0]
        return self._model.vocabulary.tokenize(_LEAD + text, False)[self._lead :]
