"""Why a model can't be trained here, and what would work. Every suggestion has been planned."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import Link
from potluck.core.training import ALL_LINEAR, Lora, Mode, Workload
from potluck.core.units import MIB, format_size
from potluck.train.planner.memory import TrainingCluster

Fits = Callable[[Workload, Mode, TrainingCluster], bool]

_LORA = Lora(rank=16, alpha=32, targets=(ALL_LINEAR,))
_SHORTEST_ROW = 64
_MOST_BYTES = 1 << 50


def does_not_fit(
    fits: Fits, workload: Workload, mode: Mode, cluster: TrainingCluster, *, head_fits: bool
) -> DoesNotFitError:
    machines = cluster.machines
    if not any(machine.devices for machine in machines):
        return DoesNotFitError("No machine can train now. Start one with `potluck up`.")
    fully_linked = {(a.id, b.id): Link(1.0, 1e8) for a in machines for b in machines}
    if fits(workload, mode, cluster._replace(links=fully_linked)):
        return DoesNotFitError(
            "The model needs several machines to train, and those that could hold it have no "
            "working links to each other. Run `potluck doctor` on each."
        )
    roomiest = max(machines, key=lambda machine: sum(machine.memory.values()))

    def enough(extra: int) -> bool:
        memory = {pool: size + extra for pool, size in roomiest.memory.items()}
        grown = [replace(one, memory=memory) if one is roomiest else one for one in machines]
        return fits(workload, mode, cluster._replace(machines=grown))

    missing = _least(enough)
    if missing is None:
        return DoesNotFitError(
            f"{roomiest.name} offers no device that torch can use. Start it with `--device cpu`."
        )
    ways = [flags for flags, way in _lighter(workload) if fits(way, mode, cluster)][:2]
    whole = mode in ("average", "sync")
    if whole and fits(workload, "auto", cluster):
        ways.insert(0, "--mode auto")
    where = f"any one device, as `--mode {mode}` needs" if whole else "the cluster"
    free = sum(sum(machine.memory.values()) for machine in machines)
    advice = f"It fits with `{'` or with `'.join(ways)}`. Or add" if ways else "Add"
    why = "" if head_fits else " One device must hold the embedding and the head, and none can."
    machine = "machine" if head_fits and not whole else "larger machine"
    return DoesNotFitError(
        f"Training this model doesn't fit on {where}: {format_size(free)} is free in all, and "
        f"{roomiest.name} would need {format_size(missing)} more.{why} {advice} a {machine}, "
        "unload a model, or raise a node's `--memory`."
    )


def _least(enough: Callable[[int], bool]) -> int | None:
    """The fewest extra bytes that are enough, rounded up by at most 3%."""
    low, high = MIB // 16, _MOST_BYTES
    if not enough(high):
        return None
    while high > 1.03 * low:
        middle = int((low * high) ** 0.5)
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _lighter(workload: Workload) -> Iterator[tuple[str, Workload]]:
    """Workloads that need less memory, each with its flags. The smallest changes come first."""
    ways = [("", workload)]
    lora, flags = workload.lora, ""
    if lora is None:
        lora, flags = _LORA, f"--lora {_LORA.rank} "
        ways.append((flags, replace(workload, lora=lora)))
    if not lora.four_bit:
        ways.append((f"{flags}--four-bit ", replace(workload, lora=replace(lora, four_bit=True))))
    for flags, way in ways[1:]:
        yield flags.strip(), way
    for flags, way in ways:
        for length in (workload.length // 2, workload.length // 4):
            if length >= _SHORTEST_ROW:
                yield f"{flags}--length {length}", replace(way, length=length)
