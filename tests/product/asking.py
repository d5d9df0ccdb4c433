"""Asking real nodes things, as users do."""

import json
import time

import openai


def client(node, api_key="unused"):
    return openai.OpenAI(
        base_url=f"{node.url}/v1", api_key=api_key, max_retries=0, http_client=node.http
    )


def ask(node, model, prompt="Hello", *, extra=None, **options):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    options = {"temperature": 0, "max_tokens": 12} | options
    return client(node).chat.completions.create(
        model=model, messages=messages, extra_body=extra, **options
    )


def say(node, model, prompt="Hello", **options):
    return ask(node, model, prompt, **options).choices[0].message.content


def endless(node, model):
    """A stream that has begun, and that won't end by itself for a long time."""
    stream = ask(node, model, max_tokens=30_000, stream=True, extra={"ignore_eos": True})
    while not next(stream).choices[0].delta.content:
        pass
    return stream


def succeed(node, *args, **options):
    result = node.cli(*args, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(node, *args, status=1, **options):
    result = node.cli(*args, **options)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def load(node, model, **options):
    """Quicker than the command, which starts a process."""
    response = node.http.post("/v1/cluster/load", json={"model": str(model), **options})
    last = json.loads(response.content.strip().splitlines()[-1])
    assert last.get("type") == "loaded", last
    return last["placements"]


def placements(node):
    return node.http.get("/v1/cluster").json()["placements"]


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result
