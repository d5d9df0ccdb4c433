"""An evaluator: one process on one core or GPU, which scores the candidates that it is dealt.

Only evaluators run a task's code, so nothing that the code does can cost the job its state.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from potluck.core.errors import PotluckError
from potluck.core.evolution import EvolveSettings, read_evolve_settings
from potluck.core.hardware import RAM
from potluck.evolve import noise, protocol, result
from potluck.evolve.methods import open_search
from potluck.evolve.protocol import CHECK, Memory, Outcome
from potluck.evolve.search import WEIGHTS, Individual, digest_of, to_bytes, to_vector
from potluck.evolve.subject import Subject
from potluck.evolve.watchdog import Watchdog
from potluck.jobs.channel import Channel
from potluck.jobs.pytorch import IMPORT_SEED, seed_everything, torch_device, unpack
from potluck.jobs.task import TaskError, TaskFile, blaming, load_task

_HEADROOM = 1.25  # So that memory that creeps up isn't reported with every score.


def work(post: Channel) -> None:
    tell = functools.partial(protocol.send, post, post.leader)
    begin = protocol.ORDERS.decode(post.receive(protocol.TOPIC, post.leader).body)
    assert isinstance(begin, protocol.Begin)
    torch.set_num_threads(1)  # More would also make a score depend on their number.
    with Watchdog(tell, begin.source.path) as watchdog:
        try:
            _Evaluator(post, begin, watchdog, tell).serve()
        except PotluckError as error:
            tell(protocol.Stuck(str(error)))


class _Evaluator:
    def __init__(
        self,
        post: Channel,
        begin: protocol.Begin,
        watchdog: Watchdog,
        tell: Callable[[protocol.Answer], None],
    ) -> None:
        self._post, self._watchdog, self._tell = post, watchdog, tell
        self._name = Path(begin.source.path).name
        self._device, self._pool = torch_device(begin.device, post.node), begin.pool
        self._claimed: Memory = {}
        self._lots: deque[protocol.Lot] = deque()
        self._outcomes: list[Outcome] = []  # Of the first lot, so far.
        self._spent_s = 0.0
        self._joins = 0
        seed_everything(IMPORT_SEED, self._device)
        with watchdog.timing(
            f"Importing {self._name}", read_evolve_settings(begin.options).setup_timeout
        ):
            task = load_task(begin.source, may_run_code=post.may_run_code)
        own = _own_settings(task)
        self._settings = read_evolve_settings(own | begin.options)
        what = f"build() in {self._name}"
        with watchdog.timing(what, self._settings.setup_timeout), blaming(what):
            self._subject = Subject(task, self._settings.seed, self._device)
        shapes = {name: list(each.shape) for name, each in self._subject.evolving.items()}
        digest, fixed = digest_of(self._subject.weights()), self._subject.fixed_digests()
        memory = self._grown_memory(look=True) or {}
        tell(protocol.Built(self._settings, own, shapes, digest, fixed, memory, watchdog.overhead))

    def serve(self) -> None:
        while True:
            letter, patience = None, 0 if self._lots else None
            with contextlib.suppress(TimeoutError):
                letter = self._post.receive(protocol.TOPIC, self._post.leader, patience)
            if letter:
                self._obey(protocol.ORDERS.decode(letter.body))
            else:
                self._score_one()

    def _obey(self, order: protocol.Order) -> None:
        match order:
            case protocol.Deal():
                self._lots += order.lots
            case protocol.Next():
                self._drop_lots()
                self._search.advance(order.scores, order.genomes)
                self._enter(order.check_seed)
            case protocol.Join():
                self._drop_lots()
                self._join(order)
            case protocol.Give(to=None):
                self._tell(protocol.Given(None, to_bytes(self._subject.weights())))
            case protocol.Give():
                tensors = {name: self._subject.fixed_tensor(name) for name in order.names}
                self._tell(protocol.Given(order.to, result.saved(tensors)))
            case protocol.Export():
                self._drop_lots()
                self._export(order)

    def _join(self, order: protocol.Join) -> None:
        self._joins += 1
        self._settings, state = order.settings, order.state
        if order.fixed:
            self._subject.replace_fixed(unpack(order.fixed))
        if self._subject.evolving and WEIGHTS not in state.vectors:
            own = {WEIGHTS: to_bytes(self._subject.weights())}
            state = replace(state, vectors=state.vectors | own)
        self._search = open_search(self._settings, state)
        self._enter(order.check_seed)

    def _enter(self, check_seed: int) -> None:
        # A generation's candidates all face one seed, so that luck doesn't rank them.
        self._seed = noise.derive(self._settings.seed, "fitness", self._search.generation)
        self._check_seed = check_seed
        self._digest = self._search.digest()

    def _score_one(self) -> None:
        index, start = self._lots[0][len(self._outcomes)], time.perf_counter()
        individual = self._search.champion() if index == CHECK else self._search.candidate(index)
        where = self._search.generation, index
        with self._watchdog.timing(f"A candidate of {self._name}", self._settings.timeout, where):
            try:
                genome = self._subject.become(individual)
                score = self._subject.score(self._check_seed if index == CHECK else self._seed)
                self._outcomes.append(Outcome(index, score, genome))
            except TaskError as error:
                self._outcomes.append(Outcome(index, str(error)))
        self._spent_s += time.perf_counter() - start
        if len(self._outcomes) == len(self._lots[0]):
            self._lots.popleft()
            self._report()

    def _drop_lots(self) -> None:
        self._lots.clear()
        if self._outcomes:
            self._report()  # Too late to count, but it tells this evaluator's pace and faults.

    def _report(self) -> None:
        memory = self._grown_memory(look=self._spent_s > 1 or self._search.generation == 0)
        where = self._joins, self._search.generation, self._digest
        self._tell(protocol.Scores(*where, self._outcomes, self._spent_s, memory))
        self._outcomes, self._spent_s = [], 0.0

    def _grown_memory(self, *, look: bool) -> Memory | None:
        used = {RAM: self._watchdog.task_ram(look=look)}
        if self._device.type == "cuda":
            on_device = torch.cuda.max_memory_reserved(self._device)
        else:
            on_device = torch.mps.driver_allocated_memory() if self._device.type == "mps" else 0
        used[self._pool] = used.get(self._pool, 0) + on_device
        if all(size <= self._claimed.get(pool, -1) for pool, size in used.items()):
            return None
        self._claimed = {pool: int(_HEADROOM * size) for pool, size in used.items()}
        return self._claimed

    def _export(self, order: protocol.Export) -> None:
        what = f"Saving the model of {self._name}"
        with self._watchdog.timing(what, self._settings.setup_timeout), blaming(what):
            if self._subject.evolving:
                self._subject.become(Individual(to_vector(order.weights)))
            else:
                self._subject.become(Individual(genome=order.genome))
                self._subject.score(self._check_seed)  # It may train the model.
            files = result.files_of(self._subject.model)
        self._tell(protocol.Exported(files))


def _own_settings(task: TaskFile) -> dict[str, object]:
    own = task.value("SETTINGS")
    if own is None:
        return {}
    if not isinstance(own, dict):
        example = ", ".join(f'"{name}": 50' for name in EvolveSettings.__struct_fields__[:2])
        raise TaskError(f"SETTINGS in {task.name} must be a dict, such as {{{example}}}.")
    settings = read_evolve_settings(own, f"SETTINGS in {task.name}")
    return {name: getattr(settings, name) for name in own}
