"""The chat of `potluck run`: its prompt, its commands, and the file that it saves.

Import it only to chat, since prompt_toolkit is slow to import.
"""

import codecs
import contextlib
import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta, Struct
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, run_in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from potluck.cli.output import note, print_error, valid_text
from potluck.client.answers import Answer, OnText
from potluck.client.options import ChatOptions, read_picture
from potluck.core import pictures
from potluck.core.aliases import PENALTY, PROBABILITY, REPEAT_PENALTY
from potluck.core.errors import DECODE_ERRORS, DiskError, InvalidRequestError, PotluckError
from potluck.core.requests import Effort, Message
from potluck.core.units import MIB
from potluck.disk import Record, Versioned, replacing
from potluck.node.home import Home

CHAT_VERSION = 1
HISTORY_VERSION = 1
_MAX_FILE_BYTES = 256 * MIB
_HISTORY_ENTRIES = 500
_HISTORY_ENTRY_BYTES = 20_000  # With the count above, this stays below what a `Record` reads.
_QUOTES = '"""'
_OPENS = re.compile(rf"\s*(?:/system\s+)?{_QUOTES}( *\n)?")
_COMMANDS = {
    "/system": ("[TEXT|default]", "Show or change the system prompt"),
    "/set": ("[NAME VALUE|default]", "Show or change settings, such as temperature"),
    "/model": ("[MODEL]", "Show the model, or go on with another"),
    "/image": ("FILE", "Add a picture to the next message"),
    "/retry": ("", "Ask the last question again"),
    "/save": ("FILE", "Save the chat, with its settings and pictures"),
    "/load": ("FILE", "Go on with a saved chat"),
    "/clear": ("", "Forget the messages"),
    "/help": ("", "Show this list"),
    "/bye": ("", "Leave, as Ctrl-D does"),
}
_SYNONYMS = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}

Ask = Callable[[Sequence[Message], ChatOptions, OnText], Answer]


class _Settings(Struct, frozen=True, omit_defaults=True):
    """What `/set` changes. None is left out of a request, so the model's own value applies."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, PROBABILITY] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    min_p: Annotated[float, PROBABILITY] | None = None
    presence_penalty: Annotated[float, PENALTY] | None = None
    frequency_penalty: Annotated[float, PENALTY] | None = None
    repeat_penalty: Annotated[float, REPEAT_PENALTY] | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    reasoning_effort: Literal["none"] | Effort | None = None


class _Turn(Struct, frozen=True, omit_defaults=True):
    """A message. Its content has a `pictures.mark` at the place of each picture."""

    role: Literal["user", "assistant"]
    content: str
    reasoning: str = ""


class _SavedChat(Versioned, frozen=True):
    """The file of `/save`. Its pictures are whole files, in base64."""

    model: str
    messages: list[_Turn]
    system: str = ""
    settings: _Settings = _Settings()
    pictures: tuple[bytes, ...] = ()


class Chat:
    """A conversation, and the commands that change it. A command that fails changes nothing.

    `prepare` loads a model, and gives the function that asks it and shows the answer.
    """

    def __init__(
        self, prepare: Callable[[str], Ask], model: str, system: str, options: ChatOptions
    ) -> None:
        self._prepare = prepare
        self._ask, self._model = prepare(model), model
        self._system = system
        self._settings = msgspec.convert(dict(options), _Settings)
        self._turns: list[_Turn] = []
        self._unanswered: _Turn | None = None  # Only `/retry` sends it again.
        self._pictures: dict[str, bytes] = {}  # By their marks.
        self._attached = ""  # The marks that the next message begins with.
        for image in options.get("images") or ():
            self._attach(read_picture(image))

    def run(self, model_names: Callable[[], Iterable[str]]) -> None:
        note(f"/help lists the commands. {_QUOTES} opens several lines, and Ctrl-D leaves.")
        # Standard output may be a pipe, which should get only the answers.
        output = create_output(always_prefer_tty=True)
        with create_app_session(output=output), contextlib.suppress(EOFError):
            session = PromptSession[str](
                ">>> ",
                prompt_continuation="... ",
                multiline=True,
                key_bindings=_keys(),
                history=_History(Home.default().path),
                completer=_Completer(model_names),
                complete_while_typing=False,
                complete_in_thread=True,
                reserve_space_for_menu=4,
                enable_suspend=True,
            )
            while True:
                try:
                    line = session.prompt()
                except KeyboardInterrupt:
                    note("/bye or Ctrl-D leaves.")
                    continue
                try:
                    # What is pasted during an answer then reaches the next prompt as one message.
                    output.enable_bracketed_paste()
                    output.flush()
                    self.enter(valid_text(line))
                except KeyboardInterrupt:
                    note("Stopped.")
                except PotluckError as error:
                    print_error(error)
                finally:
                    output.disable_bracketed_paste()
                    output.flush()

    def enter(self, line: str) -> None:
        """Carries out a command, or sends a message. Raises EOFError to leave."""
        if not line.strip():
            return
        word, *rest = line.strip().split(maxsplit=1)
        # Several lines that begin with a path or a comment in C are a paste, and no command.
        if word.startswith("/") and ("\n" not in line.strip() or re.fullmatch(r"/[\w?]+", word)):
            self._command(_SYNONYMS.get(word, word), "".join(rest))
        elif (text := _unquoted(line)).strip():
            question, self._attached = _Turn("user", self._attached + text), ""
            self._send(self._turns, question)

    def _command(self, name: str, argument: str) -> None:
        if name not in _COMMANDS:
            close = difflib.get_close_matches(name.lower(), _COMMANDS, 1, cutoff=0.7)
            advice = f"Did you mean {close[0]}?" if close else "/help lists them."
            raise InvalidRequestError(
                f"There is no command {name}. {advice} To send it, put it between {_QUOTES}."
            )
        usage = _COMMANDS[name][0]
        if (argument and not usage) or (usage == "FILE" and not argument):
            raise InvalidRequestError(f"Write it as `{f'{name} {usage}'.strip()}`.")
        getattr(self, f"_on_{name[1:]}")(*[argument] if usage else [])

    def _send(self, earlier: list[_Turn], question: _Turn) -> None:
        """An answer that is stopped is kept as far as it was shown."""
        messages = _messages(self._system, [*earlier, question])
        options = cast(ChatOptions, msgspec.to_builtins(self._settings))
        files = self._pictures_in(messages)
        while sum(map(len, files)) > pictures.MAX_TOTAL_BYTES:
            del files[0]  # The oldest. A mark without its picture is left out.
        options |= {"images": files, "truncate": True}
        if earlier is self._turns:  # A retry that fails leaves the answer that there was.
            self._unanswered = question
        shown: list[str] = []
        try:
            answer = self._ask(messages, options, shown.append)
        except KeyboardInterrupt:
            if shown:
                self._keep(earlier, question, _Turn("assistant", "".join(shown)))
            raise
        self._keep(earlier, question, _Turn("assistant", answer.text, answer.reasoning))

    def _keep(self, earlier: list[_Turn], question: _Turn, answer: _Turn) -> None:
        self._turns, self._unanswered = [*earlier, question, answer], None

    def _attach(self, file: bytes) -> None:
        self._pictures[pictures.mark(file)] = file
        self._attached += pictures.mark(file)

    def _pictures_in(self, messages: Sequence[Message | _Turn]) -> list[bytes]:
        marks = {found[0] for m in messages for found in pictures.MARK.finditer(m.content)}
        return [file for mark, file in self._pictures.items() if mark in marks]

    def _on_system(self, text: str) -> None:
        if text:
            self._system = "" if text == "default" else _unquoted(text)
        note(f"System prompt: {self._system or 'the default'}")

    def _on_set(self, argument: str) -> None:
        given = msgspec.to_builtins(self._settings)
        if argument:
            name, *values = argument.replace("=", " ").split() or [argument]
            name, known = name.replace("-", "_"), _Settings.__struct_fields__
            if name not in known or len(values) != 1:
                raise InvalidRequestError(f"Write `/set NAME VALUE`, with {', '.join(known)}.")
            value = re.sub(r"^(-?)\.", r"\g<1>0.", values[0])  # msgspec doesn't read ".5".
            given[name] = None if value == "default" else value
            try:
                self._settings = msgspec.convert(given, _Settings, strict=False)
            except msgspec.ValidationError as error:
                why = str(error).partition(" - at ")[0].replace(" | null", "")
                raise InvalidRequestError(
                    f"{name} can't be {values[0]} ({why}). Give another value, or `default`."
                ) from None
        pairs = [f"{k} {v}" for k, v in msgspec.to_builtins(self._settings).items()]
        note(f"Settings: {', '.join(pairs) or 'the defaults'}")

    def _on_model(self, model: str) -> None:
        if model:
            self._ask, self._model = self._prepare(model), model
        note(f"Model: {self._model}")

    def _on_image(self, name: str) -> None:
        if len(pictures.MARK.findall(self._attached)) >= pictures.MAX_PICTURES:
            raise InvalidRequestError(
                f"A message may have {pictures.MAX_PICTURES} pictures. Send these first."
            )
        self._attach(read_picture(path := _path(name)))
        note(f"{path.name} goes with the next message.")

    def _on_retry(self) -> None:
        asked = [index for index, turn in enumerate(self._turns) if turn.role == "user"]
        if self._unanswered:
            self._send(self._turns, self._unanswered)
        elif asked:
            self._send(self._turns[: asked[-1]], self._turns[asked[-1]])
        else:
            raise InvalidRequestError("There is nothing to retry. Ask something first.")

    def _on_save(self, name: str) -> None:
        files, path = tuple(self._pictures_in(self._turns)), _path(name)
        _write_chat(
            path,
            _SavedChat(CHAT_VERSION, self._model, self._turns, self._system, self._settings, files),
        )
        note(f"Saved {len(self._turns)} messages in {path}.")

    def _on_load(self, name: str) -> None:
        """The model stays, since a file from someone else mustn't start a download."""
        saved = _read_chat(_path(name))
        self._pictures = {pictures.mark(file): read_picture(file) for file in saved.pictures}
        self._turns, self._system, self._settings = saved.messages, saved.system, saved.settings
        self._unanswered, self._attached = None, ""
        other = f" They were with another model: /model {saved.model}"
        note(f"Loaded {len(self._turns)} messages.{other if saved.model != self._model else ''}")

    def _on_clear(self) -> None:
        self._turns, self._unanswered, self._pictures, self._attached = [], None, {}, ""
        note("Cleared. The system prompt and the settings stay.")

    def _on_help(self) -> None:
        for name, (usage, meaning) in _COMMANDS.items():
            note(f"{f'{name} {usage}':<27}{meaning}")
        note(f"{_QUOTES} opens and closes several lines, and Alt-Enter adds one. Tab completes.")
        note("Up and Ctrl-R find earlier input. Ctrl-C stops an answer.")

    def _on_bye(self) -> None:
        raise EOFError


def _messages(system: str, turns: Sequence[_Turn]) -> list[Message]:
    """The oldest pictures are left out where there are more than a request may have."""
    messages = [Message("system", system)] if system else []
    excess = sum(len(pictures.MARK.findall(t.content)) for t in turns) - pictures.MAX_PICTURES
    for turn in turns:
        content = turn.content
        if excess > 0:
            content, dropped = pictures.MARK.subn("", content, count=excess)
            excess -= dropped
        messages.append(Message(turn.role, content, turn.reasoning))
    return messages


def _unquoted(line: str) -> str:
    """The first line keeps its indentation, which matters in pasted code."""
    quoted = re.fullmatch(rf"\s*{_QUOTES}(.*){_QUOTES}\s*", line, re.DOTALL)
    return (quoted[1] if quoted else line).lstrip("\n").rstrip()


def _path(name: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it, or escapes its spaces."""
    with contextlib.suppress(ValueError):
        if name[0] in "'\"" or "\\ " in name:
            [name] = shlex.split(name)
    if not name or "\0" in name:
        raise InvalidRequestError("That isn't the name of a file. Give another.")
    with contextlib.suppress(RuntimeError):  # No user has the name that follows the tilde.
        return Path(name).expanduser()
    return Path(name)


def _read_chat(path: Path) -> _SavedChat:
    try:
        if not path.is_file():
            raise InvalidRequestError(f"There is no file {path}. Check the name.")
        if path.stat().st_size <= _MAX_FILE_BYTES:
            with contextlib.suppress(*DECODE_ERRORS):
                text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
                if msgspec.json.decode(text, type=Versioned).version > CHAT_VERSION:
                    raise InvalidRequestError(f"{path} is from a newer Potluck. Upgrade this one.")
                return msgspec.json.decode(text, type=_SavedChat)
    except OSError as error:
        raise DiskError(f"Can't read {path}: {error.strerror}. Check the name.") from error
    raise InvalidRequestError(f"{path} isn't a saved chat. Name a file that /save wrote.")


def _write_chat(path: Path, chat: _SavedChat) -> None:
    text = msgspec.json.format(msgspec.json.encode(chat)) + b"\n"
    if len(text) > _MAX_FILE_BYTES:
        raise InvalidRequestError(
            f"A saved chat may have {_MAX_FILE_BYTES // MIB} MiB. Use smaller pictures."
        )
    try:
        if path.exists():
            try:
                _read_chat(path)
            except PotluckError:
                raise InvalidRequestError(
                    f"{path} exists, and only a saved chat is replaced. Choose another name."
                ) from None
        with replacing(path, mode=0o600) as file:
            file.write(text)
    except OSError as error:
        raise DiskError(f"Can't write {path}: {error.strerror}. Choose another name.") from error


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        if _is_open(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _is_open(text: str) -> bool:
    """Quotes inside come in pairs, as those of a pasted docstring do."""
    if not (opening := _OPENS.match(text)):
        return False
    on_own_line = opening[1] is not None
    return text.count(_QUOTES) % 2 == 1 or (on_own_line and not text.rstrip().endswith(_QUOTES))


class _History(History):
    """The latest input of every chat, in a file that only its owner can read."""

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._record = Record(home / "history.json", list[str], HISTORY_VERSION, private=True)
        self._failed = False

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(PotluckError):
            return reversed(self._record.read() or [])
        return []

    def store_string(self, string: str) -> None:
        entry = valid_text(string)
        if self._failed or len(msgspec.json.encode(entry)) > _HISTORY_ENTRY_BYTES:
            return
        with contextlib.suppress(OSError):  # The write then says what is wrong.
            self._record.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            # It is read again, since another chat may have added to it.
            self._record.write([*(self._record.read() or []), entry][-_HISTORY_ENTRIES:])
        except PotluckError as error:
            self._failed, reason = True, str(error)
            run_in_terminal(lambda: note(f"History isn't kept. {reason}"))


class _Completer(Completer):
    """Completes commands, and after them the names of settings, models and files."""

    def __init__(self, model_names: Callable[[], Iterable[str]]) -> None:
        self._model_names = model_names

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        command, space, begun = document.text_before_cursor.partition(" ")
        choices: Iterable[str] = ()
        if not space and command.startswith("/"):
            choices, begun = _COMMANDS, command
        elif command == "/set":
            choices = _Settings.__struct_fields__
        elif command == "/model":
            with contextlib.suppress(PotluckError):
                choices = [name for name in self._model_names() if name.isprintable()]
        elif command in ("/image", "/save", "/load"):
            yield from PathCompleter(expanduser=True).get_completions(Document(begun), event)
        for choice in choices:
            # A model is also found by the last part of its name.
            if any(n.lower().startswith(begun.lower()) for n in (choice, Path(choice).name)):
                yield Completion(choice, -len(begun))
