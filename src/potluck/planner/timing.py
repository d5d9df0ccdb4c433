"""How long a model's layers and a ring's hops take for the typical request."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU, Device, Link, Links, Machine, Speed
from potluck.core.memory import BATCH_ROWS
from potluck.core.shape import ModelShape

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]

ANSWER_TOKENS = 256
NETWORK_HOP_S = 0.3e-3  # Beside the link's own latency.
LOCAL_HOP_S = 0.2e-3

_MIN_CHUNK_ROWS = 32
_CHUNKS = 8  # What a ring cuts a prompt into, where the bounds on a chunk's rows allow.
_PCIE_BYTES_PER_S = 12e9
_EXPERT_HANDOVER_S = 60e-6  # From the GPU to the experts in RAM and back, for each layer.
# A stage of a ring idles between tokens and wakes cold. Charging it this part of a layer also
# settles near ties in favour of fewer stages, without making the choice differ from the prediction.
_WAKE_LAYERS = 0.25


class Work:
    """The typical request, on a ring of several stages or on one stage that holds everything."""

    def __init__(self, shape: ModelShape, prompt_tokens: int, *, ring: bool) -> None:
        self._shape = shape
        self._ring = ring
        most = BATCH_ROWS
        if ring:
            most = min(max(-(-prompt_tokens // _CHUNKS), _MIN_CHUNK_ROWS), BATCH_ROWS)
        self.chunks = -(-prompt_tokens // most)
        self.rows = prompt_tokens / self.chunks

        weights, params, attention, experts, chosen, window = np.array(
            [
                (
                    layer.weight_bytes,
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
        self._dense_bytes = weights - experts
        self._token_expert_bytes = chosen
        # Each row chooses its own experts, so a chunk soon reads nearly all of them.
        self._chunk_expert_bytes = experts * (
            1 - (1 - chosen / np.maximum(experts, 1)) ** self.rows
        )
        self._chunk_params = self.rows * params
        self._expert_share = chosen / np.maximum(self._dense_bytes + chosen, 1)
        self._token_attention = attention * np.minimum(window, prompt_tokens + ANSWER_TOKENS / 2)
        seen = np.minimum(window, prompt_tokens)
        self._chunk_attention = self.rows * attention * seen * (1 - seen / prompt_tokens / 2)

    def layers_s(
        self, machine: Machine, device: Device, experts_in_ram: bool, prompt_gpu: str | None
    ) -> tuple[Floats, Floats]:
        """Each layer's time for a lone token, and for a chunk of the prompt."""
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
        if prompt_gpu is not None and self.rows >= _MIN_CHUNK_ROWS:
            own = experts = self._speed(device_named(machine, prompt_gpu))
            copied = self._dense_bytes + self._chunk_expert_bytes
            overhead_s = overhead_s + copied / _PCIE_BYTES_PER_S
        expert_params = self._chunk_params * self._expert_share
        chunk_s = (
            _batch_s(own, self._dense_bytes, self._chunk_params - expert_params)
            + _batch_s(experts, self._chunk_expert_bytes, expert_params)
            + self._chunk_attention / own.prompt_attention_per_s
            + overhead_s
        )
        return token_s, chunk_s

    def wake_s(self, token_s: Floats) -> float:
        return _WAKE_LAYERS * float(token_s.sum()) / len(token_s) if self._ring else 0.0

    def output_s(self, device: Device) -> float:
        return self._shape.output_bytes / self._speed(device).decode_bytes_per_s

    def hop_s(self, link: Link | None) -> tuple[float, float, float]:
        """A token's trip, a chunk's trip, and how long a chunk occupies the link (None: local)."""
        if link is None:
            return LOCAL_HOP_S, LOCAL_HOP_S, 0.0
        delay_s = link.latency_ms / 1e3 + NETWORK_HOP_S
        row_s = 4 * self._shape.width / link.bytes_per_s
        return delay_s + row_s, delay_s + self.rows * row_s, self.rows * row_s

    def _speed(self, device: Device) -> Speed:
        """A device that wasn't measured on this family counts at its slowest."""
        return device.speeds.get(self._shape.family) or min(
            device.speeds.values(), key=lambda speed: speed.decode_bytes_per_s
        )


def _batch_s(speed: Speed, read_bytes: Floats, params: Floats) -> Floats:
    read_s = read_bytes / speed.decode_bytes_per_s
    batch_s: Floats = np.maximum(read_s, params / speed.prompt_params_per_s)
    return batch_s


def device_named(machine: Machine, name: str) -> Device:
    for device in machine.devices:
        if device.name == name:
            return device
    offered = ", ".join(device.name for device in machine.devices) or "none"
    raise InvalidRequestError(f"{machine.name} has no device {name!r}. It offers: {offered}.")


def working_link(links: Links, sender: str, receiver: str) -> Link | None:
    link = links.get((sender, receiver))
    return link if link is not None and link.bytes_per_s > 0 else None


def request_s(first_token_s: float, tokens_per_s: float) -> float:
    """The typical request's whole time, which is what plans are compared by."""
    return first_token_s + ANSWER_TOKENS / tokens_per_s


def resource(machine: Machine, device: Device) -> tuple[str, str]:
    """The same for stages that can't work at the same time."""
    return (machine.cores if device.kind == "cpu" and machine.cores else machine.id), device.name
