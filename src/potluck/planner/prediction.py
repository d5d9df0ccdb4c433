"""The speed of a given ring on the typical request.

Without draft tokens a request has one token in flight, so a token costs a round trip: the sum of
every stage and hop. A prompt goes round in chunks. The first costs such a sum, and each later one
the slowest stage or link. Stages on one device, or on the same cores, add up to one slow stage.

The search's objective leaves out shared cores and draft tokens. This prediction includes both.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import Device, Links, Machine
from potluck.core.plan import Drafting, StagePlan
from potluck.core.shape import ModelShape
from potluck.core.timing import RingCost, StageCost, wasted_share
from potluck.planner.cost import (
    CostModel,
    Floats,
    HopTimes,
    Ints,
    device_named,
    resource,
    working_link,
)

# These are estimates. A running scheduler measures its own.
_ACCEPTANCE = 0.75  # The probability that a draft token is accepted.
_TEXT_ACCEPTANCE = 0.6  # The same for a model of another family.
_LOOKUP_SHARE = 0.2  # The share of output tokens that a lookup in the request's text can draft.
_SMALL_BATCH_ROW = 1.4  # What a row costs in a small batch, over its cost in a prefill chunk.

_BATCH_SIZES = (1, 2, 3, 4, 6, 8)
_MOST_IN_FLIGHT = 16
_SCHEDULER_PROMPT_TOKENS = 256  # The prompt for which a scheduler's first costs are predicted.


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
    speed = RingPredictor(shape, machines, links, stages, prompt_tokens, drafting).speed(edges)
    return speed.first_token_s, speed.tokens_per_s


def ring_cost(
    shape: ModelShape, machines: Sequence[Machine], links: Links, stages: Sequence[StagePlan]
) -> RingCost:
    """A plan's predicted times, in the form that its scheduler starts from."""
    model = CostModel(shape, _SCHEDULER_PROMPT_TOKENS, ring=len(stages) > 1)
    devices, rows = _devices(machines, stages), model.chunk_rows
    costs = []
    for stage, (machine, device), number in zip(stages, devices, _resources(devices), strict=True):
        times_s = model.stage_s(machine, device, stage)[:, stage.first : stage.end]
        step_s, chunk_s, copy_s = times_s.sum(axis=1).tolist()
        step_s += (stage is stages[-1]) * model.logits_s(device)
        costs.append(StageCost(step_s, (chunk_s - copy_s) / rows, number, copy_s))
    ring = [stage.node for stage in (stages[-1], *stages)] if len(stages) > 1 else []
    hops = [model.hop(links.get(pair)) for pair in pairwise(ring)]
    link_row_s = max((hop.busy_s / rows for hop in hops), default=0.0)
    hops_s = tuple(hop.token_s for hop in hops)
    return RingCost(tuple(costs), sum(hops_s), link_row_s, shape.batch_rows, shape.family, hops_s)


class RingSpeed(Struct, frozen=True):
    """What one request sees, and how often a full ring can take a chunk or a decode batch."""

    first_token_s: float
    tokens_per_s: float
    chunk_bottleneck_s: float
    decode_bottleneck_s: float


class RingPredictor:
    """Predicts the speed of one ring of devices, for any choice of cuts."""

    def __init__(
        self,
        shape: ModelShape,
        machines: Sequence[Machine],
        links: Links,
        stages: Sequence[StagePlan],
        prompt_tokens: int,
        drafting: Drafting | None,
    ) -> None:
        devices = _devices(machines, stages)
        head_machine, head_device = devices[-1]
        self._model = model = CostModel(shape, prompt_tokens, ring=len(stages) > 1)
        layers_s = np.array(
            [
                model.stage_s(machine, device, stage)[:2]
                for (machine, device), stage in zip(devices, stages, strict=True)
            ]
        )
        # [stage, token or chunk, n] is the time of the first n layers on that stage's device.
        self._cumulative_s = np.pad(layers_s.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
        self._logits_s = model.logits_s(head_device)
        self._picture_s = model.picture_s(head_device)
        self._fixed_s = np.array([model.wake_s(token_s) for token_s, _ in layers_s])  # [stage]
        self._fixed_s[-1] += self._logits_s
        self._resources = np.array(_resources(devices))

        hops = [HopTimes(0.0, 0.0, 0.0)]
        ring = [machine for machine, _ in (*devices, devices[0])] if len(devices) > 1 else []
        for sender, receiver in pairwise(ring):
            link = working_link(links, sender.id, receiver.id) if sender is not receiver else None
            if link is None and sender is not receiver:
                raise InvalidRequestError(
                    f"There is no working link from {sender.name} to {receiver.name}."
                )
            hops.append(model.hop(link))
        token_s, chunk_s, busy_s = zip(*hops, strict=True)
        self._hops = HopTimes(sum(token_s), sum(chunk_s), max(busy_s))

        self._speculates = drafting is not None and shape.speculates
        self._acceptance = _TEXT_ACCEPTANCE if drafting and drafting.through_text else _ACCEPTANCE
        self._draft_s = None
        if drafting and drafting.shape:
            draft = CostModel(drafting.shape, prompt_tokens, ring=False)
            device = device_named(head_machine, stages[-1].draft_device or head_device.name)
            draft_s, _ = draft.layers_s(head_machine, device, False, None)
            self._draft_s = float(draft_s.sum()) + draft.logits_s(device)

    def speed(self, edges: Sequence[int]) -> RingSpeed:
        """`edges` are the first layer of each stage, and then the number of layers."""
        model, hops, each = self._model, self._hops, np.arange(len(edges) - 1)
        stages_s = self._cumulative_s[each, :, edges[1:]] - self._cumulative_s[each, :, edges[:-1]]
        token_s, chunk_s = stages_s.T
        bottleneck_s = max(float(np.bincount(self._resources, chunk_s).max()), hops.busy_s)
        first_chunk_s = float(chunk_s.sum()) + hops.chunk_s + self._logits_s + self._picture_s
        decode = _DecodeTimes(
            token_s + self._fixed_s,
            chunk_s / model.chunk_rows,
            self._resources,
            hops.token_s,
            hops.busy_s / model.chunk_rows,
            self._acceptance,
        )
        each_s = decode.speculative_s(self._draft_s) if self._speculates else decode.round_trip_s
        prefill_s = first_chunk_s + (model.chunks - 1) * bottleneck_s
        return RingSpeed(prefill_s, 1 / each_s, bottleneck_s, decode.bottleneck_s)


class _DecodeTimes(Struct, frozen=True):
    """A ring's times for small batches. Arrays are by stage, and the last stage is the head."""

    step_s: Floats  # A batch of one row.
    row_s: Floats  # Each row of a prefill chunk.
    resources: Ints  # Stages with the same number take turns.
    links_s: float  # All the hops together, for one row.
    link_row_s: float  # Each further row, on the slowest link.
    acceptance: float

    @property
    def round_trip_s(self) -> float:
        return float(self.step_s.sum()) + self.links_s

    @property
    def bottleneck_s(self) -> float:
        return float(np.bincount(self.resources, self.step_s).max())

    def speculative_s(self, draft_s: float | None) -> float:
        """A lone request's time for each output token, at the best size of batch.

        `draft_s` is one step of the draft model, or None if drafts come from lookups alone.
        """
        sizes_s = (self._token_s(rows, draft_s or 0.0) for rows in _BATCH_SIZES)
        best_s = min(self.round_trip_s, *sizes_s)
        share = _LOOKUP_SHARE if draft_s is None else 1.0
        return share * best_s + (1 - share) * self.round_trip_s

    def _token_s(self, rows: int, draft_s: float) -> float:
        """The quicker of the scheduler's two ways to send drafts, with acceptance probability a.

        Same-batch drafts go with the last known token, so a round trip yields
        (1 - a ** rows) / (1 - a) tokens. Pipelined drafts also follow in batches of their own. A
        run up to the first rejection then yields 1 / (1 - a) tokens, and takes the first batch,
        a ** rows / (1 - a ** rows) further ones, and the time wasted on cancelled work.
        """
        stages_s = self.step_s + (rows - 1) * _SMALL_BATCH_ROW * self.row_s
        trip_s = float(stages_s.sum()) + self.links_s + (rows - 1) * self.link_row_s
        first_s = (rows - 1) * draft_s + trip_s
        all_accepted = self.acceptance**rows
        same_batch_s = first_s * (1 - self.acceptance) / (1 - all_accepted)
        in_flight = min(_MOST_IN_FLIGHT, math.ceil(self.round_trip_s / self.bottleneck_s - 0.1))
        if in_flight < 2:
            return same_batch_s

        busy_s = np.bincount(self.resources, stages_s)
        slowest_s = float(busy_s.max())
        head_s = float(busy_s[self.resources[-1]]) + rows * draft_s
        further_s = max(
            slowest_s, head_s, rows * self.link_row_s, (trip_s + rows * draft_s) / in_flight
        )
        sharing = int(np.count_nonzero(busy_s)) < len(stages_s)
        wasted_s = wasted_share(shared_cores=sharing) * slowest_s
        # A stage that takes over half of the round trip is still computing a rejected draft when
        # the correction reaches it.
        wasted_s += max(0.0, 2 * float(stages_s[:-1].max()) - trip_s)
        run_s = first_s + wasted_s + further_s * all_accepted / (1 - all_accepted)
        return min(same_batch_s, run_s * (1 - self.acceptance))


def _devices(
    machines: Sequence[Machine], stages: Sequence[StagePlan]
) -> list[tuple[Machine, Device]]:
    by_id = {machine.id: machine for machine in machines}
    for stage in stages:
        if stage.node not in by_id:
            raise InvalidRequestError(f"No machine has the id {stage.node!r}.")
    return [(by_id[stage.node], device_named(by_id[stage.node], stage.device)) for stage in stages]


def _resources(devices: Sequence[tuple[Machine, Device]]) -> list[int]:
    """A number for each device, shared by those that can't compute at the same time."""
    resources = [resource(machine, device) for machine, device in devices]
    return [resources.index(each) for each in resources]
