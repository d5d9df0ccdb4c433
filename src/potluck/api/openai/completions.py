"""Completions: a prompt continued as it is, without a chat template."""

from collections import Counter
from collections.abc import Sequence

from fastapi import Response
from msgspec.structs import replace

from potluck.api.backend import Backend
from potluck.api.fields import Inputs, TopLogprobs
from potluck.api.middleware import RequestStats
from potluck.api.openai.chat import Choices, ChoicesBody, Limit
from potluck.api.routes import Routes
from potluck.api.streams import Json, logprobs_json
from potluck.core.aliases import without_latest
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Begun, ChatEvent, ChatRequest, Done, Logprob, Text


class CompletionBody(ChoicesBody):
    """Prompts to continue, as texts or as lists of token ids."""

    prompt: Inputs
    max_tokens: Limit = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    suffix: str | None = None

    def requests(self) -> list[ChatRequest]:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("`best_of` isn't supported. Ask for `n` answers, and choose.")
        if self.echo and self.logprobs is not None:
            raise InvalidRequestError(
                "A prompt's own logprobs aren't supported. Leave out `echo` or `logprobs`."
            )
        if (self.echo or self.suffix) and not all(isinstance(p, str) for p in self.prompt):
            name = "echo" if self.echo else "suffix"
            raise InvalidRequestError(
                f"`{name}` isn't supported for tokens. Send the prompt as text."
            )
        model, generation = (
            without_latest(self.model),
            self.generation(self.max_tokens, self.logprobs),
        )
        stop, schema = tuple(self.stop), self.answer_schema()
        request = ChatRequest(
            model,
            (),
            generation,
            stop,
            schema=schema,
            suffix=self.suffix or None,
            unset=self.unset(),
        )
        return [replace(request, prompt=prompt) for prompt in self.prompt]


def routes(backend: Backend) -> Routes:
    router = Routes("/v1")

    @router.add("POST /completions", cancels=True, events=True)
    async def completions(body: CompletionBody, stats: RequestStats) -> Response:
        """Continues prompts as they are, or writes what belongs between one and `suffix`."""
        choices = Choices(backend, stats, body, body.requests())
        writer = _ChoiceWriter(body)

        def whole(index: int) -> Json:
            output = choices.outputs[index]
            text = writer.echo(index) + output.text()
            return writer.choice(index, text, output.logprobs, output.done.reason)

        if body.stream:
            return choices.streamed("cmpl", "text_completion", writer.chunk)
        return await choices.whole("cmpl", "text_completion", whole)

    return router


class _ChoiceWriter:
    """Formats a completion's choices, with logprobs in this route's older, tabular form."""

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._offsets: Counter[int] = Counter()  # The characters generated so far, by choice.

    def echo(self, index: int) -> str:
        return self._prompt(index) if self._body.echo else ""

    def chunk(self, index: int, event: ChatEvent) -> Json | None:
        match event:
            case Begun():
                return self.choice(index, self.echo(index))
            case Text():
                return self.choice(index, event.text, event.logprobs)
            case Done():
                return self.choice(index, "", reason=event.reason)
        return None

    def choice(
        self, index: int, text: str, logprobs: Sequence[Logprob] = (), reason: str | None = None
    ) -> Json:
        table = None if self._body.logprobs is None else self._table(index, logprobs)
        return {"text": text, "logprobs": table, "finish_reason": reason}

    def _prompt(self, index: int) -> str:
        prompt = self._body.prompt[index // self._body.n]
        return prompt if isinstance(prompt, str) else ""

    def _table(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        entries, offsets = logprobs_json(logprobs), []
        for entry in entries:
            offsets.append(len(self._prompt(index)) + self._offsets[index])
            # A token can hold part of a character, so count the bytes that start one.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
