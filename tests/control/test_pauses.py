"""What a node remembers of its pauses, when it starts again with other devices."""

import asyncio
from types import SimpleNamespace

from potluck.control.pauses import Pauses
from tests.cluster.members import cluster_of, member


def paused_after(home, devices, *steps):
    """Starts a lone node's pauses, and pauses or resumes as each step says."""
    own, handlers = member("a"), []
    mesh = SimpleNamespace(
        id="a",
        serve=lambda _, handler: handlers.append(handler),
        ask=lambda _id, _method, request: handlers[0](request),
    )
    sync = SimpleNamespace(cluster=cluster_of(own), publish=lambda: own)

    async def run():
        pauses = Pauses(mesh, sync, home, devices, lambda: None)
        await pauses.restore()
        for verb, device in steps:
            await (
                pauses.pause("a", device, None) if verb == "pause" else pauses.resume("a", device)
            )
        return list(pauses.current)

    return asyncio.run(run())


def test_a_whole_node_is_paused_and_resumed_whichever_devices_it_has_then(tmp_path):
    cpu, both = ["cpu"], ["cpu", "CUDA0"]
    assert paused_after(tmp_path, cpu, ("pause", None)) == cpu
    assert paused_after(tmp_path, both) == both
    assert paused_after(tmp_path, both, ("resume", "CPU")) == ["CUDA0"]
    assert paused_after(tmp_path, cpu, ("resume", None)) == []
    assert paused_after(tmp_path, both) == []
