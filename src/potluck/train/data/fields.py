"""The names that people give to a row's fields, and an account of which were used."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from potluck.core.errors import InvalidRequestError
from potluck.train.data.records import BadRow, CellError

SHAPES = "`text`, `messages`, or `prompt` and `completion`"
MAP_THEM = "Say which is which, as in --columns prompt=NAME,completion=NAME or --columns text=NAME."

TEXT = "text"
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "problem")  # A prompt joins all it has.
CHOICES = ("choices", "options")
# A table may have a column for each choice.
_LETTERED = [[start + letter for letter in "abcdefghij"] for start in ("", "option_", "choice_")]
_PASSAGES = ("input", "context", "passage")
CONTEXTS = (*_PASSAGES, *CHOICES)  # They follow the prompt.
# These may mean something else, so one counts only in a row that has no other prompt.
LAST_PROMPTS = ("prompts", "instructions", "questions", "inputs", "user", "human", "q")
COMPLETIONS = (
    *("completion", "response", "answer", "output", "solution", "reply", "assistant"),
    *("completions", "responses", "answers", "outputs", "a"),
)
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORIES = ("history", "chat_history")
REASONINGS = (
    *("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "rationale"),
    *("cot", "complex_cot", "chain_of_thought"),
)
VERDICTS = ("label", "kto_tag", "weight")  # Where one is false, the row's answer is a bad one.
PREFERENCES = ("chosen", "rejected")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")

_ASKING = (*PROMPTS, "input", *LAST_PROMPTS)
# What --columns can fill, each with the fields that then give way.
_TARGETS = {
    TEXT: (*MESSAGES, *COMPLETIONS),
    "messages": MESSAGES,
    "prompt": (*MESSAGES, *PROMPTS),
    "completion": (*MESSAGES, *COMPLETIONS),
    "context": _PASSAGES,
    "choices": CHOICES,
    "system": SYSTEMS,
    "history": HISTORIES,
    "reasoning": REASONINGS,
    "tools": (),
    "label": VERDICTS,
}
_KNOWN = frozenset((*_TARGETS, *_ASKING, *PREFERENCES, *MEDIA)).union(
    *_TARGETS.values(), *_LETTERED
)
# The first release read only these, and of several prompts only the first.
_RELEASED_PROMPTS = ("prompt", "instruction", "question")
_RELEASED = {TEXT, *MESSAGES, *CONTEXTS[:2], *COMPLETIONS[:4], "system", "tools"}

_GAP = re.compile(r"[\s-]+")
_LONGEST_NAME = 100
_MOST_NAMES = 30  # A row may use its keys as data.


def plain_name(name: str) -> str:
    """A field's name in lower case, with underscores for spaces and hyphens."""
    return _GAP.sub("_", name[:_LONGEST_NAME].strip(" \t\xa0\ufeff*").lower())


def fields_of(value: Mapping[str, Any]) -> dict[str, Any]:
    """A row's fields by plain name. A blank counts as absent, since a table fills every column."""
    fields: dict[str, Any] = {}
    for key, one in value.items():
        if one is None or one == [] or (isinstance(one, str) and not one.strip()):
            continue
        if (name := plain_name(key)) in fields and name in _KNOWN:
            raise BadRow(f"it has two fields named {name}. Remove one.")
        fields[name] = one
    return fields


def is_message(value: object) -> bool:
    names = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}


class Joined(tuple[Any, ...]):
    """Several fields that --columns gives one meaning."""


class Columns:
    """What --columns says: for each meaning, the paths of the fields that have it."""

    def __init__(self, given: Iterable[str] = ()) -> None:
        self.paths: dict[str, list[str]] = {}  # A name without any is to be ignored.
        for pair in filter(str.strip, ",".join(given).split(",")):
            name, equals, path = map(plain_name, pair.partition("="))
            if not equals or (path and name not in _TARGETS):
                raise InvalidRequestError(
                    f"--columns has {pair[:80]!r}. Write MEANING=FIELD, where MEANING is one of "
                    f"{', '.join(_TARGETS)}. FIELD= with nothing after it ignores that field."
                )
            self.paths.setdefault(name, []).extend([path] if path else [])
        self.sources = [path for paths in self.paths.values() for path in paths]
        self.numbered = bool(self.sources) and all(map(str.isdecimal, self.sources))

    def reads(self, name: str) -> bool:
        """Whether a field of this plain name may be needed."""
        return name in _KNOWN or any(f"{path}.".startswith(f"{name}.") for path in self.sources)

    def can_make_row(self, names: Iterable[str]) -> bool:
        """Whether fields with these names are enough for an example, or for a reason why not."""
        have = set(map(plain_name, names))
        for name, paths in self.paths.items():
            if any(have & {path, path.partition(".")[0]} for path in paths):
                have.add(name)
        is_pair = bool(have & {*_ASKING} and have & {*COMPLETIONS})
        return is_pair or bool(have & {TEXT, *MESSAGES}) or have >= {*PREFERENCES}

    def is_row(self, value: object) -> bool:
        return isinstance(value, dict) and self.can_make_row(value)


class Fields:
    """One object's fields. It remembers which were taken, so that the rest can be reported."""

    def __init__(self, value: Mapping[str, Any], prefix: str = "") -> None:
        self.values = fields_of(value)
        self._keys = {plain_name(key): key for key in value}  # With those of its blanks.
        self._spelt = {name: prefix + key for name, key in self._keys.items() if name in self}
        self._sources = {name: [name] for name in self.values}  # Where each value came from.
        self._errors = {n: one for n, one in self.values.items() if isinstance(one, CellError)}
        self._meanings: dict[str, str] = {}
        self.inner: list[Fields] = []  # Those of its messages.
        self.found: list[str] = []  # The paths of --columns that it has.

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.values), None)

    def take(self, *names: str, meaning: str = "") -> Any:
        """The first of these fields that it has, or ""."""
        if (name := self.first(*names)) is None:
            return ""
        if failed := next(filter(self._errors.get, self._sources[name]), None):
            raise BadRow(f"its `{self._spelt[failed]}` is {self._errors[failed].problem}")
        self._meanings |= dict.fromkeys(self._sources[name], meaning)
        return self.values[name]

    def join_lettered_choices(self, columns: Columns) -> None:
        """Beside B and C, blank or not, a field named A is a choice and not the answer. So it is
        beside B alone, if another field names one of the two."""
        least = 2 if any(one in ("A", "B") for one in self.values.values()) else 3
        for lettered in _LETTERED:
            names = list(takewhile(self._keys.__contains__, lettered))
            filled = [name for name in names if name in self]
            is_free = not self.first(*CHOICES) and set(names).isdisjoint(columns.sources)
            if len(names) >= least and len(filled) > 1 and is_free:
                self.values["choices"] = {n[-1].upper(): self.values.pop(n) for n in filled}
                self._sources["choices"] = filled

    def without_choices(self, value: Mapping[str, Any]) -> dict[str, Any]:
        choices = self._sources.get("choices", ())
        return {key: one for key, one in value.items() if plain_name(key) not in choices}

    def map(self, columns: Columns) -> None:
        """A path that the row lacks changes nothing, so that files may differ in their layouts."""
        found = {path: one for path in columns.sources if (one := self._at(path)) is not None}
        mapped = {
            name: had
            for name, paths in columns.paths.items()
            if (had := [path for path in paths if path in found])
        }
        roots = {path: path if path in self else path.partition(".")[0] for path in found}
        dropped = [name for name, paths in columns.paths.items() if not paths]
        for name in (*dropped, *mapped):
            for each in (name, *(_TARGETS[name] if name in mapped else ())):
                self.values.pop(each, None)
        for root in roots.values():
            self.values.pop(root, None)
        for name, paths in mapped.items():
            values = Joined(found[path] for path in paths)
            self.values[name] = values if len(values) > 1 else values[0]
            self._sources[name] = [roots[path] for path in paths]
        self.found = list(found)

    def keep_released(self) -> None:
        kept = {*_RELEASED, self.first(*_RELEASED_PROMPTS)}
        self.values = {name: value for name, value in self.values.items() if name in kept}

    def uses(self) -> Iterator[tuple[str, str | None]]:
        """Each field as it was spelt, and its meaning, or None if it was ignored."""
        for name, spelt in self._spelt.items():
            meaning = self._meanings.get(name)
            yield spelt, "" if meaning == name else meaning
        for message in self.inner:
            yield from (use for use in message.uses() if use[1] is None)

    def _at(self, path: str) -> Any:
        value: Any = self.values
        for step in [path] if path in self else path.split("."):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = fields_of(value).get(step) if isinstance(value, dict) else None
        return value


@dataclass
class Account:
    """How many rows had each field used or ignored."""

    uses: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    found: set[str] = field(default_factory=set)

    def add(self, row: Fields) -> None:
        self.found.update(row.found)
        for use in dict.fromkeys(row.uses()):
            if use in self.uses or len(self.uses) < 100 * _MOST_NAMES:
                self.uses[use] += 1

    def note(self) -> str:
        used = [
            f"{name} (as {meaning})" if meaning else name
            for name, meaning in self.uses
            if meaning is not None
        ]
        ignored = [
            f"{name.strip() or 'a column without a name'} (in {rows:,} row{'s' * (rows > 1)})"
            for (name, meaning), rows in self.uses.items()
            if meaning is None
        ]
        advice = " --columns can give a field a meaning." if ignored else ""
        return f"Fields used: {listed(used)}. Ignored: {listed(ignored)}.{advice}"


def listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    every = [name[: 2 * _LONGEST_NAME] for name in names]
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more or "none"
