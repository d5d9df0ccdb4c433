"""Whole jobs without nodes: the real leader and evaluators, as threads of this process."""

import threading
from pathlib import Path
from types import SimpleNamespace

from potluck.client.options import evolve_spec
from potluck.evolve.leader import lead
from potluck.evolve.worker import work
from potluck.jobs.out import claim
from tests.support.channels import ThreadLeaderContext, node_resources

# Threads share torch's generator, so this has its own. A thread is named after its node.
LINE = """
import threading, time, torch

X = torch.linspace(-1, 1, 32).reshape(16, 2).cos()
node = threading.current_thread().name

def build(width=1):
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 1))
    for parameter in model.parameters():
        parameter.data.normal_(generator=torch.Generator().manual_seed(1))
    return model

def error(model):
    time.sleep(0.001)
    return (model(X)[:, 0] - X.sum(1)).square().mean()

def fitness(model, seed):
    return -error(model)
"""


def resources(names, **arguments):
    return [node_resources(name, is_submitter=name == "a", **arguments) for name in names]


def evolve(folder, task=LINE, nodes="a", *, on_status=None, resume=False, only=None, **options):
    """`task` is a file or its text; `nodes` has names of one letter, or their resources.

    `only` is the job's --nodes.
    """
    folder.mkdir(exist_ok=True)
    if not isinstance(task, Path):
        (folder / "task.py").write_text(task, encoding="utf-8")
        task, options = folder / "task.py", {"generations": 6, "population": 10} | options
    spec = evolve_spec(
        task, folder / "out", options | {"nodes": only}, resume=resume, overwrite=True
    )
    claim(spec)
    with _Context(_named, resources(nodes) if isinstance(nodes, str) else nodes) as context:
        context.on_status = on_status
        result = lead(spec, context)
    return SimpleNamespace(
        **result,
        folder=folder / "out",
        saved={name: (folder / "out" / name).read_bytes() for name in result["files"]},
        status=context.statuses[-1],
        notes="\n".join(context.statuses[-1].notes),
        sent_bytes=context.router.sent_bytes.total(),
    )


class _Context(ThreadLeaderContext):
    """Calls the test's `on_status` each time that the leader publishes."""

    def publish(self, status, *, waiting=False):
        super().publish(status, waiting=waiting)
        if self.on_status:
            self.on_status(self, status)


def _named(channel):
    threading.current_thread().name = channel.node
    work(channel)
