"""`potluck demo`: three nodes on loopback that share one model."""

import contextlib
import os
import secrets
import subprocess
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
from potluck.client.connection import wait_until_up
from potluck.client.options import ChatOptions
from potluck.core.errors import UnavailableError
from potluck.core.units import format_size, parse_size
from potluck.node.home import Home
from potluck.node.launch import spawn_node

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PROMPT = "Explain in three sentences what a potluck dinner is."
_NAMES = ("desktop", "laptop", "server")
_LINKS = len(_NAMES) * (len(_NAMES) - 1)
_CAP = "580M"  # After a node's own processes, less than the weights, so that the model is split.
_START_S = 300  # A first start measures the CPU.
_LINKED_S = 30
_SETTINGS = {"MEMORY": _CAP, "DEVICE": "cpu", "PORT": "0", "MESH_PORT": "0", "BIND": "127.0.0.1"}
_SETTINGS |= {"NO_DISCOVERY": "1", "NO_STANDBY": "1", "NO_RESTORE": "1", "DRAIN": "0"}


def demo(
    prompt: Annotated[str, typer.Argument(help="What to ask.")] = _PROMPT, json: Json = False
) -> None:
    """Start three small nodes on this machine, split a model over them, and ask it something."""
    note(f"Starting three nodes on loopback, each capped at {format_size(parse_size(_CAP))}.")
    with _cluster(Home.default().path / "demo") as client:
        # The order is the same every time, so that each node already has its layers.
        with progress.shown() as show:
            (placement,) = client.load(MODEL, split=_NAMES, on_progress=show)
        options = ChatOptions(temperature=0, max_tokens=200)
        if json:
            answer = client.chat(MODEL, prompt, **options)
            report = {"text": answer.text, "tokens_per_s": answer.tokens_per_s}
            print_json({"placement": placement, **report})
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

        def start(name: str, peer: str = "") -> tuple[subprocess.Popen[bytes], Home]:
            home = Home.at(folder / name)
            process = _spawn(home, {"NAME": name, "SECRET": secret, "PEER": peer})
            return stack.enter_context(process), home  # Leaving closes its input, and waits.

        client = _client_of(*start(_NAMES[0]))
        peer = client.status().addresses[0]
        for node in [start(name, peer) for name in _NAMES[1:]]:
            _client_of(*node).close()
        deadline = time.monotonic() + _LINKED_S
        while len(client.status().links) < _LINKS and time.monotonic() < deadline:
            time.sleep(0.1)
        yield client


def _spawn(home: Home, settings: dict[str, str]) -> subprocess.Popen[bytes]:
    home.url.path.unlink(missing_ok=True)
    (home.path / "members.json").unlink(missing_ok=True)  # Their ports were the last demo's.
    inherited = {k: v for k, v in os.environ.items() if k == "POTLUCK_CACHE" or "POTLUCK_" not in k}
    own = {f"POTLUCK_{k}": v for k, v in (_SETTINGS | settings | {"HOME": str(home.path)}).items()}
    own["POTLUCK_NO_SCAN"] = "1"  # The demo shows only its own model.
    return spawn_node("up", home.path / "log.txt", inherited | own)


def _client_of(process: subprocess.Popen[bytes], home: Home) -> Client:
    if client := wait_until_up(process, home, api_key="", timeout_s=_START_S):
        return client
    log = (home.path / "log.txt").read_text("utf-8", errors="replace").strip()
    raise UnavailableError(f"The demo's node {home.path.name} didn't start:\n{log}")
