"""An alias is another name for a model, with defaults for its requests. A Modelfile describes one.

An alias is stored and sent as it is. Its parameters have the names that Ollama gives them.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from potluck.core.errors import InvalidRequestError

MAX_MODELFILE_CHARS = 1 << 18

_MAX_SHORT_CHARS = 512  # No file's name is this long, even with a tag.
_NAME = re.compile(r"\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_INSTRUCTION = re.compile(
    r"\s*(?:#.*|(?P<word>(?i:PARAMETER)[ \t]+\S+|\S+)[ \t]*"
    r'(?:"""(?P<block>(?s:.*?))"""[ \t]*$|"(?!"")(?P<quoted>[^"]*)"[ \t]*$|(?P<line>.*)))',
    re.MULTILINE,
)
# These options of Ollama change no answer, and the planner decides such things.
_FOR_HARDWARE = ("num_gpu", "main_gpu", "num_thread", "num_batch", "use_mmap", "use_mlock", "numa")

# The bounds of sampling options, wherever they are given.
TEMPERATURE = Meta(ge=0, le=100)
PROBABILITY = Meta(ge=0, le=1)
PENALTY = Meta(ge=-2, le=2)
REPEAT_PENALTY = Meta(ge=0.01, le=10)
TOKEN_COUNT = Meta(ge=-1, le=1 << 31)

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class Parameters(Struct, frozen=True, omit_defaults=True):
    """Values for what a request leaves out. None gives no value."""

    temperature: Annotated[float, TEMPERATURE] | None = None
    top_k: Annotated[int, TOKEN_COUNT] | None = None
    top_p: Annotated[float, PROBABILITY] | None = None
    min_p: Annotated[float, PROBABILITY] | None = None
    presence_penalty: Annotated[float, PENALTY] | None = None
    frequency_penalty: Annotated[float, PENALTY] | None = None
    repeat_penalty: Annotated[float, REPEAT_PENALTY] | None = None
    repeat_last_n: Annotated[int, TOKEN_COUNT] | None = None
    seed: Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)] | None = None  # -1 is a random one.
    num_ctx: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None
    num_predict: Annotated[int, Meta(ge=-2, le=1 << 31)] | None = None  # Below 1 is no limit.
    stop: Annotated[tuple[_Stop, ...], Meta(max_length=16)] | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Parameters":
        """From a user's values, in which a number may be text."""
        values = {name: value for name, value in values.items() if name not in _FOR_HARDWARE}
        if unknown := sorted(values.keys() - set(cls.__struct_fields__)):
            raise InvalidRequestError(
                f"Potluck can't honour the parameter {', '.join(unknown)[:200]}. Leave it out. "
                f"It takes: {', '.join(cls.__struct_fields__)}."
            )
        if isinstance(stop := values.get("stop"), str):
            values = {**values, "stop": [stop]}
        try:
            return msgspec.convert(values, cls, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidRequestError(f"Correct this parameter: {error}.") from None

    def given(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}

    def lines(self) -> list[str]:
        """Each name and value, as they follow PARAMETER in a Modelfile."""
        numbers = [f"{name} {value}" for name, value in self.given().items() if name != "stop"]
        return numbers + [f"stop {_quoted(stop)}" for stop in self.stop or ()]


class Alias(Struct, frozen=True):
    """A name for a model, and the defaults of requests that use that name."""

    name: str
    model: str
    system: str | None = None
    parameters: Parameters = Parameters()

    def over(self, base: "Alias") -> "Alias":
        """With the model of `base`, and its defaults where this has none."""
        system = base.system if self.system is None else self.system
        parameters = Parameters(**base.parameters.given() | self.parameters.given())
        return Alias(self.name, base.model, system, parameters)

    def modelfile(self) -> str:
        lines = [f"FROM {self.model}", *(f"PARAMETER {line}" for line in self.parameters.lines())]
        return "\n".join([*lines, *([f"SYSTEM {_quoted(self.system)}"] if self.system else []), ""])


def is_short(name: str) -> bool:
    """Whether it has no folder or organisation, and so may be an alias or a short name."""
    return len(name) <= _MAX_SHORT_CHARS and not re.search(r"[/\\]", name)


def without_latest(name: str) -> str:
    """A second call changes nothing, so the name that is checked is the name that is opened."""
    name = name.strip()
    while name[-7:].lower() == ":latest":
        name = name[:-7].rstrip()
    return name


def check_alias_name(name: str) -> None:
    """Without a slash, an alias can't be mistaken for a repository or a path."""
    if not _NAME.fullmatch(name) or name.lower() == "none" or name.lower().endswith(".gguf"):
        raise InvalidRequestError(
            f"{name[:200]!r} can't be an alias. Use up to 80 letters, digits, dots, hyphens and "
            "underscores, perhaps with a :TAG, and neither `none` nor a name that ends in .gguf."
        )


def parse_modelfile(name: str, text: str) -> Alias:
    """LICENSE changes no response, so it is passed over."""
    if len(text) > MAX_MODELFILE_CHARS:
        raise InvalidRequestError(
            f"A Modelfile has at most {MAX_MODELFILE_CHARS:,} characters. Shorten this one."
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip()
    models, system, refused = [], None, []
    values: dict[str, Any] = {}
    for found in _INSTRUCTION.finditer(text):
        if not found["word"]:
            continue
        if (found["line"] or "").startswith('"""'):
            raise InvalidRequestError(
                f'The Modelfile\'s {found["word"][:50]} opens """, and no line ends with them. '
                "Close them."
            )
        value = found["block"] or found["quoted"] or _unquoted(found["line"] or "")
        match found["word"].lower().split():
            case ["from"]:
                models.append(value)
            case ["system"]:
                system = value
            case ["parameter", "stop"]:
                values.setdefault("stop", []).append(value)
            case ["parameter", parameter]:
                values[parameter] = value
            case [word] if word != "license":
                refused.append(word.upper())
    if refused:
        raise InvalidRequestError(
            f"Potluck can't honour {', '.join(dict.fromkeys(refused))[:200]} in a Modelfile. "
            "Keep only FROM, SYSTEM and PARAMETER."
        )
    if len(models) != 1 or not models[0]:
        raise InvalidRequestError("A Modelfile names one model. Give it one line `FROM MODEL`.")
    return Alias(name, models[0], system, Parameters.of(values))


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _unquoted(line: str) -> str:
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] == '"' else line
