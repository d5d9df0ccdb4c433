"""Logprobs and logit_bias through the API, on a split model, against the whole one."""

import numpy as np
import pytest

from tests.engine.chain import vocabulary_of
from tests.product.asking import client
from tests.support.reference import Reference


def test_a_banned_token_is_not_drawn_and_keeps_its_logprob(split):
    vocabulary = vocabulary_of(split.model)
    prompt = vocabulary.tokenize("The capital of France is", True)
    with Reference(split.model) as reference:
        logits = reference.logits(prompt).astype(float)
    expected = logits - np.logaddexp.reduce(logits)
    top = {int(t): vocabulary.name(t).decode() for t in np.argsort(-expected)[:3]}
    best, second, _ = top
    [choice] = (
        client(split.node)
        .completions.create(
            model=split.model,
            prompt=prompt,
            max_tokens=1,
            temperature=0,
            logprobs=3,
            logit_bias={str(best): -100},
        )
        .choices
    )
    assert choice.text == top[second]
    assert choice.logprobs.token_logprobs == pytest.approx([expected[second]], abs=0.05)
    rivals = {text: expected[token] for token, text in top.items()}
    assert choice.logprobs.top_logprobs == [pytest.approx(rivals, abs=0.05)]
