"""What `potluck train` makes of its flags, before any node is asked."""

import inspect
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from potluck.cli import jobs as command
from potluck.cli.main import app
from potluck.core.errors import InvalidRequestError
from potluck.core.train_settings import TrainSettings, read_settings
from potluck.train.saved_settings import save_settings


@pytest.fixture
def spec_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.txt").write_text("Soup.")
    specs = []
    monkeypatch.setattr(command, "run_job", lambda spec, **_: specs.append(spec))

    def run(line):
        words = ["train", "--out", "out", *line.split()]
        status = CliRunner().invoke(app, words, catch_exceptions=False).exit_code
        return status or specs.pop()

    return run


def test_every_setting_is_a_flag_and_every_flag_is_in_the_manual():
    assert set(TrainSettings.__struct_fields__) < set(inspect.signature(command.train).parameters)
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    flags = [flag for p in typer.main.get_command(app).commands["train"].params for flag in p.opts]
    assert [flag for flag in flags if flag.startswith("--") and f"`{flag}" not in manual] == []


def test_resuming_keeps_the_earlier_flags_but_for_those_given(spec_of, tmp_path):
    flags = "--steps 9 --lora 4 --four-bit --lora-targets q_proj,v_proj --delta-bits 8"
    first = spec_of(f"org/model --data d.txt {flags} --time-limit 1h30m").settings
    assert first["time_limit"] == 5400 and first["data"] == str(tmp_path / "d.txt")
    save_settings(tmp_path / "out", read_settings(first))
    assert spec_of("--resume").settings == first
    assert spec_of("--resume --epochs 2").settings == first | {"steps": None, "epochs": 2}


@pytest.mark.parametrize(
    "line", ["", "o/m --time-limit soon", "o/m --time-limit -5m", "o/m --lora 0"]
)
def test_wrong_usage(spec_of, line):
    assert spec_of(line) == 2


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("o/m", "Name a file with --data"),
        ("o/m --data no.txt", "There is no file"),
        ("--resume", "no training job to resume"),
        ("o/m --data d.txt --lr nan", "--lr can't be nan"),
        ("o/m --data d.txt --validation 1", "--validation: Expected `float` < 1"),
        ("o/m --data d.txt --four-bit", "Add --lora"),
        ("o/m --data d.txt --lora 1025", "--lora: Expected `int` <= 1024"),  # Serving's limit.
        ("c.json --data d.txt --lora 2", "needs a trained model"),
        ("t.py --data d.txt", "Leave out --data"),
        ("t.py", "Can't read the task file"),
    ],
)
def test_settings_that_cannot_be_right(spec_of, line, said):
    with pytest.raises(InvalidRequestError, match=said):
        spec_of(line)
