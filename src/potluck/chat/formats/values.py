"""Making JSON of values that a model writes without JSON's quotes."""

import json
from collections.abc import Collection

import msgspec

from potluck.chat.reading import Reading
from potluck.chat.scanner import Steps
from potluck.chat.schemas import kind_of

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Templates write them so.


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, kinds: Collection[str] = ()) -> str:
    """The value that the text spells, unless it spells none or `kinds` says that it is a string."""
    spelt = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = kind_of(msgspec.json.decode(spelt))
    except (msgspec.DecodeError, RecursionError):
        return quoted(text)
    allowed = kind in kinds or (kind == "integer" and "number" in kinds)
    return quoted(text) if "string" in kinds and (kind == "string" or not allowed) else spelt


def stream_string(reading: Reading, *ends: str) -> Steps[str | None]:
    reading.argue('"')
    end = yield from reading.scanner.until(lambda text: reading.argue(quoted(text)[1:-1]), *ends)
    if end or not reading.scanner.cut_off:
        reading.argue('"')
    return end
