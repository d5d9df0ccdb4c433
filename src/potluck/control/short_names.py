"""Which models a name without a folder or an organisation could mean. No I/O."""

import re
from collections.abc import Collection
from functools import lru_cache

from msgspec.structs import replace

from potluck.core.aliases import is_short
from potluck.models.names import PART, is_gguf, parse_name

_QUANT = r"(?:ud-)?(?:[it]?q\d(?:_[a-z0-9]{1,3}){0,3}|b?f16|fp16|f32|(?:mx|nv)fp4(?:_moe)?)"
_WITH_QUANT = re.compile(rf"(?P<base>.+?)[-._:](?P<quant>{_QUANT})")
_FILE_ENDING = re.compile(rf"({PART})?\.gguf(?=:|$)")

Candidate = tuple[str, str]  # A model's full name, and its quantisation if that is known.


def matches(text: str, *groups: Collection[Candidate]) -> list[str]:
    """The full names that match best. An earlier group wins over a later one.

    A model's own base name and tag match better than a name with parts left out. Failing both, a
    known repository or folder with another quantisation's tag means that quantisation of it.
    """
    text = _FILE_ENDING.sub("", text.lower())
    for group in groups:
        for closeness in (0, 1):
            if found := {each[0] for each in group if text in _spellings(*each)[closeness]}:
                return sorted(found)
    if parts := _WITH_QUANT.fullmatch(text):
        for group in groups:
            names = [parse_name(each[0]) for each in group if parts["base"] in _spellings(*each)[1]]
            tag = parts["quant"].upper()
            if found := {str(replace(n, tag=tag)) for n in names if not is_gguf(n.source)}:
                return sorted(found)
    return []


@lru_cache(maxsize=4096)
def _spellings(full_name: str, quant: str) -> tuple[set[str], set[str]]:
    """The model's own short name, and all that it goes by, in lower case."""
    name = parse_name(full_name)
    base = _FILE_ENDING.sub("", re.split(r"[/\\]", name.source.rstrip("/\\"))[-1].lower())
    tag = name.tag.lower()
    own = f"{base}:{tag}" if tag else base
    if tag and is_short(name.source) and not re.fullmatch(_QUANT, tag):
        return {own}, {own}  # In Ollama's library such a tag tells models apart, as by their size.
    bases, tags = {base, re.sub(r"[-._]gguf$", "", base)}, {tag, quant.lower()} - {""}
    for parts in filter(None, map(_WITH_QUANT.fullmatch, list(bases))):
        bases.add(parts["base"])
        tags.add(parts["quant"])
    return {own}, bases | {f"{b}{joint}{t}" for b in bases for t in tags for joint in ":-._"}
