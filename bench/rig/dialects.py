"""The three chat APIs as their clients see them.

`read` takes a whole response, or a stream's events, and gives its text, its number of tokens, and
whether it says that it reached the limit. `text_in` gives the text of one event.
"""

from bench.rig.four_nodes import SYSTEM


def _messages(prompt):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]


class OpenAi:
    """OpenAI's chat completions."""

    path = "/v1/chat/completions"

    def body(self, prompt, tokens, stream):
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        return {"messages": _messages(prompt), "max_tokens": tokens, "temperature": 0} | usage

    def text_in(self, event):
        return "".join(choice["delta"].get("content") or "" for choice in event["choices"])

    def read(self, response):
        if isinstance(response, dict):
            (last,) = response["choices"]
            text, usage = last["message"]["content"], response["usage"]
        else:
            last = [choice for event in response for choice in event["choices"]][-1]
            text, usage = "".join(map(self.text_in, response)), response[-1]["usage"]
        return text, usage["completion_tokens"], last["finish_reason"] == "length"

    def error(self, response):
        return response["error"]["message"]


class Anthropic:
    """Anthropic's messages."""

    path = "/v1/messages"

    def body(self, prompt, tokens, stream):
        messages = _messages(prompt)[1:]
        return {"system": SYSTEM, "messages": messages, "max_tokens": tokens, "temperature": 0}

    def text_in(self, event):
        return event["delta"]["text"] if event["type"] == "content_block_delta" else ""

    def read(self, response):
        if isinstance(response, dict):
            text = "".join(block["text"] for block in response["content"])
            usage, reason = response["usage"], response["stop_reason"]
        else:
            assert (response[0]["type"], response[-1]["type"]) == ("message_start", "message_stop")
            text = "".join(map(self.text_in, response))
            usage, reason = response[-2]["usage"], response[-2]["delta"]["stop_reason"]
        return text, usage["output_tokens"], reason == "max_tokens"

    def error(self, response):
        assert response["type"] == "error", response
        return response["error"]["message"]


class Ollama:
    """Ollama's chat."""

    path = "/api/chat"

    def body(self, prompt, tokens, stream):
        return {"messages": _messages(prompt), "options": {"num_predict": tokens, "temperature": 0}}

    def text_in(self, event):
        return event["message"]["content"]

    def read(self, response):
        events = [response] if isinstance(response, dict) else response
        text, last = "".join(map(self.text_in, events)), events[-1]
        return text, last["eval_count"], last["done"] and last["done_reason"] == "length"

    def error(self, response):
        return response["error"]


DIALECTS = (OpenAi(), Anthropic(), Ollama())
