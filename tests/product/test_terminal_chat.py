"""`potluck run` on a pseudo-terminal."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from tests.engine.child import run
from tests.product.asking import eventually, load, placements, refusal, succeed
from tests.support.random_models import random_model
from tests.support.terminal import shown
from tests.support.vision import noise, random_projector

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs a pseudo-terminal.")

# Ctrl-C becomes a signal only on a process's controlling terminal.
ON_TERMINAL = """
import os, runpy, signal
os.login_tty(os.dup(0))
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("potluck", run_name="__main__")
"""


class Terminal:
    def __init__(self, node, home, *args):
        import termios

        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        env = {k: v for k, v in node.client_environment().items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", ON_TERMINAL, "run", *map(str, args)],
            env=env | {"TERM": "xterm", "POTLUCK_HOME": str(home), "PROMPT_TOOLKIT_NO_CPR": "1"},
            cwd=home.parent,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        self._seen = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self._seen.extend(data)

    @property
    def screen(self):
        return shown(self._seen.decode(errors="replace"))

    def press(self, keys, until):
        """Waits until the screen's last lines match `until`, and gives what is new on it."""
        start = self.screen.rfind("\n") + 1
        os.write(self._ours, keys.encode())
        eventually(lambda: re.search(rf"{until}\Z", self.screen[start:], re.DOTALL))
        return self.screen[start:]

    def enter(self, keys):
        return self.press(f"{keys}\r", "\n>>>")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._ours)
        print(self.screen)


def test_a_chat_from_its_first_paste_to_the_next_chat(split, tmp_path):
    home = tmp_path / "home"

    def saved():
        assert "Saved" in terminal.enter("/save chat.json")
        return [m["content"] for m in json.loads((tmp_path / "chat.json").read_bytes())["messages"]]

    with Terminal(split.node, home, split.tiny, "--max-tokens", 2, "--seed", 1) as terminal:
        terminal.press("", ">>>")
        assert "2 tokens" in terminal.enter("\x1b[200~one\r\n/bye\r\n  three\x1b[201~")
        terminal.enter('"""\rdef f():\r  """Doc."""\r\r"""')
        assert "Did you mean /retry?" in terminal.enter("/rety")
        assert saved()[::2] == ["one\n/bye\n  three", 'def f():\n  """Doc."""']

        terminal.press("/mo\t", "/model")
        terminal.press(" tin\t", "tiny.gguf")
        terminal.press("\x03", "leaves.\n>>>")
        terminal.press("/set max_\t", "max_tokens")
        assert "seed 1, max_tokens 5" in terminal.enter(" 5")
        terminal.press("\x04", "")
        assert terminal.process.wait(60) == 0 and "Traceback" not in terminal.screen

    assert (home / "history.json").stat().st_mode & 0o777 == 0o600
    with Terminal(split.node, home, split.model, "--temperature", 0) as terminal:
        terminal.press("", ">>>")
        terminal.press("\x1b[A", "/set max_tokens 5")
        terminal.press("\x15\x12rety\r", ">>> /rety")
        terminal.press("\x03", "leaves.\n>>>")
        terminal.enter("/set max_tokens 24")
        answer = terminal.enter("Write hello world in Python, in a Markdown code block.")
        assert "\nprint(" in answer and "```" not in answer
        assert "```" in saved()[-1]
        terminal.enter("/set max_tokens default")
        terminal.press("Tell a very long story.\r", r"story\.\n.*\w.*")
        terminal.press("\x03", "Stopped.\n>>>")
        assert saved()[-2] == "Tell a very long story."
        terminal.press("/bye\r", "")
        assert terminal.process.wait(60) == 0


@pytest.fixture
def seeing(split, tmp_path):
    """A model with a projector, and a short context."""
    random_model(path := tmp_path / "model.gguf", "gemma3", layers=6)
    random_projector(tmp_path / "mmproj.gguf", "gemma3", 64, 0)
    load(split.node, path, split=["a", "b"], context=512)
    yield path
    split.node.http.post("/v1/cluster/unload", json={"model": str(path)}).raise_for_status()
    eventually(lambda: all(each["model"] != str(path) for each in placements(split.node)))


def test_pictures_reach_the_model_and_a_long_chat_goes_on(split, seeing, tmp_path):
    def prompt_tokens():
        return list(map(int, re.findall(rf"{seeing}, (\d+) tokens in", split.node.log())))

    noise(48, 48).save(png := tmp_path / "a.png")
    noise(48, 48, seed=1).save(jpeg := tmp_path / "b.jpg")
    flags = ("--max-tokens", 1, "--seed", 1, "--image", png)
    both = succeed(split.node, "run", seeing, "Hi", *flags, "--image", jpeg)["usage"]
    with Terminal(split.node, tmp_path / "home", seeing, *flags) as terminal:
        terminal.press("", ">>>")
        for line in ("Hi", "/clear", "/image a.png", "/image b.jpg", "Hi", *["x" * 150] * 4):
            assert "Error" not in terminal.enter(line)
    eventually(lambda: len(prompt_tokens()) == 7)
    _, one, two, *later = prompt_tokens()
    assert one < two == both["prompt_tokens"] < later[0]
    assert later != sorted(later)  # Old turns were dropped.


def test_a_file_that_is_no_picture_is_refused_before_a_model_is_looked_for(split):
    words = refusal(split.node, "run", "nobody/nothing", "Hi", "--image", __file__)
    assert f"{__file__}: A picture isn't PNG" in words


def test_other_commands_import_neither_the_prompt_nor_markdown():
    loaded = run("import potluck.cli.main; result = list(sys.modules)")
    assert {"prompt_toolkit", "PIL", "rich.markdown"}.isdisjoint(loaded)
