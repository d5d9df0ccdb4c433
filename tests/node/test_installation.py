"""What a user is told to do about a missing extra or an unused GPU."""

import shlex
import sys

import pytest

from potluck.client import connection
from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.engine import installation
from potluck.install.gpus import Gpus


@pytest.mark.skipif(sys.platform == "win32", reason="Reads a POSIX shell's command.")
def test_pip_is_given_the_extras_packages_and_never_our_name():
    words = shlex.split(installation.adding_the_extra().splitlines()[-1])
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    names = {word.partition(">=")[0] for word in words[4:]}
    assert {"torch", "transformers", "peft"} <= names
    assert not any(name.startswith(("potluck", "pytest", "numpy")) for name in names)


@pytest.mark.parametrize(
    ("packaging", "extra", "gpu"),
    [
        ("", "pip install", "engine install"),
        ("nix", "services.potluck.training", "services.potluck.acceleration"),
        ("container", "EXTRAS=train", "variant"),
    ],
)
def test_the_step_suits_the_installation(tmp_path, monkeypatch, packaging, extra, gpu):
    monkeypatch.setenv("POTLUCK_PACKAGING", packaging)
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(connection, "find", lambda: None)
    with pytest.raises(InvalidRequestError, match=extra):
        connection.running_or_background(
            JobSpec(kind="train", name="x", out=str(tmp_path / "out"), settings={})
        )
    assert not list(tmp_path.iterdir())  # No node was started only to refuse.

    advice = Gpus("AMD").advice(built=["CPU"], working=[])
    assert gpu in advice and ("engine install" in advice) == (not packaging)
