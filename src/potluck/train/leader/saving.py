"""A crew's state into a checkpoint and back, a few tensors at a time.

Shared tensors are stored as KIND/NAME, and a group's own as KIND/NAME@GROUP.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace
from torch import Tensor

from potluck.jobs.channel import Address, Gone
from potluck.jobs.checkpoints import Checkpoint, Checkpoints
from potluck.train.leader.crew import Crew, Team
from potluck.train.leader.history import History
from potluck.train.protocol import FIXED, LOCAL, MOMENTS, MOMENTUM, PLACE, WEIGHTS, Give, Take
from potluck.train.streams import receive_tensors, send_tensors

_SHARED = (WEIGHTS, MOMENTUM)
_OWN = (*MOMENTS, FIXED, PLACE)
_AT_ONCE = 4  # Seats that are sent their state.


def save(crew: Crew, checkpoints: Checkpoints, history: History, *, exact: bool) -> bool:
    """False if a worker was lost meanwhile, and nothing was saved.

    To be `exact` it takes every group's own state. Otherwise it takes that of one, on this node
    if it can, so that a slow link carries nothing.
    """
    teams = crew.active
    nearest = max(teams, key=lambda team: team.nodes.count(crew.office.node) / len(team.nodes))
    if exact:
        history = replace(history, round_counted=[0 if t.spoilt else t.counted for t in teams])
    try:
        with checkpoints.writing(history.step) as writer:
            for slot, team in enumerate(teams if exact else [nearest]):
                kinds = [*_SHARED * (team is nearest), *_OWN, *[LOCAL] * exact]
                for bundle in _state(crew, team, kinds):
                    writer.add({_stored(key, slot): tensor for key, tensor in bundle.items()})
            writer.record(history)
    except Gone as gone:
        while crew.team_of(gone.address):  # Or the same worker would be asked again.
            crew.listen()
        return False
    return True


def restore(crew: Crew, teams: list[Team], checkpoint: Checkpoint, history: History) -> None:
    """Groups past those that were saved start from the shared weights and the first's moments."""
    topic, stored = crew.topic("restore"), checkpoint.names()
    slots = {int(key.rpartition("@")[2]) for key in stored if not key.startswith(_SHARED)}

    def tensors(slot: int, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        for kind in (*_SHARED, LOCAL, *_OWN):
            source = slot if slot in slots or kind in (LOCAL, PLACE) else 0
            for key in stored:
                plain = key if kind in _SHARED else key.removesuffix(f"@{source}")
                found, _, name = plain.partition("/")
                mine = kind in _SHARED or plain != key
                if found == kind and mine and (name in names or kind in (FIXED, PLACE)):
                    yield plain, checkpoint.tensor(key)

    def send(address: Address, slot: int, names: set[str]) -> None:
        with contextlib.suppress(Gone):
            send_tensors(crew.office, address, topic, tensors(slot, names))

    pool = ThreadPoolExecutor(_AT_ONCE)
    sending = []
    for slot, team in enumerate(teams):
        team.counted = sum(history.round_counted[slot : slot + 1])
        crew.tell(team, Take(topic, [crew.office.address], averaging=len(teams) > 1))
        sending += [pool.submit(send, a, slot, set(names)) for a, names in team.trained.items()]
    pool.shutdown(wait=False)
    history.round_counted = []
    for future in sending:
        while not future.done():
            crew.listen()
        future.result()


def results(checkpoint: Checkpoint) -> dict[str, str]:
    """Where each tensor of the trained model is stored, by its own name."""
    return {
        key.partition("/")[2].removesuffix("@0"): key
        for key in checkpoint.names()
        if key.startswith(f"{WEIGHTS}/") or (key.startswith(f"{FIXED}/") and key.endswith("@0"))
    }


def _stored(key: str, slot: int) -> str:
    return key if key.startswith(_SHARED) else f"{key}@{slot}"


def _state(crew: Crew, team: Team, kinds: list[str]) -> Iterator[dict[str, Tensor]]:
    for address in team.addresses:  # In turn, so that a loss leaves no other waiting to be read.
        topic = crew.topic("save")
        crew.send(address, Give(topic, crew.office.address, kinds))
        for bundle in receive_tensors(crew.office, address, topic, lambda: crew.listen(0)):
            yield bundle
            crew.listen(0)
