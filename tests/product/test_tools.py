"""Calls, schemas and templates, from a client to a split model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from potluck.models.gguf.format import write_gguf
from tests.product.asking import ask, client, load, say
from tests.support.random_models import random_header

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def test_a_forced_call_streams_and_its_result_goes_back(split):
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"model": split.model, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    completions = client(split.node).chat.completions
    chunks = list(completions.create(messages=QUESTION, tool_choice=choice, stream=True, **options))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    first, *rest = [call for delta in deltas for call in delta.tool_calls or []]
    arguments = "".join(call.function.arguments or "" for call in [first, *rest])
    assert (first.function.name, json.loads(arguments)) == ("weather", {"city": "Paris"})
    assert len(rest) > 1 and not any(delta.content for delta in deltas)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"

    call = {
        "id": first.id,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": first.id, "content": "It is 31 degrees and sunny."},
    ]
    assert "31" in say(split.node, split.model, messages, max_tokens=30)


def test_an_answer_fits_its_schema(split):
    class Colour(BaseModel):
        name: Literal["red", "green", "blue"]
        warm: bool

    completion = client(split.node).chat.completions.parse(
        model=split.model,
        messages=[{"role": "user", "content": "What colour is grass?"}],
        response_format=Colour,
        temperature=0,
        max_tokens=40,
    )
    assert isinstance(completion.choices[0].message.parsed, Colour)


def test_a_schema_that_cannot_be_enforced_is_refused(split):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(split.node, split.tiny, response_format={"type": "json_schema", "json_schema": schema})


def test_a_template_that_hangs_costs_only_its_own_request(split, tmp_path):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    header, path = random_header(layers=1), str(tmp_path / "hangs.gguf")
    key = "tokenizer.chat_template"
    header.metadata[key] = replace(header.metadata[key], value=loops)
    write_gguf(tmp_path / "hangs.gguf", header, lambda tensor: [bytes(tensor.nbytes)])
    load(split.node, path, split=["a"], context=256)
    try:
        with ThreadPoolExecutor(1) as pool:
            hanging = pool.submit(say, split.node, path)
            assert ask(split.node, split.tiny, max_tokens=2).usage.completion_tokens
            with pytest.raises(openai.APIStatusError, match="chat template took over 5 s"):
                hanging.result()
    finally:
        for action in ("unload", "remove"):
            split.node.http.post(f"/v1/cluster/{action}", json={"model": path}).raise_for_status()
    assert ask(split.node, split.tiny, max_tokens=2).usage.completion_tokens
