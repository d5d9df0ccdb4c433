"""What nodes and their processes send each other, as it is encoded.

After a change, raise PROTOCOL and run `python -m tests.released.wire` to record wire.txt anew.

Each line there has a digest, a name and a description, in which a digest stands for another
struct. Only digests are compared. So a class may be moved, or renamed unless its name is its tag.
"""

import hashlib
import importlib
import sys
import typing
from pathlib import Path

import msgspec
from msgspec import inspect

import potluck
from potluck.core.protocol import PROTOCOL, Method

RECORDED = Path(__file__).with_name("wire.txt")


def declared():
    """Each struct and union of structs in a protocol.py, and each RPC method wherever it is."""
    package = Path(potluck.__file__).parent
    for path in sorted(package.rglob("*.py")):
        is_protocol = path.name == "protocol.py" or path.name.endswith("_protocol.py")
        if is_protocol or "= Method" in path.read_text("utf-8"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for name, value in vars(module).items():
                if isinstance(value, Method) or (is_protocol and _is_message(value)):
                    yield name, value


def _is_message(value):
    if choices := typing.get_args(value):
        return any(map(_is_message, choices))
    return isinstance(value, type) and msgspec.Struct in value.__mro__[1:]


class Schemas:
    def __init__(self, named):
        self.lines = {}  # By digest.
        self._within = []
        for name, value in named:
            if isinstance(value, Method):
                request, response = map(self._of, (value.request, value.response))
                self._add(name, f"method {value.name!r} takes {request} and gives {response}")
            elif isinstance(value, type):
                self._of(value)
            else:
                self._add(name, self._of(value))

    def _add(self, name, text):
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        self.lines.setdefault(digest, f"{digest} {name}: {text}")
        return digest

    def _of(self, hint):
        return self._describe(inspect.type_info(hint))

    def _describe(self, node):
        if isinstance(node, inspect.Metadata):
            return self._describe(node.type)
        if isinstance(node, inspect.UnionType):
            return " | ".join(sorted(map(self._describe, node.types)))
        if isinstance(node, inspect.EnumType):
            return f"Enum{sorted(member.value for member in node.cls)}"
        if isinstance(node, inspect.Type) and hasattr(node, "fields"):
            return self._record(node)
        if isinstance(node, inspect.Type):  # Its items' types, its values or its limits.
            parts = [
                self._describe(value) if key.endswith("type") else f"{key}={self._describe(value)}"
                for key, value in msgspec.structs.asdict(node).items()
                if value is not None and key != "cls"
            ]
            name = type(node).__name__.removesuffix("Type")
            return f"{name}[{', '.join(parts)}]" if parts else name
        if isinstance(node, tuple):
            return f"({', '.join(map(self._describe, node))})"
        return repr(node)

    def _record(self, node):
        if node.cls in self._within:
            return f"Outer{self._within[::-1].index(node.cls)}"
        self._within.append(node.cls)
        fields = [
            f"{field.encode_name}{'' if field.required else '?'}: {self._describe(field.type)}"
            for field in node.fields
        ]
        self._within.pop()
        if isinstance(node, inspect.NamedTupleType) or getattr(node, "array_like", False):
            text = f"[{', '.join(fields)}]"
        else:
            text = f"{{{', '.join(sorted(fields))}}}"
        if getattr(node, "tag", None) is not None:
            text = f"{node.tag_field}={node.tag!r} {text}"
        return self._add(node.cls.__name__, text)


def _read(path):
    first, *lines = path.read_text("utf-8").splitlines()
    return int(first.split()[-1]), {line.split()[0]: line for line in lines}


def _changes(old, new):
    changed = [f"- {old[key]}" for key in old.keys() - new.keys()]
    changed += [f"+ {new[key]}" for key in new.keys() - old.keys()]
    return "\n".join(sorted(changed, key=lambda line: line.split()[2]))


def problem(path, number, schemas):
    """Why the recorded file doesn't hold, or None if it does."""
    recorded, lines = _read(path)
    if number != recorded:
        return f"PROTOCOL is {number}, and {path.name} has {recorded}. Run: python -m {__name__}"
    if changes := _changes(lines, schemas.lines):
        return f"A wire format has changed. Raise PROTOCOL and run: python -m {__name__}\n{changes}"
    return None


def record(path, number, schemas):
    if path.exists():
        recorded, lines = _read(path)
        if number < recorded or (number == recorded and _changes(lines, schemas.lines)):
            sys.exit(
                f"Raise PROTOCOL above {recorded} first. If no release has that number yet, "
                f"delete {path} instead, and run this again."
            )
    lines = sorted(schemas.lines.values(), key=lambda line: (line.split()[1], line))
    path.write_text("".join(f"{line}\n" for line in (f"PROTOCOL {number}", *lines)), "utf-8")


if __name__ == "__main__":
    record(RECORDED, PROTOCOL, Schemas(declared()))
