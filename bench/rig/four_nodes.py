"""Four nodes in network namespaces, of which any three hold the model and no two do."""

import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager

import httpx

from bench.rig import machine, models
from bench.rig.compare import say
from bench.rig.models import CONTEXT
from bench.rig.ours import cluster

NAMES = "abcd"
SYSTEM = "Be helpful."  # The template's own is longer, and is prefilled again after every loss.

_MEMORY_SHARE = 0.42  # Each node has this share of what the whole model needs.
_DELAY_MS = 1
_DRAIN_S = 20


@contextmanager
def four_nodes(path):
    """Every node can read the model's file from its own disk."""
    cap_mib = models.share_cap_mib(path, _MEMORY_SHARE)
    with machine.network(len(NAMES)) as network, ExitStack() as disks:
        network.set_delay(_DELAY_MS)
        members = {}
        for name, host in zip(NAMES, network.hosts, strict=True):
            disk = disks.enter_context(_small_disk())
            env = {"POTLUCK_DRAIN": _DRAIN_S, "POTLUCK_HOME": f"{disk}/home", "TMPDIR": disk}
            members[name] = {"memory": f"{cap_mib}M", "host": host, "env": env}
        with cluster(members) as ours:
            for count in (2, 3):
                split = ",".join(NAMES[:count])
                planned = ours.nodes[0].cli("plan", path, "--context", CONTEXT, "--split", split)
                assert (planned.returncode == 0) == (count == 3), f"{count} nodes: {planned}"
            ours.load(path, CONTEXT)
            yield FourNodes(ours.nodes, str(path), cap_mib)


@contextmanager
def _small_disk():
    """For a node's home and its temporary files, so that a fault can fill it."""
    with tempfile.TemporaryDirectory(prefix="potluck-disk-") as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", folder], check=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


class FourNodes:
    """The running cluster that `chaos` and `soak` work on."""

    def __init__(self, nodes, model, cap_mib):
        self.nodes = nodes
        self.model = model
        self.cap_mib = cap_mib

    def ready_placement(self, timeout_s=90):
        """The placement, once every node sees all the others and the same one ready."""
        deadline = time.monotonic() + timeout_s
        while True:
            seen = [_ready_placement(node, self.model) for node in self.nodes]
            if all(seen) and len({placement["id"] for placement in seen}) == 1:
                return seen[0]
            if ended := [node.name for node in self.nodes if node.process.poll() is not None]:
                raise RuntimeError(f"{', '.join(ended)} ended unasked.")
            if time.monotonic() > deadline:
                raise RuntimeError(f"The cluster was not whole again after {timeout_s} s: {seen}")
            time.sleep(0.1)

    def keep_logs(self):
        """Copies the logs to a folder that outlasts the run."""
        folder = tempfile.mkdtemp(prefix="potluck-logs-")
        for node in self.nodes:
            shutil.copy(node.log_path, f"{folder}/{node.name}.txt")
        say(f"The nodes' logs are in {folder}")
        return folder


def _ready_placement(node, model):
    try:
        view = node.http.get("/v1/cluster", timeout=5).raise_for_status().json()
    except httpx.HTTPError:
        return None
    linked = len(view["links"]) == len(NAMES) * (len(NAMES) - 1)
    ready = (p for p in view["placements"] if (p["model"], p["state"]) == (model, "ready"))
    return next(ready, None) if linked else None
