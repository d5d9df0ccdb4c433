"""`potluck run`: one prompt, or a chat in the terminal."""

import contextlib
import math
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from json import detect_encoding
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import note, print_json, show_answer, summary, valid_text
from potluck.client import connection
from potluck.client.answers import Answer, OnText
from potluck.client.client import Client
from potluck.client.options import ChatOptions, read_pictures
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.core.requests import Message
from potluck.core.units import MIB

_MAX_INPUT_BYTES = 8 * MIB
_TEMPERATURE = 0.7
_WATCH_EVERY_S = 1.0
_FALLBACK = ChatOptions(default_temperature=_TEMPERATURE)
_REPORTED = ("text", "reasoning", "finish_reason", "usage", "first_token_s", "tokens_per_s")


def run(
    context: typer.Context,
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Piped input is added to it. With neither, a chat.")
    ] = None,
    temperature: Annotated[
        float,
        typer.Option(min=0, max=2, help="0 is greedy. A model's own setting replaces the default."),
    ] = _TEMPERATURE,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A PNG, JPEG or WebP picture. May be repeated."),
    ] = None,
    json: Json = False,
) -> None:
    """Ask a model, loading it if need be. Only the answer goes to standard output.

    A model's reasoning goes to standard error.
    """
    chatting = prompt is None and sys.stdin.isatty() and not json
    parts = [] if chatting else [valid_text(prompt), _piped_input(prompt)]
    text = "\n\n".join(filter(None, parts))
    if not chatting and not text.strip():
        raise typer.BadParameter("Give a prompt, or pipe one in.", param_hint="PROMPT")
    if math.isnan(temperature):
        raise typer.BadParameter("Give a number from 0 to 2.", param_hint="--temperature")
    options = ChatOptions(max_tokens=max_tokens, seed=seed)
    if (source := context.get_parameter_source("temperature")) and source.name != "DEFAULT":
        options["temperature"] = temperature
    options["images"] = read_pictures(image or ())
    system = valid_text(system)
    messages = [*([Message("system", system)] if system else []), Message("user", text)]
    with connection.connect() as client:
        if chatting:
            from potluck.cli.chat import Chat

            chat = Chat(lambda name: _Model(client, name).ask, model, system, options)
            chat.run(lambda: [stored.name for stored in client.models()])
        elif json:
            answer = _Model(client, model).ask_quietly(messages, options)
            print_json({field: getattr(answer, field) for field in _REPORTED})
        else:
            _Model(client, model).ask(messages, options)


class _Model:
    """A model to ask. Making one loads it, and shows the progress."""

    def __init__(self, client: Client, model: str) -> None:
        self._client, self._model = client, model
        with progress.shown() as show:
            self._placed_as = client.prepare(model, on_progress=show)[0].model

    def ask(
        self, messages: Sequence[Message], options: ChatOptions, on_text: OnText | None = None
    ) -> Answer:
        options = options | _FALLBACK
        stream = partial(self._client.stream, self._model, messages, **options)
        with _noting_recovery(self._client, self._placed_as):
            answer = show_answer(lambda show: stream(on_reasoning=show), on_text)
        note(summary(answer))
        return answer

    def ask_quietly(self, messages: Sequence[Message], options: ChatOptions) -> Answer:
        with _noting_recovery(self._client, self._placed_as):
            return self._client.chat(self._model, messages, **options | _FALLBACK)


@contextlib.contextmanager
def _noting_recovery(client: Client, model: str) -> Iterator[None]:
    """Says once that the model is recovering, and once that it is stuck."""
    done, said = threading.Event(), set[bool]()

    def watch() -> None:
        with contextlib.suppress(PotluckError, RuntimeError):  # The client may have been closed.
            while not done.wait(_WATCH_EVERY_S):
                cluster = client.status()
                own = [placement for placement in cluster.placements if placement.model == model]
                stuck = cluster.stuck.get(model)
                if bool(stuck) not in said and own and all(p.state != "ready" for p in own):
                    said.add(bool(stuck))
                    why = stuck or f"{model} lost a stage, and is recovering."
                    note(f"\n{why}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _piped_input(prompt: str | None) -> str:
    if sys.stdin.isatty():
        return ""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    if prompt is not None and not (stat.S_ISREG(mode) or (stat.S_ISFIFO(mode) and _has_data())):
        return ""
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise InvalidRequestError(f"The input is over {_MAX_INPUT_BYTES // MIB} MiB. Send less.")
    try:
        return data.decode(detect_encoding(data)).replace("\r\n", "\n").strip("\n")
    except UnicodeDecodeError:
        raise InvalidRequestError("The input isn't UTF-8 text. Save it as UTF-8.") from None


def _has_data() -> bool:
    """A script's own input is often a pipe that stays open and empty, which isn't waited for."""
    if sys.platform == "win32":
        return True
    import select

    if select.select([sys.stdin], [], [], 3)[0]:
        return True
    note("Nothing came on standard input in 3 s; using the prompt alone.")
    return False
