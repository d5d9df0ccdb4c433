"""All that a user may say about a training job."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import NODES, node_names
from potluck.core.options import Flag
from potluck.core.training import ALL_LINEAR, MAX_RANK, Backend, Lora, Mode, Precision

Schedule = Literal["cosine", "linear", "constant"]
Optimizer = Literal["adamw", "muon", "sgd"]
Bits = Literal[2, 4, 8, 32]

_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Length = Annotated[int, Meta(ge=2, le=1 << 20)]
_Steps = Annotated[int, Meta(ge=0, le=10**9)]
_Rank = Annotated[int, Meta(ge=1, le=MAX_RANK)]
_Names = Annotated[tuple[str, ...], Meta(min_length=1)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]

_duration = partial(Flag, group="How long")
_data = partial(Flag, group="Data")
_learning = partial(Flag, group="Learning")
_lora = partial(Flag, group="LoRA")
_cluster = partial(Flag, group="Cluster")
_checkpoints = partial(Flag, group="Checkpoints")

# A data set on the hub, perhaps by its page's address. Its part is a subset, a split or both.
DATA_SET = re.compile(
    r"(?:(?:hf://|(?:https://)?(?:hf|huggingface)\.co/)datasets/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?(?::(?P<part>[\w./-]+))?",
    re.ASCII,
)

_FOR_DATA = ("validation_data", "columns", "encoding", "chat_template")
_FOR_MODELS = ("data", "from_scratch", "tokenizer", "epochs", "length", "validation", "lora")
_FOR_LORA = ("lora_alpha", "lora_targets", "four_bit")
UNCHANGEABLE = (
    "model",
    "seed",
    *(name for name in _FOR_MODELS if name != "epochs"),
    *_FOR_DATA,
    *_FOR_LORA,
)


class TrainSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The flags of `potluck train`. None leaves the choice to the job. Times are in seconds."""

    model: str  # A folder, org/repo, a config.json, or a task file.
    data: Annotated[
        tuple[str, ...] | str | None, Flag("A file, a folder, or org/repo on the hub.", "DATA")
    ] = None
    from_scratch: Annotated[bool, Flag("Start from random weights.")] = False
    tokenizer: Annotated[str | None, Flag("From scratch, borrow a tokenizer.", "MODEL")] = None

    steps: Annotated[_Count | None, _duration("Optimiser steps of the fastest replica.")] = None
    epochs: Annotated[
        _Positive | None, _duration("Passes over the data.", default="3, or at least 40 steps")
    ] = None
    time_limit: Annotated[
        _Positive | None, _duration("Stop after training so long, and write the result.", "TIME")
    ] = None

    columns: Annotated[
        _Names | None, _data("Such as prompt=query,completion=response.", "MEANING=FIELD")
    ] = None
    encoding: Annotated[str | None, _data("Such as cp1250.", "NAME", "detected")] = None
    skip_bad_rows: Annotated[bool, _data("Leave out bad rows, and count them.")] = False
    chat_template: Annotated[
        str | None, _data("Train with this one.", "FILE|MODEL", "the model's own")
    ] = None
    batch_size: Annotated[int, Meta(ge=1, le=1 << 16), _data("Rows in a step of one replica.")] = 8
    length: Annotated[_Length | None, _data("Tokens in a row.", default="to suit the data")] = None
    validation: Annotated[
        _Fraction | None, _data("The share held out.", default="0.05, or none of a small file")
    ] = None
    validation_data: Annotated[_Names | None, _data("In place of that share.", "DATA")] = None
    validate_every: Annotated[
        _Count | None, _data("Steps between validations.", default="a tenth of the job")
    ] = None
    seed: Annotated[
        int, Meta(ge=0, le=(1 << 32) - 1), _data("For the order of rows and new weights.")
    ] = 0

    lr: Annotated[
        _Positive | None, _learning("The peak learning rate.", default="to suit the model")
    ] = None
    schedule: Annotated[Schedule, _learning("How the rate falls to zero, if it does.")] = "cosine"
    warmup: Annotated[
        _Steps | None, _learning("Steps in which the rate rises.", default="a twentieth of the job")
    ] = None
    optimizer: Annotated[Optimizer, _learning("The update rule.")] = "adamw"
    weight_decay: Annotated[_Amount, _learning("For matrices only.")] = 0.01
    clip: Annotated[_Amount, _learning("The largest gradient norm, or 0 for any.")] = 1.0
    precision: Annotated[Precision, _learning("auto is bf16 if the hardware has it.")] = "auto"

    lora: Annotated[_Rank | None, _lora("Train an adapter of this rank.", "RANK")] = None
    lora_alpha: Annotated[
        _Positive | None, _lora("Scales the adapter.", default="twice the rank")
    ] = None
    lora_targets: Annotated[
        _Names | None, _lora("Such as q_proj,v_proj.", "A,B", ALL_LINEAR, repeatable=False)
    ] = None
    four_bit: Annotated[bool, _lora("Hold the frozen layers in NF4, which is slower.")] = False

    nodes: Annotated[tuple[str, ...], replace(NODES, group="Cluster")] = ()
    mode: Annotated[Mode, _cluster("How devices share the work. auto chooses.")] = "auto"
    backend: Annotated[Backend, _cluster("For a pipeline. Only mesh is encrypted.")] = "mesh"
    round_steps: Annotated[
        _Count | None, _cluster("Average after so many steps of every replica: reproducible.")
    ] = None
    round_time: Annotated[
        _Positive | None, _cluster("Average this often.", "TIME", "to suit the job and the links")
    ] = None
    outer_lr: Annotated[
        _Positive | None, _cluster("The rate for the mean delta.", default="0.7 to 1")
    ] = None
    outer_momentum: Annotated[
        _Fraction | None, _cluster("For a job's middle rounds.", default="up to 0.9")
    ] = None
    delta_bits: Annotated[Bits, _cluster("Bits for each value of a delta.")] = 4

    checkpoint_every: Annotated[
        _Positive, _checkpoints("Save a checkpoint this often.", "TIME")
    ] = 600
    keep: Annotated[
        int, Meta(ge=1, le=1000), _checkpoints("Checkpoints to keep, and the best.")
    ] = 3
    step_timeout: Annotated[
        _Positive, _cluster("The longest that a task's call may take.", "TIME")
    ] = 600

    @property
    def is_task(self) -> bool:
        return self.model.lower().endswith(".py")

    @property
    def adapter(self) -> Lora | None:
        if self.lora is None:
            return None
        return Lora(
            rank=self.lora,
            alpha=float(self.lora_alpha or 2 * self.lora),
            targets=tuple(sorted(set(self.lora_targets or (ALL_LINEAR,)))),
            four_bit=self.four_bit,
        )


def several(value: tuple[str, ...] | str | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


def flag_of(field: str) -> str:
    return "MODEL" if field == "model" else f"--{field.replace('_', '-')}"


def read_settings(given: Mapping[str, Any]) -> TrainSettings:
    for field, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidRequestError(f"{flag_of(field)} can't be {value}. Give a number.")
    try:
        nodes = node_names(given.get("nodes", ()))
        settings = msgspec.convert({**given, "nodes": nodes}, TrainSettings)
    except msgspec.ValidationError as error:
        problem = re.sub(
            r"(.*) - at `\$\.(\w+).*", lambda m: f"{flag_of(m[2])}: {m[1]}", str(error)
        )
        raise InvalidRequestError(f"{problem}. See `potluck train --help`.") from None
    if settings.model.lower().endswith(".json"):
        settings = replace(settings, from_scratch=True)
    if conflict := _conflict(settings):
        raise InvalidRequestError(conflict)
    return settings


def _conflict(settings: TrainSettings) -> str | None:
    def first(fields: tuple[str, ...]) -> str | None:
        return next((flag_of(field) for field in fields if getattr(settings, field)), None)

    if settings.is_task:
        if stray := first((*_FOR_MODELS, *_FOR_DATA, "skip_bad_rows")):
            return f"A task file brings its own model and batches. Leave out {stray}."
        if settings.mode == "pipeline":
            return "A task's model can't be cut into stages. Leave out --mode pipeline."
        if settings.mode == "sync":
            return "A task's batches can't be divided. Leave out --mode sync."
    elif not settings.data:
        return "There is nothing to train on. Name a file with --data."
    if settings.validation_data and settings.validation is not None:
        return "Give --validation or --validation-data, not both."
    try:
        "a".encode(settings.encoding or "utf-8")
    except (LookupError, ValueError):
        return f"--encoding {settings.encoding} is unknown. Give one such as utf-8 or cp1250."
    if settings.lora is None and (stray := first(_FOR_LORA)):
        return f"{stray} is for adapters. Add --lora RANK."
    if settings.lora and settings.from_scratch:
        return "An adapter needs a trained model. Leave out --lora or --from-scratch."
    if settings.mode == "sync" and (stray := first(("round_steps", "round_time"))):
        return f"--mode sync has no rounds. Leave out {stray}, or use --mode average."
    if settings.round_steps and settings.round_time:
        return "Give --round-steps or --round-time, not both."
    return None
