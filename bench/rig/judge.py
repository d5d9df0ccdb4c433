"""The whole model in one process, as the judge of what a ring answered."""

import numpy as np
from msgspec import Struct

from bench.rig import machine
from bench.rig.libllama import Context, ContextSettings, Model
from bench.rig.quartet import SYSTEM
from potluck.core.requests import Sampling
from potluck.scheduler.sampling import sample

_CELLS = 2048
_SEQUENCES = 8
_RIVALS = 5
_BOOST = 10.0  # Logits. A token further behind than this is simply wrong.


class Said(Struct, frozen=True):
    prompt: str
    sampling: Sampling
    pieces: tuple[bytes, ...]
    ended: bool  # By the model's end token.


class Judge:
    def __init__(self, path):
        self._model = model = Model(path)
        self._context = Context(model, _CELLS, _SEQUENCES, machine.core_count(), ContextSettings())
        self._ids = {model.piece(token): token for token in range(model.size)}
        self._ends = [token for token in range(model.size) if model.ends(token)]

    def shortfall(self, said):
        """How far, in logits and with a draw's noise, its worst token was behind the choice."""
        if not self._knows(said):
            return _BOOST
        prompt, answer = self._tokens(said)
        (rows,) = self._logits([(prompt, answer)], _CELLS)
        allowed = [[token] for token in answer] + [self._ends] * said.ended
        worst = 0.0
        for index, (logits, tokens) in enumerate(zip(rows, allowed, strict=False)):
            before = prompt + answer[:index]
            gaps = (_behind(logits, token, said.sampling, before, len(prompt)) for token in tokens)
            worst = max(worst, min(gaps))
        return worst

    def margin(self, texts):
        """The most that the shape of its batches moves a likely token's gap to the likeliest."""
        pairs = [self._tokens(said) for said in texts if self._knows(said)][:_SEQUENCES]
        alone = np.concatenate([self._logits([pair], _CELLS)[0] for pair in pairs])
        likely = np.argsort(-alone, axis=1)[:, :_RIVALS]
        most = 0.0
        for batch_rows in (_CELLS, 4):
            other = np.concatenate(self._logits(pairs, batch_rows))
            moved = np.take_along_axis(other - alone, likely, axis=1)
            most = max(most, float(np.abs(moved - moved[:, :1]).max()))
        return most

    def clear_start(self, prompt, most_tokens, lead):
        """The pieces of the greedy answer, for as long as each leads the next by that much."""
        tokens, answer, sent = self._model.tokenize(prompt, SYSTEM), [], 0
        self._context.trim(0)
        while len(answer) < most_tokens:
            rows = [(0, i, tokens[i], i == len(tokens) - 1) for i in range(sent, len(tokens))]
            (logits,) = self._context.run(rows)
            second, first = np.argsort(logits)[-2:]
            if logits[first] - logits[second] < lead or first in self._ends:
                break
            answer.append(self._model.piece(int(first)))
            sent = len(tokens)
            tokens.append(int(first))
        return answer

    def _knows(self, said):
        return all(piece in self._ids for piece in said.pieces)

    def _tokens(self, said):
        answer = [self._ids[piece] for piece in said.pieces]
        return self._model.tokenize(said.prompt, SYSTEM), answer

    def _logits(self, pairs, batch_rows):
        """For each prompt and answer, the logits before every token of the answer and after it."""
        rows = [
            (sequence, position, token, position >= len(prompt) - 1)
            for sequence, (prompt, answer) in enumerate(pairs)
            for position, token in enumerate(prompt + answer)
        ]
        self._context.trim(0)
        found = []
        for start in range(0, len(rows), batch_rows):
            found += [row.copy() for row in self._context.run(rows[start : start + batch_rows])]
        return np.split(np.array(found), np.cumsum([len(answer) + 1 for _, answer in pairs])[:-1])


def _behind(logits, token, sampling, before, prompt_length):
    boosted = logits.copy()
    boosted[token] += _BOOST
    drawn = sample(boosted, sampling, before, prompt_length)
    return max(0.0, _BOOST - drawn.margin) if drawn.token == token else _BOOST
