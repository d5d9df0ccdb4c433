"""Potluck and DDP as trainers, each with one core on each of two hosts."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.rig import machine, prose
from bench.rig.ours import TIMEOUT_S, cluster
from tests.support.nodes import pinned

OUT = "out"

_MTU = 1500  # As at home, so that headers and TCP's slow start cost what they would there.
_RENDEZVOUS_PORT = 29500
_POLL_S = 1.0


@contextmanager
def two_hosts():
    with machine.network(2) as network:
        for host in network.hosts:
            host.ip(f"link set eth0 mtu {_MTU}")
        yield network


def wire_bytes(network):
    """The size of all the Ethernet frames that the hosts have sent so far."""
    tables = (host.call(Path("/proc/thread-self/net/dev").read_text) for host in network.hosts)
    return sum(int(table.split("eth0:")[1].split()[8]) for table in tables)


@contextmanager
def submitter(hosts=(None, None)):
    """The first of two nodes. Without hosts they are on loopback."""
    places = zip("ab", hosts, machine.two_cores(), strict=True)
    with cluster({name: {"host": host, "cores": [core]} for name, host, core in places}) as ours:
        yield ours.nodes[0]


def train(node, folder, flags):
    """The job's result. Its model is left in `folder / OUT`."""
    words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items() if key != "model"]
    words += ["--out", folder / OUT, "--overwrite", "--json"]
    done = node.cli("train", flags["model"], *words, timeout=TIMEOUT_S)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def train_ours(node, folder, flags):
    """Has both nodes learn the prose."""
    result = train(node, folder, flags)
    assert result["tokens"] == 2 * flags["steps"] * prose.BATCH_ROWS * prose.LENGTH, result
    return {key: result[key] for key in ("validation_loss", "tokens", "tokens_per_s", "rounds")}


def train_ddp(hosts, folder, **settings):
    """The first rank's result. On one host it is the same loop without DDP."""
    argv = [sys.executable, "-m", "bench.rig.ddp", str(folder), json.dumps(settings)]
    env = os.environ | {
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": str(_RENDEZVOUS_PORT),
        "WORLD_SIZE": str(len(hosts)),
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    with ExitStack() as stack:
        ranks = []
        for rank, (host, core) in enumerate(zip(hosts, machine.two_cores(), strict=False)):
            command, own = host.wrap(pinned(argv, [core])), env | {"RANK": str(rank)}
            process = subprocess.Popen(command, env=own, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        while (statuses := {process.poll() for process in ranks}) != {0}:
            assert not any(statuses), f"DDP failed with {statuses}."
            time.sleep(_POLL_S)
        return json.loads(ranks[0].stdout.read().splitlines()[-1])
