"""Inspects and rewrites JSON Schemas, for the little that llguidance doesn't do itself.

A schema comes from a client, so it may have any shape.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAX_STEPS = 1024  # References can loop, or multiply.
_MAX_SIZE = 1 << 18  # This bounds the steps' total size, since each may repeat a long list.
_WALKED = ("$ref", "type", "enum", "properties", "required")
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_COMBINING = {"allOf", "oneOf", "not", "if", "dependentSchemas", "dependentRequired"}


def kind_of(value: object) -> str:
    return _KINDS[type(value)]


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type`, and a `const` if from an enum.

    A schema that is too complex to expand is treated as allowing anything.
    """
    found: list[Schema] = []
    waiting: list[tuple[object, ...]] = [(schema,)]  # Each entry is some schemas to merge.
    steps = size = 0
    while waiting:
        size += sum(map(_size, waiting[-1]))
        if max(steps + len(waiting), len(waiting[-1])) > _MAX_STEPS or size > _MAX_SIZE:
            return branches({}, {})
        steps += 1
        rest = _merged(*waiting.pop())
        if isinstance(reference := rest.pop("$ref", None), str):
            waiting.append((_follow(reference, root), rest))
        elif parts := _list(rest.pop("allOf", None)):
            waiting.append((*parts, rest))
        elif options := _list(rest.pop("anyOf", None) or rest.pop("oneOf", None)):
            waiting += [(option, rest) for option in reversed(options[:_MAX_STEPS])]
        elif values := [rest["const"]] if "const" in rest else _list(rest.get("enum")):
            found += [{"type": kind_of(value), "const": value} for value in values]
        else:
            stated = rest.get("type", "object" if "properties" in rest else None)
            kinds = [kind for kind in _KINDS.values() if kind in (_list(stated) or [stated])]
            found += [rest | {"type": kind} for kind in kinds or _KINDS.values()]
    return found


def properties(schema: Schema, root: Schema) -> dict[str, tuple[object, bool]]:
    """An object's properties: each one's schema, and whether it is required."""
    shape = next((one for one in branches(schema, root) if one["type"] == "object"), {})
    required = {name: True for name in _list(shape.get("required")) if isinstance(name, str)}
    stated = _object(shape.get("properties"))
    names = [name for name in stated | required if stated.get(name) is not False]
    return {name: (stated.get(name, {}), name in required) for name in names}


def standalone(part: object, root: Schema) -> Schema:
    """Makes a part of `root` into a schema of its own, whose references still resolve."""
    if not any("$ref" in node for node in _nodes(part)):
        return _object(part)
    whole = {"$defs": {"whole": deepcopy(root)}, "allOf": [deepcopy(part)]}
    for node in _nodes(whole):
        node.pop("$id", None)
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            node["$ref"] = f"#/$defs/whole{reference[1:]}"
    return whole


def closed(schema: Schema) -> Schema:
    """Forbids unlisted properties, which a small model would otherwise invent without end.

    A schema that combines others is left alone, since closing its parts would change its meaning.
    """
    schema = deepcopy(schema)
    nodes = list(_nodes(schema))
    if any(
        _COMBINING & node.keys() or ("properties" in node and {"$ref", "anyOf"} & node.keys())
        for node in nodes
    ):
        return schema
    for node in nodes:
        names = _object(node.get("properties"))
        required = _list(node.get("required"))
        needs_more = not all(isinstance(name, str) and name in names for name in required)
        if names and not needs_more and not {"patternProperties", "minProperties"} & node.keys():
            node.setdefault("additionalProperties", False)
    return schema


def without_lookarounds(schema: Schema) -> Schema:
    """Drops the patterns that llguidance refuses even when it is lenient."""
    schema = deepcopy(schema)
    for node in _nodes(schema):
        if _LOOKAROUND.search(str(node.get("pattern"))):
            del node["pattern"]
    return schema


def _nodes(schema: object) -> Iterator[Schema]:
    """Yields a schema and every schema nested in it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inside = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        inside += _object(schema.get(key)).values()
    for key in ("prefixItems", "items", "allOf", "anyOf", "oneOf"):
        inside += _list(schema.get(key))
    for part in inside:
        yield from _nodes(part)


def _follow(reference: str, root: Schema) -> object:
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            index = int(step) if step.isdecimal() and len(step) < 10 else len(target)
            target = {step: target[index]} if index < len(target) else {}
        target = _object(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _size(schema: object) -> int:
    walked = map(_object(schema).get, _WALKED)
    return len(_object(schema)) + sum(len(v) for v in walked if isinstance(v, str | list | dict))


def _merged(*parts: object) -> Schema:
    merged: Schema = {}
    for part in map(_object, parts):
        lists: Schema = {}
        if "properties" in merged and "properties" in part:
            lists["properties"] = _object(merged["properties"]) | _object(part["properties"])
        if "required" in merged and "required" in part:
            lists["required"] = _list(merged["required"]) + _list(part["required"])
        merged |= part | lists
    return merged


def _object(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
