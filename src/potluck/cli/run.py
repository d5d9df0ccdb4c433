"""`potluck run`: one prompt, or a chat in the terminal."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from json import detect_encoding
from typing import Annotated

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import note, print_error, print_json, show_answer, summary
from potluck.client import connection
from potluck.client.answers import Answer
from potluck.client.client import Client
from potluck.client.options import ChatOptions
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.core.requests import Message
from potluck.core.units import MIB

_MAX_INPUT_BYTES = 8 * MIB
_WATCH_EVERY_S = 1.0
_REPORTED = ("text", "reasoning", "finish_reason", "usage", "first_token_s", "tokens_per_s")
_KEYS = "Ctrl-C stops an answer, /clear starts again, and /bye or Ctrl-D leaves."


def run(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Piped input is added to it. With neither, a chat.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2, help="0 is greedy.")] = 0.7,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    json: Json = False,
) -> None:
    """Ask a model, loading it if need be. Only the answer goes to standard output.

    A model's reasoning goes to standard error.
    """
    chatting = prompt is None and sys.stdin.isatty() and not json
    parts = [] if chatting else [_valid_text(prompt), _piped_input(prompt)]
    text = "\n\n".join(filter(None, parts))
    if not chatting and not text.strip():
        raise typer.BadParameter("Give a prompt, or pipe one in.", param_hint="PROMPT")
    start = [Message("system", _valid_text(system))] if system else []
    options = ChatOptions(temperature=temperature, max_tokens=max_tokens, seed=seed)
    with connection.connect() as client:
        with progress.shown() as show:
            name = client.prepare(model, on_progress=show)[0].model

        def ask(messages: list[Message]) -> Answer:
            with _noting_recovery(client, name):
                answer = show_answer(
                    lambda show: client.stream(model, messages, on_reasoning=show, **options)
                )
            note(summary(answer))
            return answer

        if chatting:
            _chat(ask, start)
        elif json:
            with _noting_recovery(client, name):
                answer = client.chat(model, [*start, Message("user", text)], **options)
            print_json({field: getattr(answer, field) for field in _REPORTED})
        else:
            ask([*start, Message("user", text)])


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


def _chat(ask: Callable[[list[Message]], Answer], start: list[Message]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - Importing it gives `input` editing and history.
    note(_KEYS)
    history = list(start)
    while True:
        try:
            line = _valid_text(input(">>> ")).strip()
        except (EOFError, KeyboardInterrupt):
            return print()
        if line in ("/bye", "/exit", "/quit"):
            return None
        if line == "/clear":
            history = list(start)
        elif line in ("/help", "/?"):
            note(_KEYS)
        elif line:
            try:
                answer = ask([*history, Message("user", line)])
            except KeyboardInterrupt:
                note("Stopped.")
            except PotluckError as error:
                print_error(error)
            else:
                history += [Message("user", line), answer.message]


def _valid_text(argument: str | None) -> str:
    """Bytes that weren't text in the terminal's encoding can't go into JSON."""
    return (argument or "").encode(errors="replace").decode()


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
