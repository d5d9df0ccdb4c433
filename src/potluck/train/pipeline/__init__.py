"""A group's seats as one model: alone, or as the stages of a pipeline."""

from collections.abc import Sequence
from typing import Any

from potluck.core.training import Backend, Replica, Workload
from potluck.jobs.channel import Address, Channel
from potluck.jobs.pytorch import torch_device
from potluck.train.model.section import Section
from potluck.train.model.weights import Fetch
from potluck.train.part import Part
from potluck.train.pipeline.peers import Peers
from potluck.train.pipeline.whole import Whole


def build_runner(
    config: dict[str, Any],
    workload: Workload,
    group: Replica,
    rank: int,
    addresses: Sequence[Address],
    post: Channel,
    topic: str,
    backend: Backend,
    fetch: Fetch,
) -> Part:
    """`addresses` are the seats', and `topic` is new to all of them.

    A process has one pipeline's part at a time, since torch has one default process group.
    """
    seat, is_last = group.ranks[rank], rank == len(group.ranks) - 1
    device = torch_device(seat.device, post.node)
    section = Section(config, workload, seat, device, fetch, is_last=is_last)
    if len(group.ranks) == 1:
        return Whole(section, workload, group.micro_rows)
    from potluck.train.pipeline.stage import Stage  # torch's pipelining is slow to import.

    return Stage(section, workload, group.micro_rows, Peers(post, topic, addresses, rank), backend)
