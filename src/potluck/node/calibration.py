"""Correcting each device's figures, which come from a brief probe, by real batches."""

import contextlib
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.cluster import health
from potluck.cluster.state import Cluster
from potluck.core.errors import DiskError
from potluck.core.hardware import Device, Speed
from potluck.core.shape import Family
from potluck.core.timing import RingCost
from potluck.disk import Record
from potluck.threads import ThreadPool

CALIBRATION_VERSION = 1
_LEAST_PREDICTED_S = 2e-3  # A shorter batch is mostly overhead, and says little of larger models.
_MOST_FACTOR = 4.0  # A machine that was busy for one request is not written off.
_LEAST_CHANGE = 1.03

_WRITER = ThreadPool("calibration", threads=1, backlog=16)


class _Figures(Struct, frozen=True):
    """For one device and one family of weights."""

    device: str
    family: Family
    probed: Speed  # A new probe, as after a change of threads or of driver, starts afresh.
    decode: float = 1.0  # This and the next are real speeds over the probe's.
    prefill: float = 1.0

    @property
    def speed(self) -> Speed:
        probed = self.probed
        return Speed(
            probed.decode_bytes_per_s * self.decode,
            probed.prompt_params_per_s * self.prefill,
            probed.decode_attention_per_s * self.decode,
            probed.prompt_attention_per_s * self.prefill,
            probed.layer_overhead_s / self.decode,
        )


class Calibration:
    """Compares what heads have measured of this node's stages with what was predicted for them."""

    def __init__(self, home: Path, probed: tuple[Device, ...]) -> None:
        self._record = Record(home / "calibration.json", list[_Figures], CALIBRATION_VERSION)
        self._probed = probed
        stored = {(f.device, f.family, f.probed): f for f in self._record.read() or ()}
        self._figures = {
            (device.name, family): _bounded(stored.get(key) or _Figures(*key))
            for device in probed
            for family, speed in device.speeds.items()
            for key in [(device.name, family, speed)]
        }
        # By placement and position: the figures that it was planned with, and its last timings.
        self._seen: dict[tuple[str, int], tuple[_Figures, RingCost | None]] = {}

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(
            replace(device, speeds={f: self._figures[device.name, f].speed for f in device.speeds})
            for device in self._probed
        )

    def update(self, cluster: Cluster, node: str) -> None:
        before, self._seen = self._seen, {}
        for _, placement in cluster.placements():
            for position, stage in enumerate(placement.plan.stages):
                key = stage.device, placement.cost.family
                uses_two = stage.experts_in_ram or stage.prompt_gpu
                if stage.node != node or uses_two or key not in self._figures:
                    continue
                head = health.reports(cluster, placement)[-1]
                measured = head.measured if head else None
                planned, last = before.get((placement.id, position), (self._figures[key], None))
                self._seen[placement.id, position] = planned, measured
                predicted = placement.cost.stages[position]
                if measured and measured != last and predicted.decode_s >= _LEAST_PREDICTED_S:
                    real = measured.stages[position]
                    decode = planned.decode * predicted.decode_s / real.decode_s
                    prefill = planned.prefill * predicted.prefill_row_s / real.prefill_row_s
                    self._change(replace(planned, decode=decode, prefill=prefill))

    def _change(self, figures: _Figures) -> None:
        old, new = self._figures[figures.device, figures.family], _bounded(figures)
        ratios = new.decode / old.decode, new.prefill / old.prefill
        if any(max(ratio, 1 / ratio) > _LEAST_CHANGE for ratio in ratios):
            self._figures[new.device, new.family] = new
            every = list(self._figures.values())
            _WRITER.post(lambda: self._write(every))

    def _write(self, figures: list[_Figures]) -> None:
        with contextlib.suppress(DiskError):
            self._record.write(figures)


def _bounded(figures: _Figures) -> _Figures:
    factors = (figures.decode, figures.prefill)
    decode, prefill = (min(_MOST_FACTOR, max(1 / _MOST_FACTOR, each)) for each in factors)
    return replace(figures, decode=decode, prefill=prefill)
