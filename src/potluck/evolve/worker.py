"""An evaluator: one process on one core or GPU, which scores the candidates that it is given.

Only evaluators run a task's code, so nothing that the code does can cost the job its state.
"""

import contextlib
import functools
import itertools
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from msgspec.structs import replace

from potluck.core.errors import PotluckError
from potluck.core.evolution import EvolveSettings, read_evolve_settings
from potluck.core.hardware import RAM
from potluck.evolve import noise, protocol
from potluck.evolve.model import TaskModel, pack_state, result_files
from potluck.evolve.protocol import CHAMPION, HEARTBEAT_S, Built, Memory, Outcome, Report
from potluck.evolve.search import WEIGHTS, Individual, digest_of, open_search, to_bytes, to_vector
from potluck.jobs.channel import Channel
from potluck.jobs.pool import send_report
from potluck.jobs.protocol import COMMANDS
from potluck.jobs.pytorch import IMPORT_SEED, seed_everything, torch_device, unpack
from potluck.jobs.task import TaskError, TaskFile, load_task, task_errors

_HEADROOM = 1.25  # With this margin, memory that creeps up isn't reported with every score.
_TICK_S = 0.2
_SLOW_S, _SLOW_SETUP_S = 20.0, 60.0  # After this long, the user is shown where a call is.
_MAX_FRAMES = 12


def work(channel: Channel) -> None:
    build = protocol.command_decoder.decode(channel.receive(COMMANDS, channel.leader).body)
    assert isinstance(build, protocol.Build)
    torch.set_num_threads(1)  # More would also make a score depend on their number.
    send = functools.partial(send_report, channel)
    with contextlib.closing(Watchdog(send, build.source.path)) as watchdog:
        try:
            _Evaluator(channel, build, watchdog).serve()
        except PotluckError as error:
            send(protocol.Failed(str(error)))


class _Evaluator:
    """Follows the leader's commands, and scores one queued candidate whenever none is waiting."""

    def __init__(self, channel: Channel, build: protocol.Build, watchdog: "Watchdog") -> None:
        self._channel, self._watchdog = channel, watchdog
        self._send = functools.partial(send_report, channel)
        self._name = Path(build.source.path).name
        self._device, self._pool = torch_device(build.device, channel.node), build.pool
        self._reserved: Memory = {}
        self._batches: deque[protocol.WorkBatch] = deque()
        self._outcomes: list[Outcome] = []  # Of the first batch, so far.
        self._spent_s = 0.0
        self._joins = 0
        seed_everything(IMPORT_SEED, self._device)
        timeout_s = read_evolve_settings(build.options).setup_timeout
        with watchdog.timing(f"Importing {self._name}", timeout_s):
            task = load_task(build.source, may_run_code=channel.may_run_code)
        own = _task_settings(task)
        self._settings = read_evolve_settings(own | build.options)
        what = f"build() in {self._name}"
        with watchdog.timing(what, self._settings.setup_timeout), task_errors(what):
            self._model = TaskModel(task, self._settings.seed, self._device)
        shapes = {name: list(each.shape) for name, each in self._model.evolving.items()}
        digest, fixed = digest_of(self._model.weights()), self._model.fixed_digests()
        memory = self._grown_memory(sample=True) or {}
        self._send(Built(self._settings, own, shapes, digest, fixed, memory, watchdog.base_ram))

    def serve(self) -> None:
        while True:
            message, timeout_s = None, 0 if self._batches else None
            with contextlib.suppress(TimeoutError):
                message = self._channel.receive(COMMANDS, self._channel.leader, timeout_s)
            if message:
                self._handle(protocol.command_decoder.decode(message.body))
            else:
                self._score_one()

    def _handle(self, command: protocol.Command) -> None:
        match command:
            case protocol.Work():
                self._batches += command.batches
            case protocol.Next():
                self._drop_batches()
                self._search.advance(command.scores, command.genomes)
                self._start_generation(command.champion_seed)
            case protocol.Join():
                self._drop_batches()
                self._join(command)
            case protocol.SendTensors(to=None):
                self._send(protocol.Tensors(None, to_bytes(self._model.weights())))
            case protocol.SendTensors():
                tensors = {name: self._model.fixed_tensor(name) for name in command.names}
                self._send(protocol.Tensors(command.to, pack_state(tensors)))
            case protocol.Export():
                self._drop_batches()
                self._export(command)

    def _join(self, command: protocol.Join) -> None:
        self._joins += 1
        self._settings, state = command.settings, command.state
        if command.fixed:
            self._model.replace_fixed(unpack(command.fixed))
        if self._model.evolving and WEIGHTS not in state.vectors:
            own = {WEIGHTS: to_bytes(self._model.weights())}
            state = replace(state, vectors=state.vectors | own)
        self._search = open_search(self._settings, state)
        self._start_generation(command.champion_seed)

    def _start_generation(self, champion_seed: int) -> None:
        # A generation's candidates are all scored on one seed, so that luck doesn't rank them.
        self._seed = noise.derive(self._settings.seed, "fitness", self._search.generation)
        self._champion_seed = champion_seed
        self._digest = self._search.digest()

    def _score_one(self) -> None:
        index, start = self._batches[0][len(self._outcomes)], time.perf_counter()
        individual = self._search.champion() if index == CHAMPION else self._search.candidate(index)
        where = self._search.generation, index
        with self._watchdog.timing(f"A candidate of {self._name}", self._settings.timeout, where):
            try:
                genome = self._model.load(individual)
                score = self._model.score(self._champion_seed if index == CHAMPION else self._seed)
                self._outcomes.append(Outcome(index, score, genome))
            except TaskError as error:
                self._outcomes.append(Outcome(index, str(error)))
        self._spent_s += time.perf_counter() - start
        if len(self._outcomes) == len(self._batches[0]):
            self._batches.popleft()
            self._report()

    def _drop_batches(self) -> None:
        self._batches.clear()
        if self._outcomes:
            self._report()  # The scores are too late, but they show its speed and its failures.

    def _report(self) -> None:
        memory = self._grown_memory(sample=self._spent_s > 1 or self._search.generation == 0)
        where = self._joins, self._search.generation, self._digest
        self._send(protocol.Scores(*where, self._outcomes, self._spent_s, memory))
        self._outcomes, self._spent_s = [], 0.0

    def _grown_memory(self, *, sample: bool) -> Memory | None:
        """Returns a new reservation if the task has outgrown the last one."""
        used = {RAM: self._watchdog.task_ram(sample=sample)}
        if self._device.type == "cuda":
            on_device = torch.cuda.max_memory_reserved(self._device)
        else:
            on_device = torch.mps.driver_allocated_memory() if self._device.type == "mps" else 0
        used[self._pool] = used.get(self._pool, 0) + on_device
        if all(size <= self._reserved.get(pool, -1) for pool, size in used.items()):
            return None
        self._reserved = {pool: int(_HEADROOM * size) for pool, size in used.items()}
        return self._reserved

    def _export(self, command: protocol.Export) -> None:
        what = f"Saving the model of {self._name}"
        with self._watchdog.timing(what, self._settings.setup_timeout), task_errors(what):
            if self._model.evolving:
                self._model.load(Individual(to_vector(command.weights)))
            else:
                self._model.load(Individual(genome=command.genome))
                self._model.score(self._champion_seed)  # It may train the model.
            files = result_files(self._model.module)
        self._send(protocol.Exported(files))


def _task_settings(task: TaskFile) -> dict[str, object]:
    own = getattr(task.module, "SETTINGS", None)
    if own is None:
        return {}
    if not isinstance(own, dict):
        example = ", ".join(f'"{name}": 50' for name in EvolveSettings.__struct_fields__[:2])
        raise TaskError(f"SETTINGS in {task.name} must be a dict, such as {{{example}}}.")
    if "nodes" in own:  # They are chosen before the task is read.
        raise TaskError(f"SETTINGS in {task.name} can't have 'nodes'. Give --nodes.")
    settings = read_evolve_settings(own, f"SETTINGS in {task.name}")
    return {name: getattr(settings, name) for name in own}


@dataclass
class _Call:
    """A call into the task that is being timed."""

    what: str
    limit_s: float
    candidate: tuple[int, int] | None
    started_at: float
    is_slow: bool = False


class Watchdog:
    """A thread that watches the one which made it, until it is closed.

    It sends heartbeats and samples the process's memory. When a call into the task is slow, and
    again when it times out, it reports the call's stack. The leader then kills the process.
    """

    def __init__(self, send: Callable[[Report], None], task_path: str) -> None:
        self._send = send
        self._task_path = task_path
        self._watched = threading.get_ident()
        self._process = psutil.Process()
        self._call: _Call | None = None
        self._slow_s = _SLOW_S
        self._ended = threading.Event()
        self.base_ram = self._peak = self._ram()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    @contextlib.contextmanager
    def timing(
        self, what: str, limit_s: float, candidate: tuple[int, int] | None = None
    ) -> Iterator[None]:
        self._call = call = _Call(what, limit_s, candidate, time.monotonic())
        try:
            yield
        finally:
            self._call = None
            if candidate:
                self._slow_s = max(self._slow_s, 10 * (time.monotonic() - call.started_at))

    def task_ram(self, *, sample: bool) -> int:
        """The peak so far, beyond Python's and torch's own. With `sample`, it samples first."""
        if sample:
            self._peak = max(self._peak, self._ram())
        return self._peak - self.base_ram

    def _ram(self) -> int:
        """Leaves out mapped files, which a node's evaluators share."""
        info = self._process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def _watch(self) -> None:
        for tick in itertools.count(1):
            if self._ended.wait(_TICK_S):
                return
            self.task_ram(sample=True)
            if tick % round(HEARTBEAT_S / _TICK_S) == 0:
                self._send(protocol.Heartbeat())
            if (call := self._call) is None:
                continue
            spent_s = time.monotonic() - call.started_at
            if spent_s > call.limit_s:
                first = f"{call.what} timed out after {call.limit_s:g} s."
                advice = "If it is slow and not hung, raise --timeout."
                self._send(protocol.Failed(f"{first} {advice}\n{self._stack()}", call.candidate))
                return
            if not call.is_slow and spent_s > (self._slow_s if call.candidate else _SLOW_SETUP_S):
                call.is_slow = True
                first = f"{call.what} is slow or hung. It is given {call.limit_s:g} s."
                self._send(protocol.Slow(f"{first}\n{self._stack()}"))

    def _stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames().get(self._watched))
        own = list(itertools.dropwhile(lambda frame: frame.filename != self._task_path, frames))
        shown = own or frames
        if len(shown) > _MAX_FRAMES:
            shown = [*shown[: _MAX_FRAMES // 2], *shown[-_MAX_FRAMES // 2 :]]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(shown)]
        return "".join(lines).rstrip()
