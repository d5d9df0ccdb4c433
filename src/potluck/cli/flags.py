"""Command-line flags that are made from the options that a struct declares."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from potluck.cli.arguments import refuse_blank_model, stored_models
from potluck.core.errors import InvalidRequestError
from potluck.core.options import Option
from potluck.core.units import parse_duration

Command = Callable[..., None]


def with_flags(
    options: Sequence[Option], *, fill_defaults: bool = False
) -> Callable[[Command], Command]:
    """Gives a command a flag for each option. Its help lists them before keyword-only parameters.

    The command's `**` parameter receives only the flags that the user gave, so that variables,
    config.toml or a resumed job can supply the rest. `fill_defaults` passes the defaults too.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        first = [each for each in own.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        last = [each for each in own.values() if each.kind is each.KEYWORD_ONLY]
        flags = [_parameter(option, fill_defaults=fill_defaults) for option in options]

        @functools.wraps(command)
        def call(**values: Any) -> None:
            command(**given_flags(values) | {k: v for k, v in values.items() if k in own})

        vars(call)["__signature__"] = inspect.Signature([*first, *flags, *last])  # Typer reads it.
        return call

    return decorate


def given_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Typer gives None, or an empty tuple, for a flag that was left out.

    A name that is a keyword in Python, as `yield_`, loses its underscore.
    """
    return {name.rstrip("_"): value for name, value in values.items() if value not in (None, ())}


def _parameter(option: Option, *, fill_defaults: bool) -> inspect.Parameter:
    flag, kind = option.flag, option.kind
    if option.is_tuple:
        kind = list[str] if flag.repeatable else str
    default = f" Default: {option.default_text}." if option.default_text else ""
    info = typer.Option(
        option.command_flag,
        help=option.description + default,
        metavar=option.metavar,
        rich_help_panel=flag.group,
        show_default=False,
        case_sensitive=False,
        min=option.bounds.ge,
        parser=_seconds if option.metavar == "TIME" else None,
    )
    if flag.word:
        kind, info.min, info.parser = str, None, functools.partial(_number_or_word, option)
    if option.default is True:
        info.callback = _switch_off
    elif option.metavar == "MODEL|none":
        info.callback, info.autocompletion = refuse_blank_model, stored_models
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default if fill_defaults and kind is not bool else None,
        annotation=Annotated[kind | None, info],
    )


def _switch_off(given: bool | None) -> bool | None:
    return False if given else None


def _number_or_word(option: Option, text: str) -> int | str:
    least, word = option.bounds.ge or 0, option.flag.word
    with contextlib.suppress(ValueError):
        if int(text) >= least:
            return int(text)
    if text.lower() != word:
        raise typer.BadParameter(f"Give a whole number of at least {least}, or {word}.")
    return text.lower()


def _seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except InvalidRequestError:
        raise typer.BadParameter("Write a time such as 45s, 10m, 8h or 1h30m.") from None
