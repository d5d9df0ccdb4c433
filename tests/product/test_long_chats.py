import ollama
import openai
import pytest

from tests.engine.chain import vocabulary_of
from tests.product.asking import ask, client, load
from tests.support import real_models


def test_a_chat_that_outgrows_the_context_goes_on_only_where_that_was_asked_for(split):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(40):
        messages.append({"role": "user", "content": f"Say {number}. " + "word " * 12})
        messages.append({"role": "assistant", "content": "No."})
    del messages[-1]
    with pytest.raises(openai.BadRequestError, match="context holds 2,048"):
        ask(split.node, split.tiny, messages)
    first = ask(split.node, split.tiny, messages, extra={"truncation": "auto"}).usage
    assert 1000 < first.prompt_tokens < 2048 - 11
    local = ollama.Client(split.node.url)
    short = local.chat(split.tiny, messages, options={"num_predict": 2, "num_ctx": 512})
    assert 100 < short.prompt_eval_count <= 510


def test_a_suffix_is_filled_up_to_in_the_models_own_tokens(split):
    path = real_models.gguf_path(real_models.GRANITE_4, "Q8_0")
    prefix, suffix = "def add(a, b):\n    ", "\n    return total\n"
    load(split.node, path, split=["a", "b"], context=256, speculate=False)
    try:
        complete = client(split.node).completions.create
        options = {"model": str(path), "temperature": 0, "max_tokens": 10}
        filled = complete(prompt=prefix, suffix=suffix, **options)
        spelt = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
        assert filled.usage.prompt_tokens == len(vocabulary_of(path).tokenize(spelt, True))
        assert filled.choices[0].text == complete(prompt=spelt, **options).choices[0].text
        assert "a + b" in filled.choices[0].text
    finally:
        split.node.http.post("/v1/cluster/unload", json={"model": str(path)})
    with pytest.raises(openai.BadRequestError, match="no tokens for filling in the middle"):
        complete(model=split.tiny, prompt=prefix, suffix=suffix)
