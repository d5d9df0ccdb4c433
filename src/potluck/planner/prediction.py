"""A ring's speed on the typical request.

Without guesses an answer has one token in flight, so a token costs the sum of every stage and hop.
A prompt goes round in chunks: the first costs such a sum, and each later one the slowest stage or
link. Stages on one device, or on the same cores, add up to one slow stage.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import Device, Links, Machine
from potluck.core.plan import Drafting, StagePlan
from potluck.core.shape import ModelShape
from potluck.core.timing import RingCost, StageCost
from potluck.planner import guessing
from potluck.planner.timing import Work, device_named, resource, working_link


class Pace(Struct, frozen=True):
    first_token_s: float
    tokens_per_s: float
    # How often a full ring takes a prompt's chunk, and a batch of steps.
    chunk_gap_s: float
    step_gap_s: float


class Ring:
    """Some stages' devices and links, for timing them with any cuts."""

    def __init__(
        self,
        shape: ModelShape,
        machines: Sequence[Machine],
        links: Links,
        stages: Sequence[StagePlan],
        prompt_tokens: int,
        drafting: Drafting | None,
    ) -> None:
        seats = _seats(machines, stages)
        self._work = work = Work(shape, prompt_tokens, ring=len(stages) > 1)
        layers_s = np.array(
            [
                work.layers_s(*seat, stage.experts_in_ram, stage.prompt_gpu)
                for seat, stage in zip(seats, stages, strict=True)
            ]
        )
        # By stage, token or chunk, and layer.
        self._running_s = np.pad(layers_s.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
        self._output_s = work.output_s(seats[-1][1])
        self._fixed_s = np.array([work.wake_s(token_s) for token_s, _ in layers_s])
        self._fixed_s[-1] += self._output_s
        self._resources = np.array(resource_numbers(machines, stages))

        hops_s = [(0.0, 0.0, 0.0)]
        for (sender, _), (receiver, _) in pairwise([*seats, seats[0]] if len(seats) > 1 else []):
            link = working_link(links, sender.id, receiver.id) if sender is not receiver else None
            if link is None and sender is not receiver:
                raise InvalidRequestError(
                    f"There is no working link from {sender.name} to {receiver.name}."
                )
            hops_s.append(work.hop_s(link))
        token_trips_s, chunk_trips_s, busy_s = zip(*hops_s, strict=True)
        self._token_trips_s, self._chunk_trips_s = sum(token_trips_s), sum(chunk_trips_s)
        self._link_busy_s = max(busy_s)

        self._guesses = drafting is not None and not shape.recurrent
        self._draft_s = None
        if drafting and drafting.shape:
            draft = Work(drafting.shape, prompt_tokens, ring=False)
            token_s, _ = draft.layers_s(*seats[-1], experts_in_ram=False, prompt_gpu=None)
            self._draft_s = float(token_s.sum()) + draft.output_s(seats[-1][1])

    def pace(self, edges: Sequence[int]) -> Pace:
        """`edges` are the first layer of each stage, and then the number of layers."""
        work, each = self._work, np.arange(len(edges) - 1)
        stages_s = self._running_s[each, :, edges[1:]] - self._running_s[each, :, edges[:-1]]
        token_s, chunk_s = stages_s.T
        chunk_gap_s = max(float(np.bincount(self._resources, chunk_s).max()), self._link_busy_s)
        first_s = float(chunk_s.sum()) + self._chunk_trips_s + self._output_s
        steps = guessing.Steps(
            token_s + self._fixed_s,
            chunk_s / work.rows,
            self._resources,
            self._token_trips_s,
            self._link_busy_s / work.rows,
        )
        each_s = guessing.token_s(steps, self._draft_s) if self._guesses else steps.lap_s
        return Pace(first_s + (work.chunks - 1) * chunk_gap_s, 1 / each_s, chunk_gap_s, steps.gap_s)


def predict(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    stages: Sequence[StagePlan],
    prompt_tokens: int,
    drafting: Drafting | None = None,
) -> tuple[float, float]:
    """Seconds to the first token, and tokens a second, for any split. Memory isn't checked."""
    if prompt_tokens < 1:
        raise InvalidRequestError("The prompt's length must be at least 1 token.")
    edges = [0, *(stage.end for stage in stages)]
    if edges[-1] != len(shape.layers) or any(
        stage.first != first or stage.end <= first
        for stage, first in zip(stages, edges, strict=False)
    ):
        raise InvalidRequestError(f"The stages must cover the {len(shape.layers)} layers in order.")
    pace = Ring(shape, machines, links, stages, prompt_tokens, drafting).pace(edges)
    return pace.first_token_s, pace.tokens_per_s


def resource_numbers(machines: Sequence[Machine], stages: Sequence[StagePlan]) -> list[int]:
    """A number for each stage, shared by those that can't work at the same time."""
    resources = [resource(*seat) for seat in _seats(machines, stages)]
    return [resources.index(each) for each in resources]


def _seats(
    machines: Sequence[Machine], stages: Sequence[StagePlan]
) -> list[tuple[Machine, Device]]:
    by_id = {machine.id: machine for machine in machines}
    for stage in stages:
        if stage.node not in by_id:
            raise InvalidRequestError(f"No machine has the id {stage.node!r}.")
    return [(by_id[stage.node], device_named(by_id[stage.node], stage.device)) for stage in stages]


# JOINED: A plan's predicted times in the form that its scheduler starts from.

_PROMPT_TOKENS = 256


def ring_cost(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    stages: Sequence[StagePlan],
) -> RingCost:
    work = Work(shape, _PROMPT_TOKENS, ring=len(stages) > 1)
    rows = _PROMPT_TOKENS / work.chunks
    by_id = {machine.id: machine for machine in machines}
    costs = []
    for stage, number in zip(stages, resource_numbers(machines, stages), strict=True):
        machine = by_id[stage.node]
        device = next(device for device in machine.devices if device.name == stage.device)
        token_s, chunk_s = work.layers_s(machine, device, stage.experts_in_ram, stage.prompt_gpu)
        layers = slice(stage.first, stage.end)
        step_s = float(token_s[layers].sum()) + (stage is stages[-1]) * work.output_s(device)
        costs.append(StageCost(step_s, float(chunk_s[layers].sum()) / rows, number))
    ring = [stage.node for stage in (*stages, stages[0])] if len(stages) > 1 else []
    hops = [work.hop_s(links.get(pair)) for pair in pairwise(ring)]
    link_row_s = max((busy_s / rows for _, _, busy_s in hops), default=0.0)
    return RingCost(tuple(costs), sum(trip_s for trip_s, _, _ in hops), link_row_s)
