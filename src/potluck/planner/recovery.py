"""A plan after a failure: the one that is quickest to load and then to serve a request.

It starts from every hot stage, which is one that is still in memory, and fills the holes between
them. Then it tries giving up stages beside a hole, the fewest layers first. If nothing fits, it
plans afresh. The objective is the planner's own, plus the cost of loading:

    cost = request_s + (sum of every new stage's load time) + _DOWNTIME_WEIGHT * downtime

A new stage's load time includes computing the cached tokens again, and the downtime is the longest
that any one machine spends on its new stages.
"""

import contextlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import Links, Machine
from potluck.core.memory import for_batches, for_drafter
from potluck.core.plan import Constraints, Drafting, Plan, Presence
from potluck.core.shape import ModelShape
from potluck.planner.cost import (
    LOCAL_HOP_S,
    OUTPUT_TOKENS,
    PROCESS_START_S,
    LoadTimes,
    load_time_s,
    request_s,
    resource,
)
from potluck.planner.drafter import may_be_apart, with_drafter_on, with_room_kept
from potluck.planner.offload import with_spare_memory_used
from potluck.planner.problem import PlanInputs, Problem, SizedProblem, Span, StageOption, Stages
from potluck.planner.propose import place, rebalance

_DOWNTIME_WEIGHT = 5  # A second without any service counts as this many of a slower request.
_STAGES_ON_A_DEVICE = 2  # No more, so that repeated failures can't leave a ring of tiny stages.
_MUCH_SOONER = 0.25  # A ring that could just restart changes only to load in this part of the time.
_MOST_TRIES = 20_000  # Once this many stages have been tried, no more hot stages are given up.
_BEAM_WIDTH = 3  # The partial rings that go on from each position.
_STORE_EDGES = 4  # A new stage tries to start at this many edges of what machines have stored.


def replan(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    old: Plan,
    presence: Presence,
    *,
    head_extra_bytes: int = 0,
    drafting: Drafting | None = None,
    cached_tokens: int = 0,
) -> Plan:
    """A plan with the old one's context and cache type. Raises DoesNotFitError.

    `machines` are those that are left, and their memory includes what hot stages hold.
    """
    constraints = Constraints(old.context, old.kv_type)
    shape = for_batches(for_drafter(shape, drafting.shape if drafting else None), old.batch_rows)
    inputs = PlanInputs(shape, machines, links, constraints, head_extra_bytes)
    head = old.stages[-1]
    offered = {(machine.id, device.name) for machine in machines for device in machine.devices}
    survives = {
        (head.node, each) for each in (head.device, head.prompt_gpu, head.draft_device) if each
    } <= offered
    if (name := head.draft_device) and survives and may_be_apart(machines, drafting):
        with contextlib.suppress(DoesNotFitError):
            plan = _replan(
                with_room_kept(inputs, old, name), old, presence, drafting, cached_tokens
            )
            new = plan.stages[-1]
            if (new.node, new.device, new.prompt_gpu) == (head.node, head.device, head.prompt_gpu):
                return with_drafter_on(inputs, plan, name, drafting)
    return _replan(inputs, old, presence, drafting, cached_tokens)


def _replan(
    inputs: PlanInputs, old: Plan, presence: Presence, drafting: Drafting | None, cached_tokens: int
) -> Plan:
    problem = Problem(inputs)
    plan = problem.devices and _around_hot_stages(problem, old, presence, drafting, cached_tokens)
    if not plan:
        (fresh,) = place(Problem(replace(inputs, presence=presence)))
        plan = rebalance(inputs, fresh, drafting)
    return with_spare_memory_used(inputs, [plan], drafting, presence.hot)[0]


def _around_hot_stages(
    problem: Problem, old: Plan, presence: Presence, drafting: Drafting | None, cached_tokens: int
) -> Plan | None:
    shape, links = problem.inputs.shape, problem.inputs.links
    sized = SizedProblem(problem, old.context)
    filler = _HoleFiller(sized, LoadTimes(shape, links, presence), cached_tokens)
    hot = sorted(set(problem.spans(presence.hot)), key=_sort_key)
    before = problem.spans(old.stages)
    restarted, rejected = filler.assemble(before)
    intact = rejected is None and len(before) == len(old.stages)  # The old ring is still possible.

    def wait_s(plan: Plan) -> float:
        return load_time_s(shape, links, plan, presence)

    def total_s(plan: Plan) -> float:
        return _DOWNTIME_WEIGHT * wait_s(plan) + request_s(plan.first_token_s, plan.tokens_per_s)

    ring = filler.cheapest(hot, set(before), keep_all=intact)
    best = sized.plan(ring.stages, drafting) if ring else None
    if not intact:
        return best
    same = sized.plan(restarted.stages, drafting)
    if best and wait_s(best) < _MUCH_SOONER * wait_s(same) and total_s(best) < total_s(same):
        return best
    return same


def _sort_key(span: Span) -> tuple[int, int, int, bool, str]:
    option = span.option
    return span.first, span.end, option.device, option.experts_in_ram, option.prompt_gpu or ""


class _PartialRing(NamedTuple):
    """A ring that may have holes. It exceeds no pool, uses no missing link and has no overlap."""

    spans: tuple[Span, ...]  # In the order in which they were added.
    free_bytes: list[int]  # By pool.
    busy_s: dict[object, float]  # A chunk's time by resource, and by position for each hop.
    load_s: dict[str, float]  # By machine.
    sum_s: float  # The cost without the terms for the bottleneck and the downtime.
    cost_s: float

    @property
    def stages(self) -> Stages:
        return [(span.option, span.end) for span in sorted(self.spans, key=lambda s: s.first)]


class _HoleFiller:
    """Chooses which hot stages to keep, and fills the holes between them by a beam search."""

    def __init__(self, sized: SizedProblem, times: LoadTimes, cached_tokens: int) -> None:
        self._sized = sized
        self._cached_chunks = cached_tokens / sized.problem.chunk_rows
        self._problem = problem = sized.problem
        self._load_s = {m.id: times.cumulative_s(m.id)[problem.edges] for m in problem.machines}
        # The positions at which some machine's stored layers begin or end.
        changes = np.zeros(len(problem.inputs.shape.layers) + 1, dtype=bool)
        for stored in times.stored.values():
            changes[1:] |= stored[1:] != stored[:-1]
        self._store_edges = np.flatnonzero(changes[problem.edges]).tolist()
        # [block] is the least that it can add to the cost, on any device.
        self._least_s = np.min(
            [np.diff(o.cost_s + self._load_s[self._node(o)]) for o in problem.all_options], axis=0
        )
        self._tries = 0

    def assemble(self, spans: Sequence[Span]) -> tuple[_PartialRing, Span | None]:
        """A ring of these hot stages as far as it goes, and the first that it couldn't take."""
        ring = _PartialRing((), self._problem.free_bytes.tolist(), {}, {}, 0.0, 0.0)
        for span in spans:
            if (grown := self._add(ring, span, hot=True)) is None:
                return ring, span
            ring = grown
        return ring, None

    def cheapest(
        self, hot: list[Span], before: set[Span], *, keep_all: bool
    ) -> _PartialRing | None:
        """The cheapest whole ring found. `keep_all` gives up no stage of the old ring, `before`.

        Subsets of the hot stages are tried in order of how many of the old ring's blocks they lose.
        """
        blocks = self._problem.blocks
        everything = tuple(range(len(hot)))
        queue, seen = [(0, everything)], {everything}
        best = None
        while queue and self._tries < _MOST_TRIES:
            given_up, numbers = heapq.heappop(queue)
            kept = [hot[number] for number in numbers]
            ring, rejected = self.assemble(kept)
            if rejected is not None:
                droppable = [span for span in kept if self._clash(span, rejected)]
            else:
                best = self._fill(ring, best.cost_s if best else np.inf) or best
                # Standby stages may go, and so may old stages that border on a hole.
                firsts, ends = {span.first for span in kept}, {span.end % blocks for span in kept}
                droppable = [
                    span
                    for span in kept
                    if span not in before
                    or span.first not in ends
                    or span.end % blocks not in firsts
                ]
            for span in droppable:
                fewer = tuple(number for number in numbers if hot[number] != span)
                if fewer not in seen and not (keep_all and span in before):
                    seen.add(fewer)
                    lost = span.end - span.first if span in before else 0
                    heapq.heappush(queue, (given_up + lost, fewer))
        return best

    def _fill(self, start: _PartialRing, cutoff_s: float) -> _PartialRing | None:
        """A whole ring that costs no more than the cutoff. It works backwards from the head."""
        blocks = self._problem.blocks
        missing = np.ones(blocks, dtype=bool)
        for span in start.spans:
            missing[span.first : span.end] = False
        if np.diff(self._sized.layer_bytes)[missing].sum() > sum(
            max(n, 0) for n in start.free_bytes
        ):
            return None
        # By position: the least cost of the missing blocks before it, where a hole that ends there
        # starts, and where the nearest hole at or before it ends (0 if there is none).
        rest_s = np.append(0.0, np.cumsum(self._least_s * missing)).tolist()
        hole_starts, hole_ends = [0], [0]
        for block in range(blocks):
            hole_starts.append(hole_starts[-1] if missing[block] else block + 1)
            hole_ends.append(block + 1 if missing[block] else hole_ends[-1])

        waiting = {hole_ends[blocks]: [start]}
        for end in range(blocks, 0, -1):
            for ring in sorted(waiting.pop(end, ()), key=lambda ring: ring.cost_s)[:_BEAM_WIDTH]:
                if ring.cost_s + rest_s[end] + PROCESS_START_S >= cutoff_s:
                    break
                for grown in self._grow(ring, hole_starts[end], end):
                    position = hole_ends[grown.spans[-1].first]
                    waiting.setdefault(position, []).append(grown)
                    if position == 0:
                        cutoff_s = min(cutoff_s, grown.cost_s)
        whole = (ring for ring in waiting.get(0, ()) if ring.cost_s <= cutoff_s)
        return min(whole, key=lambda ring: ring.cost_s, default=None)

    def _grow(self, ring: _PartialRing, start: int, end: int) -> Iterator[_PartialRing]:
        """The ring with each promising new stage at the end of the hole from `start` to `end`."""
        for option in self._problem.all_options:
            for first in self._firsts(ring, option, start, end):
                if grown := self._add(ring, Span(option, first, end), hot=False):
                    yield grown

    def _firsts(
        self, ring: _PartialRing, option: StageOption, start: int, end: int
    ) -> Iterable[int]:
        """A new stage takes all that fits, a half or a third of the hole, or what a disk has."""
        lowest = start
        for use in self._sized.uses(option, head=end == self._problem.blocks):
            free, sums = ring.free_bytes[use.pool] - use.fixed_bytes, use.cumulative_bytes
            lowest = max(lowest, int(sums.searchsorted(sums[end] - free)))
        if lowest >= end:
            return ()
        stored = [position for position in self._store_edges if lowest < position < end]
        shares = (end - (end - start + count - 1) // count for count in (2, 3))
        return sorted({lowest, *stored[-_STORE_EDGES:], *(max(first, lowest) for first in shares)})

    def _add(self, ring: _PartialRing, span: Span, *, hot: bool) -> _PartialRing | None:
        """The ring with one more stage, or None if that isn't allowed."""
        self._tries += 1
        problem, (option, first, end) = self._problem, span
        head, free_bytes = end == problem.blocks, ring.free_bytes.copy()
        for use in self._sized.uses(option, head=head, whole=head and first == 0):
            free_bytes[use.pool] -= use.between(first, end)
            if free_bytes[use.pool] < 0:
                return None
        sum_s = ring.sum_s + option.fixed_s + head * option.head_s
        sum_s += float(option.cost_s[end] - option.cost_s[first])
        busy_s, on_device = ring.busy_s.copy(), 1
        for other in ring.spans:
            on_device += other.option.device == option.device
            if on_device > _STAGES_ON_A_DEVICE or (other.first < end and first < other.end):
                return None
            for sender, receiver in ((other, span), (span, other)):
                if sender.end % problem.blocks == receiver.first:
                    hop = sender.option.device, receiver.option.device
                    local = hop[0] == hop[1]
                    sum_s += (OUTPUT_TOKENS + 1) * LOCAL_HOP_S if local else problem.hop_cost_s[hop]
                    busy_s[sender.end] = problem.hop_busy_s[hop]
        if sum_s == np.inf:
            return None
        key = resource(*problem.devices[option.device])
        chunk_s = float(option.chunk_s[end] - option.chunk_s[first])
        busy_s[key] = busy_s.get(key, 0.0) + chunk_s
        load_s = ring.load_s
        if not hot:
            node = self._node(option)
            own_s = float(self._load_s[node][end] - self._load_s[node][first])
            own_s += self._cached_chunks * chunk_s
            load_s = load_s | {node: load_s.get(node, PROCESS_START_S) + own_s}
            sum_s += PROCESS_START_S + own_s  # Loading isn't free even where nobody waits for it.
        cost_s = sum_s + problem.later_chunks * max(busy_s.values())
        cost_s += _DOWNTIME_WEIGHT * max(load_s.values(), default=0.0)
        return _PartialRing((*ring.spans, span), free_bytes, busy_s, load_s, sum_s, cost_s)

    def _clash(self, one: Span, other: Span) -> bool:
        """Whether they share layers, a hop or a machine."""
        return (
            (one.first <= other.end and other.first <= one.end)
            or self._problem.blocks in (one.end - other.first, other.end - one.first)
            or self._node(one.option) == self._node(other.option)
        )

    def _node(self, option: StageOption) -> str:
        return self._problem.devices[option.device][0].id
