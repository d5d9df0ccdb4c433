"""Jobs on a lone machine, as when they are started from a terminal while no node runs."""

import json
import signal
import subprocess
import sys
from ipaddress import ip_address

import msgspec
import psutil
import pytest

from potluck import Client
from potluck.node import launch
from potluck.node.home import Home
from tests.jobhost.rig import SAMPLE_JOBS_ENV, all_end, counting, run, sample_job, until
from tests.support.nodes import POTLUCK, Nodes, cap_with, without_settings
from tests.support.random_models import random_model

# As `potluck train` does, but for any job.
COMMAND = """
import signal, sys, msgspec
from potluck.cli.jobs import run_job
from potluck.core.jobs import JobSpec
signal.signal(signal.SIGINT, signal.default_int_handler)
run_job(msgspec.json.decode(sys.argv[1], type=JobSpec), as_json=True, detach=False)
"""

SCRIPT = """
import sys, time, msgspec, potluck
with potluck.connect() as client:
    id = client.submit(msgspec.json.decode(sys.argv[1], type=potluck.JobSpec)).id
    while not client.job(id).status.step:
        time.sleep(0.1)
"""


class Terminal:
    """Runs commands as a user does, in a home where no node has been started."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.home = Home.at(nodes.root / "a" / "home")
        own = {"POTLUCK_HOME": str(self.home.path), "POTLUCK_CACHE": str(nodes.cache)}
        inherited = without_settings()
        self.env = inherited | SAMPLE_JOBS_ENV | own | {"POTLUCK_PORT": "0", "POTLUCK_THREADS": "1"}

    def start(self, spec, program=COMMAND):
        argv = [sys.executable, "-c", program, msgspec.json.encode(spec).decode()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, env=self.env, text=True, **pipes)

    def potluck(self, *words):
        return subprocess.run([*POTLUCK, *words], env=self.env, capture_output=True, text=True)

    def counting(self):
        """The running job's id, its processes' ids, and its node."""
        until(lambda: (url := self.home.url.read()) and Client(url).is_up())
        with Client(self.home.url.read()) as client:
            (id,) = until(lambda: [view.id for view in client.jobs() if not view.ended])
            pids = counting(client, id)
        return id, pids, psutil.Process(pids[0]).parent()


@pytest.fixture
def terminal(tmp_path):
    with Nodes(tmp_path / "nodes") as nodes:
        terminal = Terminal(nodes)
        yield terminal
        launch.stop_background_node(terminal.home)


def test_it_outlives_its_command_and_passes_to_potluck_up(terminal, tmp_path):
    command = terminal.start(sample_job("count", tmp_path / "out"))
    id, pids, node = terminal.counting()
    assert all(ip_address(each.laddr.ip).is_loopback for each in node.net_connections())
    assert any(line.startswith("counting  ") for line in command.stderr)
    command.send_signal(signal.SIGINT)
    assert f"`potluck jobs watch {id}`" in command.communicate()[1]

    attached = terminal.start(sample_job("count", tmp_path / "out", resume=True))
    line = next(line for line in attached.stderr if line.startswith("counting"))
    assert "loss 0." in line and line.endswith("1,234 tokens/s, 0:01:01 left\n")
    assert terminal.counting()[:2] == (id, pids)

    up = terminal.nodes.start("a", env=SAMPLE_JOBS_ENV)
    terminal.nodes.wait_ready()
    all_end([node.pid, *pids])
    place = int((tmp_path / "out" / "place").read_text())
    (tmp_path / "out" / "enough").touch()
    assert json.loads(attached.communicate()[0])["start"] == place
    assert attached.returncode == 0 and "Taking over" in up.log()


def test_after_a_kill_resume_takes_new_settings_and_the_node_ends_when_idle(terminal, tmp_path):
    command = terminal.start(sample_job("count", tmp_path / "out"))
    id, pids, node = terminal.counting()
    command.kill()
    node.kill()
    command.communicate()
    all_end(pids)
    assert f"{id}   paused" in terminal.potluck("jobs").stdout

    command = terminal.start(sample_job("count", tmp_path / "out", resume=True, steps=2))
    assert json.loads(command.communicate()[0]) == {"start": 0, "final_loss": None, "nodes": []}
    until(lambda: not launch.has_background_node(terminal.home))
    old, new = json.loads(terminal.potluck("jobs", "--json").stdout)["jobs"]
    assert (old["state"], new["state"]) == ("cancelled", "done")
    assert "Done. The result is in" in terminal.potluck("jobs", "watch", new["id"]).stdout
    assert "There is no job 'none'" in terminal.potluck("jobs", "cancel", "none").stderr


def test_it_outlives_a_node_that_ends_with_its_program(terminal, tmp_path):
    program = terminal.start(sample_job("count", tmp_path / "out"), SCRIPT)
    assert "goes on in the background" in program.communicate()[1]
    place = int((tmp_path / "out" / "place").read_text())
    with Client(terminal.home.url.read()) as client:
        until(lambda: f"from {place}" in client.jobs()[0].status.notes)


def test_an_idle_model_that_a_request_loaded_makes_room(terminal, tmp_path):
    node = terminal.nodes.start("a", memory=cap_with(400), env=SAMPLE_JOBS_ENV)
    random_model(model := tmp_path / "tiny.gguf", layers=2, context=512)
    terminal.nodes.wait_ready()
    with Client(node.url) as client:
        client.prepare(model)
        assert run(client, sample_job("take_all", tmp_path / "out", ram=400 << 20)) == {}
        assert not client.status().placements
