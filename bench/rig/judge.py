"""The whole model in one process, as the judge of a ring's output."""

import numpy as np
from msgspec import Struct

from bench.rig import machine
from bench.rig.four_nodes import SYSTEM
from bench.rig.libllama import Context, ContextSettings, Model
from potluck.core.requests import Sampling
from potluck.scheduler.sampling import sample

_CELLS = 2048
_SEQUENCES = 8
_TOP_TOKENS = 5
_BOOST = 10.0  # Logits. A token further behind than this is simply wrong.


class Output(Struct, frozen=True):
    """One stream's request and what it generated."""

    prompt: str
    sampling: Sampling
    tokens: tuple[bytes, ...]  # Each token's bytes.
    ended: bool  # It ended with the model's end token.


class Judge:
    """Tells whether the whole model could have chosen each token of an output."""

    def __init__(self, path):
        self._model = model = Model(path)
        self._context = Context(model, _CELLS, _SEQUENCES, machine.core_count(), ContextSettings())
        self._ids = {model.piece(token): token for token in range(model.size)}
        self._ends = [token for token in range(model.size) if model.ends(token)]

    def shortfall(self, output):
        """How far, in logits and with the sampling noise, its worst token was behind the choice."""
        if not self._knows(output):
            return _BOOST
        prompt, generated = self._tokens(output)
        (rows,) = self._logits([(prompt, generated)], _CELLS)
        allowed = [[token] for token in generated] + [self._ends] * output.ended
        worst = 0.0
        for index, (logits, tokens) in enumerate(zip(rows, allowed, strict=False)):
            before = prompt + generated[:index]
            gaps = (
                _behind(logits, token, output.sampling, before, len(prompt)) for token in tokens
            )
            worst = max(worst, min(gaps))
        return worst

    def margin(self, texts):
        """The most that the shape of its batches moves a likely token's gap to the likeliest."""
        pairs = [self._tokens(output) for output in texts if self._knows(output)][:_SEQUENCES]
        alone = np.concatenate([self._logits([pair], _CELLS)[0] for pair in pairs])
        likely = np.argsort(-alone, axis=1)[:, :_TOP_TOKENS]
        most = 0.0
        for batch_rows in (_CELLS, 4):
            other = np.concatenate(self._logits(pairs, batch_rows))
            moved = np.take_along_axis(other - alone, likely, axis=1)
            most = max(most, float(np.abs(moved - moved[:, :1]).max()))
        return most

    def clear_start(self, prompt, max_tokens, lead):
        """The tokens of the greedy response, for as long as each leads the next by that much."""
        tokens, generated, sent = self._model.tokenize(prompt, SYSTEM), [], 0
        self._context.trim(0)
        while len(generated) < max_tokens:
            rows = [(0, i, tokens[i], i == len(tokens) - 1) for i in range(sent, len(tokens))]
            (logits,) = self._context.run(rows)
            second, first = np.argsort(logits)[-2:]
            if logits[first] - logits[second] < lead or first in self._ends:
                break
            generated.append(self._model.piece(int(first)))
            sent = len(tokens)
            tokens.append(int(first))
        return generated

    def _knows(self, output):
        return all(piece in self._ids for piece in output.tokens)

    def _tokens(self, output):
        generated = [self._ids[piece] for piece in output.tokens]
        return self._model.tokenize(output.prompt, SYSTEM), generated

    def _logits(self, pairs, batch_rows):
        """For each prompt and output, the logits before each output token and after the last."""
        rows = [
            (sequence, position, token, position >= len(prompt) - 1)
            for sequence, (prompt, generated) in enumerate(pairs)
            for position, token in enumerate(prompt + generated)
        ]
        self._context.trim(0)
        found = []
        for start in range(0, len(rows), batch_rows):
            found += [row.copy() for row in self._context.run(rows[start : start + batch_rows])]
        return np.split(
            np.array(found), np.cumsum([len(generated) + 1 for _, generated in pairs])[:-1]
        )


def _behind(logits, token, sampling, before, prompt_length):
    boosted = logits.copy()
    boosted[token] += _BOOST
    sampled = sample(boosted, sampling, before, prompt_length)
    return max(0.0, _BOOST - sampled.margin) if sampled.token == token else _BOOST
