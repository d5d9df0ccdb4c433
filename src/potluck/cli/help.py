"""How commands show their help, and the examples that end it."""

import re
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Each example fits a line of an 80-column terminal.
_EXAMPLES = {
    "potluck": ["potluck demo", "potluck up", f"potluck run {_MODEL}"],
    "up": ["potluck up", "potluck up --name attic --memory 12G --peer 192.168.1.20:8374"],
    "invite": ["potluck invite", "potluck invite --rotate --without old-laptop"],
    "run": [
        f'potluck run {_MODEL} "Why is the sky blue?"',
        'cat notes.txt | potluck run ./model.gguf "Summarise this." --temperature 0',
    ],
    "load": [
        f"potluck load {_MODEL}",
        "potluck load ./model.gguf --split laptop,desktop --context 8192",
    ],
    "unload": [f"potluck unload {_MODEL}"],
    "status": ["potluck status", "potluck status --watch"],
    "plan": [
        "potluck plan Qwen/Qwen3-32B:Q4_K_M",
        "potluck plan Qwen/Qwen3-32B:Q4_K_M --cluster examples/clusters/home.toml",
        "potluck plan Qwen/Qwen3-32B:Q4_K_M --add examples/clusters/purchase.toml",
    ],
    "pause": ["potluck pause", "potluck pause gaming --device CUDA0 --for 3h"],
    "resume": ["potluck resume gaming"],
    "pull": [f"potluck pull {_MODEL}:Q4_K_M"],
    "models": ["potluck models --json"],
    "alias": [
        'potluck alias tutor smollm2-360m-instruct --system "Explain simply."',
        "potluck alias coder --file Modelfile",
        "potluck alias tutor --remove",
    ],
    "rm": [f"potluck rm {_MODEL}", f"potluck rm {_MODEL} --node laptop"],
    "prune": ["potluck prune --dry-run", "potluck prune --last-copies"],
    "config": ["potluck config", "potluck config attic memory 8G", "potluck config name --unset"],
    "logs": ["potluck logs", "potluck logs attic --follow"],
    "export": [
        "potluck export ./tuned tuned.gguf",
        "potluck export ./tuned:Q4_K_M tuned.gguf --overwrite",
    ],
    "bench": [f"potluck bench {_MODEL} --trace trace.json"],
    "service": ["potluck service install --memory 12G", "potluck service status"],
    "service install": [
        "potluck service install --name attic --memory 12G",
        "potluck service install --system --drain 120 --print",
    ],
    "service uninstall": ["potluck service uninstall"],
    "service status": ["potluck service status --system"],
    "evolve": [
        "potluck evolve examples/evolve_cartpole.py --out cartpole",
        "potluck evolve task.py --out run --generations 500 --resume",
    ],
    "jobs": ["potluck jobs", "potluck jobs watch 3fa9c21e", "potluck jobs cancel 3fa9c21e"],
    "jobs watch": ["potluck jobs watch 3fa9c21e --json"],
    "jobs cancel": ["potluck jobs cancel 3fa9c21e"],
    "train": [
        "potluck train Qwen/Qwen3-0.6B --data chats.jsonl --out tuned --lora 8",
        "potluck train Qwen/Qwen3-0.6B --data faq.xlsx --columns prompt=ask --preview",
        "potluck train config.json --data book.txt --out new --time-limit 8h",
        "potluck train --out tuned --resume",
    ],
    "engine": ["potluck engine", "potluck engine install"],
    "engine install": ["potluck engine install vulkan", "potluck engine install cpu --compile"],
    "doctor": ["potluck doctor", "potluck doctor --report"],
    "demo": ['potluck demo "What should I bring to a potluck?"'],
    "completion": [
        "potluck completion bash >> ~/.bashrc",
        "potluck completion fish > ~/.config/fish/completions/potluck.fish",
    ],
}


class _Command(TyperCommand):
    """A command whose help shows its switches without a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """For an unknown flag, such as --learning-rate, it suggests one that is described so."""
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            words = " ".join(re.findall("[a-z]+", getattr(error, "option_name", "")))
            options = (each for each in self.get_params(ctx) if isinstance(each, TyperOption))
            described = [each.opts[0] for each in options if words in (each.help or "").lower()]
            if " " in words and described:
                vars(error)["possibilities"] = {*described, *(vars(error)["possibilities"] or ())}
            raise

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _show_switches_bare(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    """The same for a group of commands. It also words their usage errors plainly."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _show_switches_bare(self.get_params(ctx))
        super().format_help(ctx, formatter)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # Pydantic adds this.
            raise


def command_group(name: str, *commands: Callable[..., None], **options: Any) -> typer.Typer:
    """`potluck` itself, or a group below it. `options` are those of `typer.Typer`."""
    group = typer.Typer(name=name, cls=_Group, epilog=_epilog(name), **options)
    for command in commands:
        path = f"{name} {command.__name__}".removeprefix("potluck ")
        # `service install` leaves the flags that it doesn't know for `up` to parse.
        lenient = path == "service install"
        settings = {"allow_extra_args": lenient, "ignore_unknown_options": lenient}
        group.command(cls=_Command, epilog=_epilog(path), context_settings=settings)(command)
    return group


def _show_switches_bare(parameters: list[Any]) -> None:
    """Typer's help puts <bool> after each switch, as if it took a value."""
    for option in parameters:
        if isinstance(option, TyperOption) and option.is_flag:
            option.metavar = ""


def _epilog(command: str) -> str:
    lines = _EXAMPLES[command]
    return "\n\n".join(["Examples:" if len(lines) > 1 else "Example:", "\n".join(lines)])
