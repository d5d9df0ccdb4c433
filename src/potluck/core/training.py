"""What a user asks of training, and how the cluster is arranged for it."""

from typing import Literal

from msgspec import Struct

Mode = Literal["auto", "pipeline", "average", "sync"]
Backend = Literal["mesh", "gloo", "nccl"]
Precision = Literal["auto", "fp32", "bf16"]

MAX_REPLICAS = 1 << 16
MAX_RANK = 1024  # Of an adapter, to train or to serve.
ALL_LINEAR = "all-linear"  # As a target of LoRA, it means every linear module in the layers.


class Lora(Struct, frozen=True, kw_only=True):
    """The shape of the LoRA adapter that is trained in place of the model's own weights."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # Names of linear modules within a layer, such as q_proj.
    four_bit: bool = False  # The frozen matrices are held in 4 bits.


class Workload(Struct, frozen=True, kw_only=True):
    """All that decides what a part of a model computes, and how much memory that takes."""

    length: int  # Tokens in a row.
    batch_rows: int  # The rows of one optimiser step in one replica.
    lora: Lora | None = None
    precision: Precision = "auto"
    seed: int = 0


class Rank(Struct, frozen=True, kw_only=True):
    """One worker: a run of layers on a device. A replica's last also has the embedding and head."""

    machine: str  # The machine's id.
    device: str  # The node's name for it, such as cpu or CUDA0.
    layers: tuple[int, int]  # The first layer, and the one after the last.
    memory: dict[str, int]  # Bytes that it takes from each pool.
    threads: int
    recompute: bool  # It recomputes activations in place of keeping them.


class Replica(Struct, frozen=True, kw_only=True):
    """One data-parallel copy of the model, which is a pipeline if it has several ranks."""

    ranks: tuple[Rank, ...]
    micro_rows: int  # Rows in a micro-batch. It divides the batch.
    step_s: float = 1.0  # Its predicted time for a whole batch.


class TrainingPlan(Struct, frozen=True, kw_only=True):
    """Where a training job's workers run."""

    replicas: tuple[Replica, ...]  # They average their weights with each other.
    reasons: tuple[str, ...]  # Why this arrangement, and why any machine is left out.
    averaging: bool = True  # The ranks have memory for averaging, so more replicas may join.
    max_replicas: int = MAX_REPLICAS  # With more of them, the job would end at a higher loss.
    sync: bool = False  # The replicas divide each batch and average gradients, not weights.
