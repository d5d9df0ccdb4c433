"""The commands as a terminal, a pipe, a shell and a log collector see them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import potluck
from potluck.core.units import printable
from tests.product.asking import endless, eventually, load, refusal, succeed
from tests.support.nodes import POTLUCK
from tests.support.random_models import CHAT_TEMPLATE, random_model

posix = pytest.mark.skipif(sys.platform == "win32", reason="Needs a pseudo-terminal and signals.")


@contextlib.contextmanager
def watching(node, *flags, size=None):
    """Runs `status --watch` into a pipe, or on a terminal of `size`."""
    ours, theirs = os.openpty() if size else os.pipe()
    if size:
        import termios

        termios.tcsetwinsize(theirs, size)
    env = {k: v for k, v in node.client_environment().items() if k not in ("COLUMNS", "LINES")}
    process = subprocess.Popen(
        [*POTLUCK, "status", "--watch", *flags],
        env=env | {"TERM": "xterm"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)
    seen = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(ours, 1 << 16):
                seen.extend(data)

    def shows(*words):
        """From now on."""
        start = len(seen)
        eventually(lambda: all(word.encode() in seen[start:] for word in words), timeout_s=90)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        yield SimpleNamespace(shows=shows, seen=seen)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(ours)
        print(seen[-3000:].decode(errors="replace"))


@posix
def test_watch_follows_a_loss_and_outlives_its_nodes_restart(nodes, tiny):
    a, b = (nodes.start(name) for name in "ab")
    nodes.wait_ready()
    load(a, tiny, split=["a", "b"], context=32768, speculate=False)
    with watching(a) as pipe, watching(a, size=(20, 44)) as screen:
        pipe.shows("2 nodes", "╭─► a cpu", "│   b cpu")
        with endless(a, tiny):
            pipe.shows("1 request", "A round trip takes")
        screen.shows("tiny.gguf: ready", "╭─► ")
        b.kill()
        pipe.shows("1 node,", "b left.", "layers 0-5")
        assert "b, which held layers" in a.cli("status").stdout.partition("In the last hour")[2]
        a.kill()
        pipe.shows("Still trying")
        a.restart()
        pipe.shows("seen from a")
        screen.shows("seen from a")
    assert b"\x1b" not in pipe.seen and b"Traceback" not in pipe.seen + screen.seen
    assert screen.seen.rindex(b"\x1b[?1049l") > screen.seen.rindex(b"seen from")  # Screen restored.


@posix
def test_watch_gives_json_lines_and_ends_quietly_with_its_reader(split):
    command = [*POTLUCK, "status", "--watch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=split.node.client_environment(), **pipes) as process:
        assert json.loads(process.stdout.readline())["node"] == "a"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_errors_are_json_for_a_script_and_text_for_its_reader(split):
    for args, status, code, words in (
        (("unload", "nobody/nothing"), 1, "model_not_found", "nobody/nothing"),
        (("load", split.tiny, "--context", "lots"), 2, "invalid_request", "--context"),
    ):
        result = split.node.cli(*args, "--json")
        error = json.loads(result.stdout)["error"]
        assert (result.returncode, error["code"]) == (status, code)
        assert words in error["message"] and words in result.stderr


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="Needs bash 4.4.")
def test_bash_completes_commands_and_models(split, tmp_path):
    (tmp_path / "potluck").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m potluck "$@"\n')
    (tmp_path / "potluck").chmod(0o755)
    script = """
        eval "$(potluck completion bash)"
        tab() { COMP_WORDS=(potluck "$@") COMP_CWORD=$#; _potluck_completion potluck; }
        tab sta; echo "${COMPREPLY[@]}"
        tab unload ""; echo "${COMPREPLY[@]}"
    """
    env = split.node.client_environment()
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    command, models = done.stdout.splitlines()
    assert command == "status" and {split.model, split.tiny} <= set(models.split())


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["ps"], "potluck status"),
        (["up", "--memory", "lots"], "not a size"),
        (["plan", "a/b", "--kv-cache", "q5"], "'--kv-cache': 'q5' is not one of"),
    ],
)
def test_wrong_usage_says_what_to_type_instead(split, args, words):
    assert words in refusal(split.node, *args, status=2)


def test_up_names_its_dashboard(split):
    assert f"Dashboard: {split.node.url}/\n" in split.node.log()


def test_reasoning_stays_off_standard_output_and_logs_can_be_json(nodes, tmp_path):
    path = tmp_path / "thinker.gguf"
    # It begins in thought, and random weights never leave it.
    random_model(path, template=CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    node = nodes.start("a", env={"POTLUCK_API_KEY": "sesame"}, flags=["--log-format", "json"])
    eventually(lambda: "is up" in node.log(), timeout_s=120)
    options = ("run", path, "Hi", "--seed", 1, "--max-tokens", 16)
    thought = succeed(node, *options)["reasoning"]
    result = node.cli(*options)
    assert (
        result.stdout == "" and thought.split() and printable(thought).split()[0] in result.stderr
    )
    with potluck.Client(node.url, "wrong") as client, pytest.raises(potluck.AuthenticationError):
        client.status()

    node.stop()
    entries = [json.loads(line) for line in node.log().splitlines()]
    assert all({"time", "level", "logger", "message"} <= entry.keys() for entry in entries)
    assert f"{node.url}/" in [entry.get("dashboard") for entry in entries]
    assert "/v1/chat/completions" in [entry.get("path") for entry in entries]
