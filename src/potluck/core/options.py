"""Options that are declared once, as the fields of a struct.

A field annotated with a `Flag` is an option. Its command-line flag, its variable, its key in
config.toml, its field in a request's body and its row in the manual all come from `options_of`.
"""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct
from msgspec.structs import fields

S = TypeVar("S", bound=Struct)


class Flag(Struct, frozen=True):
    """What a field's type and default don't say about an option."""

    help: str
    metavar: str | None = None  # Stands for the value in the help. "TIME" accepts 1h30m.
    default: str = ""  # The default in words, where its value wouldn't tell a user enough.
    group: str | None = None  # The heading that the help lists it under.
    name: str | None = None  # The keyword and JSON field, where that isn't the field's name.
    spelling: str | None = None  # On the command line, where that isn't the name with hyphens.
    # Checked only on a user's input. Bounds in the field's type also apply to stored values.
    bounds: Meta | None = None
    word: str | None = None  # For a number: a word that may be given in its place.
    repeatable: bool = True  # For a tuple. If false, the flag takes all its items in one value.
    separator: str = r"[,\s]"  # For a tuple: the pattern between its items in a variable.


class Option(Struct, frozen=True):
    """One option, with its field's type taken apart."""

    name: str
    kind: Any  # The type, without None and without bounds.
    optional: bool
    bounds: Meta
    default: Any
    flag: Flag

    @property
    def key(self) -> str:
        """As a command line and config.toml spell it."""
        return self.flag.spelling or self.name.replace("_", "-")

    @property
    def command_flag(self) -> str:
        """A switch that is on by default has a flag that turns it off."""
        return f"--no-{self.key}" if self.default is True else f"--{self.key}"

    @property
    def metavar(self) -> str | None:
        return self.flag.metavar or {int: "N", float: "X"}.get(self.kind)

    @property
    def is_tuple(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def description(self) -> str:
        repeatable = self.is_tuple and self.flag.repeatable
        return f"{self.flag.help} Repeatable." if repeatable else self.flag.help

    @property
    def default_text(self) -> str:
        """The default as the help and the manual give it. Empty if there is none to speak of."""
        if self.flag.default or self.kind is bool or self.default in (None, (), NODEFAULT):
            return self.flag.default
        if self.flag.metavar == "TIME":
            return f"{self.default:g}s" if self.default % 60 else f"{self.default / 60:g}m"
        return f"{self.default:g}" if self.kind is float else str(self.default)


def options_of(struct: type[Struct]) -> list[Option]:
    """In the order of its fields. Those of a nested struct are listed in that struct's place."""
    options = []
    for field in fields(struct):
        if _is_struct(field.type):
            options += options_of(field.type)
        elif flag := _flag_of(field.type):
            parts = list(_parts(field.type))
            bounds = flag.bounds or next((p for p in parts if isinstance(p, Meta)), Meta())
            name = flag.name or field.name
            options.append(Option(name, parts[0], NoneType in parts, bounds, field.default, flag))
    return options


def from_options(struct: type[S], values: Mapping[str, Any]) -> S:
    """Builds a struct from validated values, which go by the names that `options_of` gives."""
    given = {}
    for field in fields(struct):
        if _is_struct(field.type):
            given[field.name] = from_options(field.type, values)
        elif (flag := _flag_of(field.type)) and (name := flag.name or field.name) in values:
            given[field.name] = values[name]
    return struct(**given)


def _is_struct(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Struct)


def _flag_of(hint: Any) -> Flag | None:
    return next((part for part in _parts(hint) if isinstance(part, Flag)), None)


def _parts(hint: Any) -> Iterator[Any]:
    """Flattens `Annotated` and unions. The plain type comes first."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        for argument in get_args(hint):
            yield from _parts(argument)
    else:
        yield hint
