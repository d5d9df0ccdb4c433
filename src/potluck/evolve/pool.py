"""An evolution job's evaluators: where they run, and what their failures lead to."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from potluck.core.errors import BusyError, DoesNotFitError, PotluckError, UnavailableError
from potluck.core.evolution import read_evolve_settings
from potluck.core.hardware import RAM, Device
from potluck.core.units import MIB, format_size
from potluck.evolve import protocol
from potluck.evolve.dispatch import Dispatcher, WorkerQueue
from potluck.evolve.protocol import Built, Memory
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.nodes import chosen
from potluck.jobs.pool import MAX_BACKOFF_S, WorkerPool
from potluck.jobs.status import StatusReporter
from potluck.jobs.task import TaskError, TaskSource

_FIRST_BYTES = 16 * MIB  # This is reserved until the task has run there, and its need is known.
_REFUSED_BACKOFF_S = 5.0
_MAX_FAILURES_IN_A_ROW = 5  # Of one device, on candidates that others can score.


@dataclass(eq=False)
class DeviceState:
    """What the leader knows of one device, for as long as its node runs."""

    key: str
    node: NodeResources
    device: Device
    present: bool = True
    need: Memory = field(default_factory=dict)  # The most that one evaluator has asked for.
    base_ram: int = 0
    proven: bool = False  # It has scored a candidate.
    failures: int = 0  # In a row.
    error: PotluckError | None = None  # Why it has no evaluator.
    done: int = 0  # How many of its scores were used.

    def __str__(self) -> str:
        name = self.node.machine.name
        return name if self.device.kind == "cpu" else f"{name} ({self.device.name})"

    def reservation(self, need: Memory, is_first: bool) -> Memory:
        """A node keeps room for one Python process beyond what it offers. Others count in full."""
        return dict(Counter(need) + Counter({RAM: 0 if is_first else self.base_ram}))

    def too_small(self, need: Memory) -> DoesNotFitError:
        return DoesNotFitError(
            f"The task needs at least {format_size(max(need.values(), default=0))} on {self}, "
            "which has less to spare. Unload a model, raise that node's --memory, or make the "
            "task smaller."
        )


@dataclass(eq=False, kw_only=True)
class EvaluatorState(WorkerQueue):
    """What the leader knows of one evaluator."""

    device: DeviceState
    is_first: bool  # On its node.
    reserved: Memory
    address: Address = ""
    last_report_at: float = field(default_factory=time.monotonic)
    built: Built | None = None
    joins: int = 0  # How often it was sent the leader's search. It gets work after the first.
    donor: Address | None = None  # Who has been asked for tensors on its behalf.


class EvaluatorPool(WorkerPool[EvaluatorState, protocol.Report]):
    """Keeps an evaluator on each core and each GPU of the willing nodes, as far as memory allows.

    A device starts with one, which shows whether the task runs there and what it needs. A CPU gets
    the others once that one has scored. An evaluator that fails is replaced. A device that can't
    start the task, or keeps failing where others succeed, is left out for five minutes.
    """

    def __init__(self, status: StatusReporter, source: TaskSource, options: dict[str, Any]) -> None:
        super().__init__(status, protocol.report_decoder)
        self.source, self.options = source, options
        self._names = read_evolve_settings(options).nodes
        self.devices: dict[str, DeviceState] = {}
        self.dispatcher = Dispatcher[EvaluatorState]()
        self._crashed: set[DeviceState] = set()  # They have lost a process since their last score.

    @property
    def joined(self) -> list[EvaluatorState]:
        return [each for each in self.workers.values() if each.joins]

    def working(self) -> set[str]:
        """The devices that score, or will again once their evaluator has restarted."""
        proven = {d.key for d in self.devices.values() if d.proven and d.present and not d.error}
        return proven | {each.device.key for each in self.joined}

    def fatal_error(self) -> PotluckError | None:
        """Why no device can work, unless one does, or one that did may come back."""
        if self.workers or any(device.proven for device in self.devices.values()):
            return None
        errors = [device.error for device in self.devices.values() if device.present]
        lasting = [e for e in errors if e and not isinstance(e, UnavailableError | BusyError)]
        return lasting[0] if lasting and len(lasting) == len(errors) else None

    def reconcile(self) -> None:
        """Spawns evaluators wherever there is room, and updates their round trips."""
        for state in self.devices.values():
            state.present = False
        nodes = chosen(self.willing_nodes(), self._names, self.status)
        for node in sorted(nodes, key=lambda node: not node.is_submitter):
            for device in node.machine.devices:
                key = f"{node.machine.id} {node.incarnation} {device.name}"
                state = self.devices.setdefault(key, DeviceState(key, node, device))
                state.node, state.present = node, True
                if not self.backoffs[key].remaining_s:
                    self._fill(state)
        links = self.context.links()
        here = next((d.node.machine.id for d in self.devices.values() if d.node.is_submitter), "")
        for each in self.workers.values():
            link = links.get((here, each.device.node.machine.id))
            each.round_trip_s = 2 * link.latency_ms / 1000 if link else 0.0

    def resize(self, evaluator: EvaluatorState, need: Memory) -> bool:
        """Reserves what an evaluator has turned out to need, or removes it and returns False."""
        device = evaluator.device
        device.need = dict(Counter(device.need) | Counter(need))
        evaluator.reserved = device.reservation(need, evaluator.is_first)
        try:
            self.context.resize(evaluator.address, evaluator.reserved)
        except DoesNotFitError:
            self.remove(evaluator)
            if not self._on(device):
                self.leave_out(device, device.too_small(need))
            return False
        except UnavailableError:
            pass  # It will soon be among the `exits`.
        return True

    def record_failure(self, device: DeviceState, *, crashed: bool) -> None:
        device.failures += 1
        if crashed:
            self._crashed.add(device)

    def record_success(self, device: DeviceState, failed_on: list[str]) -> None:
        """`failed_on` names the devices on which the same candidate has failed."""
        device.proven, device.failures = True, 0
        self._crashed.discard(device)
        # By the time that a crash or a hang is known, its candidate has usually been scored.
        for other in self._crashed.union(self.devices[key] for key in failed_on):
            if other.failures >= _MAX_FAILURES_IN_A_ROW:
                why = f"The task keeps failing there, while it works on {device}."
                self.leave_out(other, TaskError(why))

    def remove(self, evaluator: EvaluatorState, *, crashed: bool = False) -> None:
        """Its candidates go to others, and it is replaced unless its device is left out."""
        self.stop(evaluator.address)
        if evaluator.joins:
            self.dispatcher.remove(evaluator, crashed=crashed)

    def leave_out(self, device: DeviceState, error: PotluckError) -> None:
        """It is tried again later, in case its owner has fixed the cause."""
        for each in self._on(device):
            self.remove(each)
        device.error, device.need, device.failures, device.proven = error, {}, 0, False
        self.backoffs[device.key].start(MAX_BACKOFF_S)
        if not self.fatal_error():  # Otherwise the job's error is about to say the same.
            self.status.note(f"{device} is left out. {error}")

    def cannot_start(self, evaluator: EvaluatorState, text: str) -> None:
        device = evaluator.device
        if len(self._on(device)) == 1:
            self.leave_out(device, TaskError(f"On {device}: {text}"))
        else:
            self.remove(evaluator)
            self.backoffs[device.key].start(MAX_BACKOFF_S)
            self.status.note(f"{device} works with fewer cores. {text}")

    def _on(self, device: DeviceState) -> list[EvaluatorState]:
        return [each for each in self.workers.values() if each.device is device]

    def _fill(self, state: DeviceState) -> None:
        node, device = state.node, state.device
        wanted = node.threads if device.kind == "cpu" and state.proven else 1
        for count in range(len(self._on(state)), wanted):
            try:
                address = self._spawn_on(state)
            except PotluckError as error:
                self.backoffs[state.key].start(_REFUSED_BACKOFF_S)
                if not count:
                    state.error = error
                    self.status.note(f"{state} is left out for now. {error}")
                elif isinstance(error, DoesNotFitError):
                    self.status.note(f"{state} has memory for {count} of its {node.threads} cores.")
                return
            state.error = None
            self.send(address, protocol.Build(self.source, self.options, device.name, device.pool))

    def _spawn_on(self, state: DeviceState) -> Address:
        machine = state.node.machine
        others = [e for e in self.workers.values() if e.device.node.machine.id == machine.id]
        is_first = not any(each.is_first for each in others)
        memory = state.reservation(state.need or {state.device.pool: _FIRST_BYTES}, is_first)
        total = sum((Counter(each.reserved) for each in others), Counter(memory))
        if total - Counter(machine.memory):
            raise state.too_small(memory)
        evaluator = EvaluatorState(state.key, device=state, is_first=is_first, reserved=memory)
        evaluator.address = self.spawn(machine.id, memory, evaluator)
        return evaluator.address
