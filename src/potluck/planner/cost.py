"""The cost model: how long a layer, a hop and the loading of a stage take.

Devices' speeds and links are measured. The overheads and rates below are estimates.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU, Device, Link, Links, Machine, Speed
from potluck.core.memory import BATCH_ROWS
from potluck.core.plan import Plan, Presence, StagePlan
from potluck.core.shape import ModelShape

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]

OUTPUT_TOKENS = 256  # The typical request decodes this many.
NETWORK_HOP_S = 0.3e-3  # What the two nodes add to a link's own latency.
LOCAL_HOP_S = 0.2e-3  # A hop between two stages of one machine.
PROCESS_START_S = 0.7

_CHUNKS = 8  # A ring cuts a prompt into this many, where the limits on a chunk's rows allow.
_MIN_CHUNK_ROWS = 32  # It is also the smallest batch for which weights are copied to a GPU.
_PCIE_BYTES_PER_S = 12e9
_EXPERT_HANDOVER_S = 60e-6  # Each layer's trip from the GPU to its experts in RAM and back.
# A stage of a ring idles between tokens and wakes cold. Charging it this part of a layer also
# breaks near ties in favour of fewer stages, without making the choice differ from the prediction.
_WAKE_LAYERS = 0.25
_DISK_BYTES_PER_S = 400e6  # A SATA disk's.
_HUB_BYTES_PER_S = 12e6


def request_s(first_token_s: float, tokens_per_s: float) -> float:
    """The typical request's whole time, which is what plans are compared by."""
    return first_token_s + OUTPUT_TOKENS / tokens_per_s


class HopTimes(NamedTuple):
    """The times of one hop from a stage to the next."""

    token_s: float
    chunk_s: float
    busy_s: float  # How long a chunk occupies the link, which leaves out the latency.


class CostModel:
    """Times the typical request, on a ring of several stages or on one that holds every layer.

    A ring cuts the prompt into smaller chunks than a lone stage does, so that its stages can work
    on different chunks at once. Every array has one entry for each layer.
    """

    def __init__(self, shape: ModelShape, prompt_tokens: int, *, ring: bool) -> None:
        self._shape = shape
        self._ring = ring
        most_rows = shape.batch_rows
        if ring and most_rows == BATCH_ROWS:
            most_rows = min(max(-(-prompt_tokens // _CHUNKS), _MIN_CHUNK_ROWS), BATCH_ROWS)
        self.chunks = -(-prompt_tokens // most_rows)
        self.chunk_rows = rows = prompt_tokens / self.chunks

        weight_bytes, params, attention, expert_bytes, active_bytes, window = np.array(
            [
                (
                    layer.weight_bytes - layer.table_bytes,
                    layer.active_params,
                    layer.attention_params,
                    layer.expert_bytes,
                    layer.active_expert_bytes,
                    layer.window or np.inf,
                )
                for layer in shape.layers
            ],
            dtype=np.float64,
        ).T
        self._dense_bytes = weight_bytes - expert_bytes
        self._token_expert_bytes = active_bytes
        # A row uses a share p of the experts, so a chunk reads 1 - (1 - p) ** rows of them.
        unread = (1 - active_bytes / np.maximum(expert_bytes, 1)) ** rows
        self._chunk_expert_bytes = expert_bytes * (1 - unread)
        self._chunk_params = rows * params
        self._expert_share = active_bytes / np.maximum(self._dense_bytes + active_bytes, 1)
        # Attention is in multiply-adds. The mean output token sees the prompt and half the output,
        # and the mean row of the prompt sees w * (1 - w / prompt / 2) tokens through a window w.
        self._token_attention = attention * np.minimum(window, prompt_tokens + OUTPUT_TOKENS / 2)
        seen = np.minimum(window, prompt_tokens)
        self._chunk_attention = rows * attention * seen * (1 - seen / prompt_tokens / 2)

    def layers_s(
        self, machine: Machine, device: Device, experts_in_ram: bool, prompt_gpu: str | None
    ) -> tuple[Floats, Floats]:
        """Each layer's time for one decode step, and for one chunk of the prefill.

        token_s = bytes read / bandwidth + attention / its rate + overhead
        chunk_s = max(bytes read / bandwidth, multiply-adds / their rate) + the same two terms

        Dense weights and experts are timed apart, since they may be on different devices.
        """
        own = self._speed(device)
        experts = self._speed(device_named(machine, CPU)) if experts_in_ram else own
        overhead_s = own.layer_overhead_s + experts_in_ram * (self._expert_share > 0) * (
            _EXPERT_HANDOVER_S + experts.layer_overhead_s
        )
        token_s = (
            self._dense_bytes / own.decode_bytes_per_s
            + self._token_expert_bytes / experts.decode_bytes_per_s
            + self._token_attention / own.decode_attention_per_s
            + overhead_s
        )
        if (experts_in_ram or prompt_gpu) and self.chunk_rows >= _MIN_CHUNK_ROWS:
            # The GPU computes the chunk, after the weights in RAM have been copied to it.
            own = experts = self._speed(device_named(machine, prompt_gpu or device.name))
            overhead_s = overhead_s + self.copy_s(experts_in_ram, prompt_gpu)
        expert_params = self._chunk_params * self._expert_share
        chunk_s = (
            _roofline_s(own, self._dense_bytes, self._chunk_params - expert_params)
            + _roofline_s(experts, self._chunk_expert_bytes, expert_params)
            + self._chunk_attention / own.prompt_attention_per_s
            + overhead_s
        )
        return token_s, chunk_s

    def copy_s(self, experts_in_ram: bool, prompt_gpu: str | None) -> Floats:
        """The part of each layer's chunk in which its weights cross PCIe."""
        copied_bytes = self._chunk_expert_bytes * bool(experts_in_ram or prompt_gpu)
        copy_s: Floats = (copied_bytes + self._dense_bytes * bool(prompt_gpu)) / _PCIE_BYTES_PER_S
        return copy_s

    def stage_s(self, machine: Machine, device: Device, stage: StagePlan) -> Floats:
        """[token, chunk or copy, layer] are the times of any layer in a stage like that one."""
        way = stage.experts_in_ram, stage.prompt_gpu
        times_s = np.array([*self.layers_s(machine, device, *way), self.copy_s(*way)])
        if stage.kept_experts:
            kept = slice(stage.end - stage.kept_experts, None)
            times_s[:2, kept] = np.array(self.layers_s(machine, device, False, None))[:, kept]
            times_s[2, kept] = 0
        return times_s

    def wake_s(self, token_s: Floats) -> float:
        """What a stage adds to each decode step, however few layers it has."""
        return _WAKE_LAYERS * float(token_s.sum()) / len(token_s) if self._ring else 0.0

    def logits_s(self, device: Device) -> float:
        """The head's time to read the output matrix once."""
        return self._shape.output_bytes / self._speed(device).decode_bytes_per_s

    def picture_s(self, device: Device) -> float:
        """The head's time to encode a picture. A vision model's typical request has one."""
        return self._shape.picture_params / self._speed(device).prompt_params_per_s

    def hop(self, link: Link | None) -> HopTimes:
        """A hop takes latency + rows * row bytes / bandwidth. None stays within one machine."""
        if link is None:
            return HopTimes(LOCAL_HOP_S, LOCAL_HOP_S, 0.0)
        delay_s = link.latency_ms / 1e3 + NETWORK_HOP_S
        row_s = 4 * self._shape.width / link.bytes_per_s  # A row is a hidden state in f32.
        busy_s = self.chunk_rows * row_s
        return HopTimes(delay_s + row_s, delay_s + busy_s, busy_s)

    def _speed(self, device: Device) -> Speed:
        """A device that wasn't measured on this family of weights counts at its slowest."""
        return device.speeds.get(self._shape.family) or min(
            device.speeds.values(), key=lambda speed: speed.decode_bytes_per_s
        )


def _roofline_s(speed: Speed, read_bytes: Floats, params: Floats) -> Floats:
    read_s = read_bytes / speed.decode_bytes_per_s
    batch_s: Floats = np.maximum(read_s, params / speed.prompt_params_per_s)
    return batch_s


class LoadTimes:
    """How long each machine takes to load layers: bytes / fetch rate + bytes / disk rate.

    A layer comes from the machine's own disk, or else from the fastest peer that stores it, or
    else from the hub. Arrays have an entry for each layer, and a last for the head's tensors.
    """

    def __init__(self, shape: ModelShape, links: Links, presence: Presence) -> None:
        self._bytes = np.array([*(layer.weight_bytes for layer in shape.layers), shape.head_bytes])
        self._links = links
        self.stored = {
            node: np.isin(np.arange(len(self._bytes)), list(layers))
            for node, layers in presence.stored.items()
        }

    def cumulative_s(self, node: str) -> Floats:
        """Entry n is the time to load the first n layers. The last includes the head's tensors."""
        rate = np.zeros(len(self._bytes))
        for peer, stored in self.stored.items():
            if peer == node:
                rate[stored] = np.inf
            elif link := working_link(self._links, peer, node):
                rate = np.maximum(rate, np.where(stored, link.bytes_per_s, 0))
        fetch_s = self._bytes / np.where(rate > 0, rate, _HUB_BYTES_PER_S)
        sums_s = np.append(0.0, np.cumsum(fetch_s + self._bytes / _DISK_BYTES_PER_S))
        return np.delete(sums_s, -2)


def load_time_s(shape: ModelShape, links: Links, plan: Plan, presence: Presence) -> float:
    """Predicted seconds until all of the plan's stages are ready.

    Machines load at the same time. The stages of one machine share its disk and its links.
    """
    times, hot = LoadTimes(shape, links, presence), {stage.identity for stage in presence.hot}
    busy_s: defaultdict[str, float] = defaultdict(lambda: PROCESS_START_S)
    for stage in plan.stages:
        if stage.identity not in hot:
            cumulative_s = times.cumulative_s(stage.node)
            busy_s[stage.node] += float(cumulative_s[stage.end] - cumulative_s[stage.first])
    return max(busy_s.values(), default=0.0)


def device_named(machine: Machine, name: str) -> Device:
    for device in machine.devices:
        if device.name == name:
            return device
    offered = ", ".join(device.name for device in machine.devices) or "none"
    raise InvalidRequestError(f"{machine.name} has no device {name!r}. It offers: {offered}.")


def working_link(links: Links, sender: str, receiver: str) -> Link | None:
    link = links.get((sender, receiver))
    return link if link is not None and link.bytes_per_s > 0 else None


def resource(machine: Machine, device: Device) -> tuple[str, str]:
    """A key that is the same for stages that can't compute at the same time."""
    return (machine.cores if device.kind == "cpu" and machine.cores else machine.id), device.name
