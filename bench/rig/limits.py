"""A request at each stated limit, or at a share of it, with the outcomes that are right for it."""

import json

from potluck.api import bodies, fields, llama_server
from potluck.api.openai.chat import MAX_BIASES, MAX_CHOICES
from potluck.chat.protocol import MAX_PROMPT_CHARS
from potluck.stage.requests import MAX_RUN_CHARS
from tests.support import real_models
from tests.support.embedding_models import minilm_folder

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
_CHARS = MAX_PROMPT_CHARS - 1000  # The template adds some.


def embedding_model(folder):
    return str(real_models.convert_folder(minilm_folder(), "Q8_0", folder / "minilm.gguf"))


def _said(text):
    return {"messages": [{"role": "user", "content": text}]}


def _turns(count):
    return [
        {"role": ("user", "assistant")[n % 2], "content": f"Turn {n}."} for n in range(count | 1)
    ]


def _calls(count):
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": str(n), "type": "function", "function": function} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return {"messages": [*HI, {"role": "assistant", "tool_calls": calls}, *reversed(results)]}


def _tools(count):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    functions = ({"name": f"f{n}", "parameters": parameters} for n in range(count))
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def _nested(depth):
    return json.loads("[" * depth + "]" * depth)


def _schema(nbytes):
    schema = {"type": "string", "description": "x" * (max(1, nbytes - 1000))}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


# By name: the route, the limit, and the body's fields for a given size.
LIMITS = {
    "body": (CHAT, bodies.MAX_BODY_BYTES - 1000, lambda n: {"user": "x" * n}),
    "containers": (CHAT, bodies.MAX_CONTAINERS - 10, lambda n: {"unknown": [[]] * n}),
    "depth": (CHAT, bodies.MAX_DEPTH - 1, lambda n: {"unknown": _nested(n)}),
    "prompt": (CHAT, _CHARS // 5, lambda n: _said("word " * n)),
    "control tokens": (CHAT, 190_000, lambda n: _said("<|im_end|> " * n)),
    "raw prompt": ("/v1/completions", _CHARS // 11, lambda n: {"prompt": "<|im_end|> " * n}),
    "counted prompt": ("/v1/messages/count_tokens", _CHARS // 5, lambda n: _said("word " * n)),
    "run": (CHAT, MAX_RUN_CHARS - 100, lambda n: _said("ACGT" * (n // 4))),
    "token ids": ("/v1/completions", fields.MAX_PROMPT_TOKENS, lambda n: {"prompt": [1000] * n}),
    "messages": ("/api/chat", fields.MAX_ITEMS - 1, lambda n: {"messages": _turns(n)}),
    "items": ("/v1/responses", fields.MAX_ITEMS - 1, lambda n: {"input": _turns(n)}),
    "parts": ("/v1/messages", fields.MAX_ITEMS, lambda n: _said([{"text": "A part."}] * n)),
    "calls": (CHAT, fields.MAX_ITEMS - 2, _calls),
    "tools": (f"{CHAT}/input_tokens", fields.MAX_TOOLS, _tools),
    "schema": (CHAT, fields.MAX_SCHEMA_BYTES, _schema),
    "choices": (CHAT, MAX_CHOICES, lambda n: {"n": n}),
    "stops": (CHAT, fields.MAX_STOPS, lambda n: {"stop": ["s" * fields.MAX_STOP_CHARS] * n}),
    "biases": (CHAT, MAX_BIASES, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "logprobs": (CHAT, fields.MAX_TOP_LOGPROBS, lambda n: {"top_logprobs": n}),
    "tokenize": ("/tokenize", llama_server.MAX_TOKENIZED // 2, lambda n: {"content": "a " * n}),
    "detokenize": ("/detokenize", llama_server.MAX_TOKENIZED, lambda n: {"tokens": [1000] * n}),
    "inputs": ("/v1/embeddings", fields.MAX_INPUTS, lambda n: {"input": ["A text."] * n}),
}


def request(name, share, model, embedder):
    """Its path and its bytes."""
    path, limit, more = LIMITS[name]
    body = {"model": embedder if name == "inputs" else model, "messages": HI, "stream": False}
    body |= {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    return path, json.dumps(body | more(max(1, int(limit * share)))).encode()


def check(response):
    """It is answered, or is refused only because the context can't hold it."""
    assert response.is_success or (
        response.status_code == 400 and "and the context holds" in response.text
    ), f"{response.status_code} {response.text[:300]}"
