"""A surface is a set of facts, one a line. Today's code keeps it if each fact still holds."""

import json
from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def releases():
    return sorted(path for path in RELEASES.iterdir() if path.is_dir())


def write(release, part, facts):
    (release / f"{part}.txt").write_text("".join(f"{f}\n" for f in sorted(set(facts))), "utf-8")


def assert_kept(release, part, facts):
    recorded = (release / f"{part}.txt").read_text("utf-8").splitlines()
    assert recorded, f"{part}.txt of {release.name} is empty."
    lost = sorted(set(recorded) - set(facts))
    assert not lost, (
        f"Programs written against {release.name} rely on these, which no longer hold. Bring them "
        "back, and leave the recorded file as it is.\n" + "\n".join(lost)
    )


def of_json(path, value):
    """The keys and types of a JSON value. Null says only that its key is there."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from of_json(f"{path}.{key}", item)
    elif isinstance(value, list):
        yield f"{path}: array"
        for item in value:
            yield from of_json(f"{path}[]", item)
    elif value is not None:
        yield f"{path}: {_JSON_TYPES[type(value)]}"


def of_schema(path, schema, definitions, *, is_request, within=()):
    """The same for a JSON Schema, whose definitions count by their content and not their names."""

    def inner(path, schema, within=within):
        return of_schema(path, schema, definitions, is_request=is_request, within=within)

    if not isinstance(schema, dict):
        return
    if "default" in schema and is_request:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    if (name := schema.get("$ref")) and name not in within:
        yield from inner(path, definitions[name.rpartition("/")[2]], (*within, name))
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from inner(path, choice)
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield from (f"{path}: {json.dumps(value)}" for value in values)
    elif kinds := schema.get("type"):
        yield from (f"{path}: {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    if is_request and "properties" in schema:  # A new field that is required breaks callers too.
        yield f"{path} requires {sorted(schema.get('required', ()))}"
    for key, item in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from inner(f"{path}.{key}", item)
    for index, item in enumerate(schema.get("prefixItems", ())):
        yield from inner(f"{path}[{index}]", item)
    yield from inner(f"{path}[]", schema.get("items"))
    yield from inner(f"{path}.*", schema.get("additionalProperties"))
