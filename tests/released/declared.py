"""The facts that need no node: commands, settings and the Python API."""

import enum
import inspect
import types
import typing
from collections.abc import Callable

import msgspec
import typer

import potluck
from potluck.cli.main import app

_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__str__")
_MADE_BY_THE_CLIENT = ("AnswerStream",)  # No program calls its constructor.


def commands(command=None, path="potluck"):
    command = command or typer.main.get_command(app)
    yield path
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    needed = sorted(option.opts[0] for option in options if option.required)
    yield f"{path} requires {sum(a.required for a in arguments)} arguments and {needed}"
    for index, argument in enumerate(arguments, 1):
        yield from _parameter(f"{path} argument {index}", argument)
    for option in options:
        for spelling in option.opts:
            yield from _parameter(f"{path} {spelling}", option)
        for negation in option.secondary_opts:
            yield f"{path} {negation} is a switch"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def _parameter(path, parameter):
    if getattr(parameter, "is_flag", False):
        yield f"{path} is a switch"
        return
    yield f"{path} takes a value"
    if parameter.multiple:
        yield f"{path} may be repeated"
    if parameter.default is not None:
        yield f"{path} defaults to {_plain(parameter.default)!r}"
    for choice in parameter.type_descriptor.choices or ():
        yield f"{path} may be {_plain(choice)}"
    if not parameter.type_descriptor.case_sensitive:
        yield f"{path} ignores letter case"


def _plain(value):
    return value.value if isinstance(value, enum.Enum) else value


def settings():
    """The keys of config.toml, from whichever struct has them."""
    found = (k for k in _subclasses(msgspec.Struct) if "mesh-port" in k.__struct_encode_fields__)
    for field in msgspec.structs.fields(next(found)):
        yield from _Api({}).of_type(field.encode_name, field.type)
        if field.default is not msgspec.NODEFAULT:
            yield f"{field.encode_name} defaults to {field.default!r}"


def _subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def python(exported=None):
    exported = exported or {name: getattr(potluck, name) for name in potluck.__all__}
    api = _Api(exported)
    for name, value in exported.items():
        yield name
        yield from (api.of_class if isinstance(value, type) else api.of_function)(name, value)


class _Api:
    """An exported class goes by its name. Any other goes by the way that a program reaches it."""

    def __init__(self, exported):
        self._names = {value: name for name, value in exported.items()}
        self._within = []

    def of_class(self, path, kind):
        if kind in self._within:
            return
        self._within.append(kind)
        for base in kind.__mro__[1:]:
            if base in self._names or base in (Exception, msgspec.Struct):
                yield f"{path} is a {self._names.get(base, base.__name__)}"
        if issubclass(kind, msgspec.Struct):
            yield from self._of_struct(path, kind)
        elif inspect.isfunction(kind.__init__) and path not in _MADE_BY_THE_CLIENT:
            yield from self.of_function(path, kind.__init__, is_method=True)
        for name in dir(kind):
            if not name.startswith("_") or name in _PROTOCOLS:
                yield from self._of_member(f"{path}.{name}", inspect.getattr_static(kind, name))
        self._within.pop()

    def _of_member(self, path, member):
        if isinstance(member, property):
            yield from self.of_type(path, typing.get_type_hints(member.fget)["return"])
        elif inspect.isfunction(member):
            yield from self.of_function(path, member, is_method=True)
        elif isinstance(member, str):
            yield f"{path} is {member!r}"

    def _of_struct(self, path, kind):
        for field in msgspec.structs.fields(kind):
            yield from self.of_type(f"{path}.{field.name}", field.type)
            yield f"{path}.{field.name} is encoded as {field.encode_name}"
        if kind.__struct_config__.array_like:
            yield from (f"{path}[{i}] is {name}" for i, name in enumerate(kind.__struct_fields__))
        if kind in self._names:
            yield from self._of_call(path, list(inspect.signature(kind).parameters.values()))

    def of_function(self, path, function, *, is_method=False):
        hints = typing.get_type_hints(function)
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        yield from self._of_call(path, parameters)
        for parameter in parameters:
            hint = hints.get(parameter.name, typing.Any)
            if typing.get_origin(hint) is typing.Unpack:
                for name, item in typing.get_type_hints(typing.get_args(hint)[0]).items():
                    yield from self.of_type(f"{path}({name}=)", item)
            elif parameter.kind is parameter.VAR_KEYWORD:
                yield f"{path}() takes any keyword"
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                yield from self.of_type(f"{path}({parameter.name}=)", hint)
        if not function.__name__.endswith("__init__"):
            yield from self.of_type(f"{path}()", hints["return"])

    def _of_call(self, path, parameters):
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        yield f"{path}() requires {sorted(p.name for p in named if p.default is p.empty)}"
        for index, parameter in enumerate(named, 1):
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{path}() argument {index} is {parameter.name}"
            if isinstance(parameter.default, str | int | float | tuple | None):
                yield f"{path}({parameter.name}=) defaults to {parameter.default!r}"

    def of_type(self, path, hint):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Annotated:
            yield from self.of_type(path, arguments[0])
        elif origin in (typing.Union, types.UnionType):
            for choice in arguments:
                yield from self.of_type(path, choice)
        elif origin is typing.Literal:
            yield from (f"{path}: {value!r}" for value in arguments)
        elif origin:
            yield f"{path}: {origin.__name__}"
            arguments = arguments[0] if origin is Callable else arguments
            for index, argument in enumerate(a for a in arguments if a is not ...):
                yield from self.of_type(f"{path}<{index}>", argument)
        elif hint in self._names:
            yield f"{path}: {self._names[hint]}"
        elif isinstance(hint, typing.TypeVar):
            yield f"{path}: generic"
        elif isinstance(hint, type) and hint.__module__.partition(".")[0] in ("potluck", "tests"):
            yield from self.of_class(path, hint)
        else:
            yield f"{path}: {getattr(hint, '__name__', hint)}"


PARTS = {"commands": commands, "settings": settings, "python": python}
