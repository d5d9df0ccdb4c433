import contextlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json
from potluck.cli.output import note, print_json, say, show_answer, summary
from potluck.cli.placements import show_placements
from potluck.client.client import Client
from potluck.client.options import ChatOptions
from potluck.core.errors import UnavailableError
from potluck.core.units import format_size, parse_size
from potluck.node.home import Home

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_NAMES = ("desktop", "laptop", "server")
_LINKS = len(_NAMES) * (len(_NAMES) - 1)
_CAP = "260M"
_START_S = 300


def demo(
    prompt: Annotated[
        str, typer.Argument(help="What to ask.")
    ] = "Explain in three sentences what a potluck dinner is.",
    json: Json = False,
) -> None:
    """Start three small nodes on this machine, split a model over them, and ask it something."""
    note(f"Starting three nodes on loopback, each capped at {format_size(parse_size(_CAP))}.")
    with _cluster(Home.default().path / "demo") as client:
        # The same order every time, so that each node already has its layers.
        with progress.shown() as show:
            (placement,) = client.load(MODEL, split=_NAMES, on_progress=show)
        options = ChatOptions(temperature=0, max_tokens=200)
        if json:
            answer = client.chat(MODEL, prompt, **options)
            print_json(
                {"placement": placement, "text": answer.text, "tokens_per_s": answer.tokens_per_s}
            )
            return
        weights = format_size(max(model.total_bytes for model in client.models()))
        say(f"\nThe weights alone take {weights}, so no node could hold them.")
        show_placements([placement])
        say(f"\n>>> {prompt}", "bold")
        answer = show_answer(lambda _: client.stream(MODEL, prompt, **options))
        say(f"\n{summary(answer)}", "bold")


@contextlib.contextmanager
def _cluster(folder: Path) -> Iterator[Client]:
    """The nodes keep their homes, so that a second demo downloads nothing."""
    secret = secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Home.at(folder).claim())

        def start(name: str, *flags: str) -> tuple[subprocess.Popen[bytes], Home]:
            home = Home.at(folder / name)
            return stack.enter_context(_node(name, home, secret, flags)), home

        client = _wait(*start(_NAMES[0]))
        peer = ("--peer", client.status().addresses[0])
        for node in [start(name, *peer) for name in _NAMES[1:]]:
            _wait(*node)
        deadline = time.monotonic() + 30
        while len(client.status().links) < _LINKS and time.monotonic() < deadline:
            time.sleep(0.1)
        yield client


@contextlib.contextmanager
def _node(
    name: str, home: Home, secret: str, flags: tuple[str, ...]
) -> Iterator[subprocess.Popen[bytes]]:
    home.path.mkdir(parents=True, exist_ok=True)
    home.url.path.unlink(missing_ok=True)
    (home.path / "members.json").unlink(missing_ok=True)  # Their ports were the last demo's.
    own = {k: v for k, v in os.environ.items() if k == "POTLUCK_CACHE" or "POTLUCK_" not in k}
    command = [sys.executable, "-P", "-m", "potluck", "up", "--name", name, "--memory", _CAP]
    command += ["--port", "0", "--mesh-port", "0", "--bind", "127.0.0.1", "--no-discovery"]
    command += ["--no-standby", "--no-restore", "--drain", "0"]
    with (home.path / "log.txt").open("wb") as log:
        process = subprocess.Popen(
            [*command, "--device", "cpu", "--until-input-closes", *flags],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=own | {"POTLUCK_HOME": str(home.path), "POTLUCK_SECRET": secret},
        )
    with process:  # Closes its input and waits. If the demo is killed, the system closes it.
        yield process


def _wait(process: subprocess.Popen[bytes], home: Home) -> Client:
    deadline = time.monotonic() + _START_S
    while (url := home.url.read()) is None:
        if process.poll() is not None or time.monotonic() > deadline:
            log = (home.path / "log.txt").read_text("utf-8", errors="replace").strip()
            raise UnavailableError(f"The demo's node {home.path.name} didn't start:\n{log}")
        time.sleep(0.1)
    return Client(url, api_key="")
