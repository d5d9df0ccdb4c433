import logging
import os
import time

import pytest
from typer.testing import CliRunner

from potluck.cli.main import app
from potluck.cli.status import upgrade_advice
from potluck.core.administration import MAX_LOG_LINES
from potluck.core.errors import ForbiddenError, InvalidRequestError
from potluck.core.views import NodeView
from potluck.node.configuration import Configuration
from potluck.node.home import Home
from potluck.node.logs import RecentLog
from potluck.node.settings import SETTINGS


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("POTLUCK_")]:
        monkeypatch.delenv(name)
    return Home.at(tmp_path)


def start(home, **flags):
    configuration = Configuration(home, flags)
    settings = configuration.load()
    configuration.remember_flags()
    return settings


def test_the_name_and_the_caps_are_remembered_until_they_are_forgotten(home):
    kept = {"name": "gaming", "memory": "6G", "disk": "9G", "cache_disk": "0", "threads": 3}
    start(home, **kept, allow_code=True, port=1)
    again = start(home, memory="7G")
    assert {key: getattr(again, key) for key in kept} == kept | {"memory": "7G"}
    assert not again.allow_code and again.port == 8373
    Configuration(home).change("Memory", None, owner=True)
    assert (start(home).memory, start(home).name) == (None, "gaming")


def test_a_later_edit_or_variable_beats_what_is_remembered(home, monkeypatch):
    home.config.write_text('memory = "2G"')
    start(home, memory="6G", name="gaming")
    home.config.write_text('memory = "2G"\ndrain = 1')
    assert start(home).memory == "6G"
    home.config.write_text('memory = "3G"')
    monkeypatch.setenv("POTLUCK_NAME", "once")
    assert (start(home).memory, start(home).name) == ("3G", "once")
    monkeypatch.delenv("POTLUCK_NAME")
    assert start(home).name == "gaming"


def test_a_services_flags_count_from_when_it_was_installed(home, monkeypatch):
    start(home, memory="6G", name="gaming")
    flags = {"memory": "12G", "allow_code": True}
    monkeypatch.setenv("POTLUCK_SERVICE", str(time.time_ns()))
    assert (start(home, **flags).memory, start(home, **flags).name) == ("12G", "gaming")
    Configuration(home, flags).change("memory", "4G", owner=False)
    Configuration(home, flags).change("allow-code", "off", owner=True)
    assert (start(home, **flags).memory, start(home, **flags).allow_code) == ("4G", False)
    monkeypatch.setenv("POTLUCK_SERVICE", str(time.time_ns()))
    assert start(home, **flags).memory == "12G"


@pytest.mark.parametrize(
    ("key", "low", "cap", "high"),
    [
        ("memory", "1G", "2G", "2049M"),
        ("disk", "1G", "2G", "1T"),
        ("cache_disk", "0", "2G", "3G"),
        ("threads", 1, 2, 3),
    ],
)
@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_others_move_a_cap_only_beneath_the_owners(home, monkeypatch, source, key, low, cap, high):
    change = Configuration(home).change
    change(key, high, owner=False)
    if source == "file":
        home.config.write_text(f"{key} = {cap!r}")
    elif source == "variable":
        monkeypatch.setenv(f"POTLUCK_{key.upper()}", str(cap))
    assert getattr(start(home, **({key: cap} if source == "flag" else {})), key) == cap
    for value, result in ((low, low), (cap, cap), (low, low), (None, cap)):
        assert getattr(change(key, value, owner=False), key) == result
    with pytest.raises(ForbiddenError, match=f"capped .* at {cap}"):
        change(key, high, owner=False)
    assert getattr(change(key, high, owner=True), key) == high
    with pytest.raises(ForbiddenError):
        change(key, None, owner=False)


def test_others_change_nothing_else_and_nobody_is_shown_a_secret(home):
    configuration = Configuration(home)
    for key in SETTINGS.keys() - {"name", "memory", "disk", "cache-disk", "threads", "join"}:
        for value in ("1", None):
            with pytest.raises(ForbiddenError, match="only on that machine"):
                configuration.change(key, value, owner=False)
    configuration.change("api-key", "sesame", owner=True)
    configuration.change("model-dir", str(home.path), owner=True)
    assert "sesame" not in repr(configuration.views(None, owner=True))
    assert configuration.views(None, owner=True)["model-dir"].value == (str(home.path),)
    assert configuration.views(None, owner=False)["model-dir"].value is None
    assert os.name != "posix" or (home.path / "settings.json").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("memroy", "1G", "Did you mean memory"),
        ("memory", "6", "needs a unit"),
        ("threads", "0", "wrong value for threads"),
        ("name", "a,b", "can't name a node"),
        ("host", "0.0.0.0", "needs a key"),
        ("model-dir", "models", "full path"),
        ("join", "code", "--join"),
    ],
)
def test_a_wrong_change_is_named_and_not_saved(home, key, value, message):
    with pytest.raises(InvalidRequestError, match=message):
        Configuration(home).change(key, value, owner=True)
    assert not list(home.path.iterdir())


def test_a_remembered_setting_that_has_gone_wrong_is_named_and_can_be_forgotten(home):
    (key := home.path / "key").write_text("sesame")
    Configuration(home).change("api-key-file", str(key), owner=True)
    key.unlink()
    with pytest.raises(InvalidRequestError, match=r"Remembered: api-key-file\. .*--unset"):
        start(home)
    words, env = ["config", "api-key-file", "--unset"], {"POTLUCK_HOME": str(home.path)}
    CliRunner().invoke(app, words, env=env, catch_exceptions=False)
    assert start(home).api_key is None


def test_a_damaged_file_is_kept_and_the_node_starts(home, caplog):
    (home.path / "settings.json").write_text("{")
    assert start(home, name="a").name == start(home).name == "a"
    assert (home.path / "settings.json.damaged").exists() and "can't be read" in caplog.text


def test_status_names_the_members_to_upgrade():
    versions = {"a": "0.9.0", "b": "0.10.0", "c": "0.10.0"}
    nodes = [NodeView(name, name, (), version=version) for name, version in versions.items()]
    assert upgrade_advice(nodes) == "Upgrade a to Potluck 0.10.0, which b runs."
    assert upgrade_advice(nodes[1:]) is None


def test_the_log_is_bounded_and_says_when_lines_were_lost():
    log = RecentLog()
    for number in range(MAX_LOG_LINES + 5):
        log.handle(logging.makeLogRecord({"msg": f"{number}\x1b\udc80", "levelname": "INFO"}))
    log.handle(logging.makeLogRecord({"msg": "x" * 10**6, "levelname": "INFO"}))
    lines, skipped = log.read(0, MAX_LOG_LINES)
    assert skipped and lines[0].text == "6?" and len(lines[-1].text) < 5000
    assert log.read(lines[-3].at_us, 100) == (lines[-2:], False)
