"""An evolution job's leader, from its first generation to its result. It runs no task code."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from potluck.core.errors import DiskError, InvalidRequestError, PotluckError
from potluck.core.evolution import EvolveSpec
from potluck.core.jobs import JobSpec
from potluck.evolve.pool import EvaluatorPool
from potluck.evolve.protocol import ADAPTER, ADAPTER_CONFIG, CHAMPION, MODEL, Export
from potluck.evolve.scoring import Scorer
from potluck.evolve.state import Best, Evolution
from potluck.jobs.channel import Address, LeaderContext
from potluck.jobs.checkpoints import Checkpoints
from potluck.jobs.out import publishing
from potluck.jobs.status import StatusReporter
from potluck.jobs.task import TaskError, read_task

_AWAIT_EVALUATORS_S = 30.0
_MAX_EXPORT_ATTEMPTS = 4
_GENOME = "genome.json"


def lead(spec: JobSpec, context: LeaderContext) -> dict[str, Any]:
    try:
        job = msgspec.convert(spec.settings, EvolveSpec)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"These are not an evolution's settings: {error}.") from None
    source, out = read_task(Path(job.task)), Path(spec.out)
    checkpoints, evolution, options = Checkpoints(out), None, job.options
    if spec.resume and (checkpoint := checkpoints.latest()):
        evolution = Evolution.resumed(checkpoint, options)
        options = msgspec.structs.asdict(evolution.settings)
    status = StatusReporter(context, unit="candidates", window_s=20.0, max_notes=90)
    for note in checkpoints.notes:
        status.note(note)
    pool = EvaluatorPool(status, source, options)
    scorer = Scorer(pool, evolution)
    try:
        scorer.reconcile()
        while not (scorer.admission.evolution and pool.joined):
            scorer.poll()
        return _EvolutionLoop(scorer.admission.evolution, pool, scorer, checkpoints).run(out)
    finally:
        scorer.publish()


class _EvolutionLoop:
    """Has each generation scored, records it, advances the search, and saves now and then."""

    def __init__(
        self, evolution: Evolution, pool: EvaluatorPool, scorer: Scorer, checkpoints: Checkpoints
    ) -> None:
        self._evolution, self._pool, self._scorer = evolution, pool, scorer
        self._checkpoints = checkpoints
        self._saved_generation, self._saved_at = evolution.generation, time.monotonic()

    def run(self, out: Path) -> dict[str, Any]:
        evolution, history, status = self._evolution, self._evolution.history, self._pool.status
        for note in _describe(evolution):
            status.note(note)
        self._await_evaluators()
        status.phase, start = "evolving", time.monotonic()
        try:
            self._evolve()
        except PotluckError:
            if history.best and evolution.generation > self._saved_generation:
                self._save()
            raise
        seconds = time.monotonic() - start
        if history.best is None or history.first is None:
            raise self._scorer.no_scores()
        status.phase = "saving"
        self._save()
        files = self._export(history.best, out)
        devices = self._pool.devices.values()
        nodes = {d.node.machine.id: d.node.machine.name for d in devices if d.done or d.proven}
        return {
            "first_fitness": history.first[1],
            "best_fitness": history.best.fitness,
            "nodes": len(nodes),
            "node_names": sorted(nodes.values()),
            "generations": evolution.generation,
            "best_generation": history.best.generation,
            "failed_candidates": history.failed,
            "candidates_per_s": round(sum(device.done for device in devices) / seconds, 2),
            "out": str(out),
            "files": files,
        }

    def _evolve(self) -> None:
        evolution, scorer, dispatcher = self._evolution, self._scorer, self._pool.dispatcher
        first = evolution.generation
        scorer.begin(self._candidates(first))
        while True:
            while dispatcher.unscored:
                scorer.poll()
            step = evolution.record(dispatcher.scores, scorer.genomes)
            if not step.scores or evolution.reached_target:
                return
            if evolution.generation == first:
                self._await_evaluators()  # A node's other cores start once its first has scored.
            scorer.begin(self._candidates(evolution.generation + 1), step)
            evolution.advance(step)  # Doing this last overlaps it with the evaluators' own update.
            if time.monotonic() - self._saved_at >= evolution.settings.checkpoint_every:
                self._try_to_save()

    def _candidates(self, generation: int) -> list[int]:
        """After the last generation, only its champion is left to score."""
        settings = self._evolution.settings
        over = generation >= settings.generations or self._evolution.reached_target
        return [CHAMPION, *range(0 if over else settings.population)]

    def _await_evaluators(self) -> None:
        """Without this, a quick job would be over before most evaluators had imported torch."""
        deadline = time.monotonic() + _AWAIT_EVALUATORS_S
        self._scorer.reconcile()
        while len(self._pool.joined) < len(self._pool.workers) and time.monotonic() < deadline:
            self._scorer.poll()

    def _save(self) -> None:
        self._evolution.save(self._checkpoints)
        self._saved_generation = self._evolution.generation

    def _try_to_save(self) -> None:
        try:
            if self._evolution.history.best:
                self._save()
        except DiskError as error:
            self._pool.status.note(f"A checkpoint is missed. {error}")
        self._saved_at = time.monotonic()

    def _export(self, best: Best, out: Path) -> list[str]:
        """Writes the result. Its files come from an evaluator, since the leader has no model."""
        pool, scorer = self._pool, self._scorer
        asked: list[Address] = []
        scorer.begin(())
        while not scorer.exported:
            if (not asked or asked[-1] not in pool.workers) and pool.joined:
                if len(asked) == _MAX_EXPORT_ATTEMPTS:
                    raise TaskError(f"The model can't be saved. {scorer.last_failure}")
                asked.append(min(pool.joined, key=lambda e: (e.lagging, e.round_trip_s)).address)
                pool.send(asked[-1], Export(best.weights, best.genome))
            scorer.poll()
        # Only these names are used, so that another node can't choose a path on this one.
        names = [ADAPTER_CONFIG, ADAPTER] if ADAPTER in scorer.exported else [MODEL]
        files = {name: scorer.exported[name] for name in names}
        if best.genome is not None:
            files[_GENOME] = f"{best.genome}\n".encode()
        with publishing(out, last=names[-1]) as folder:
            for name, data in files.items():
                (folder / name).write_bytes(data)
        return list(files)


def _describe(evolution: Evolution) -> Iterator[str]:
    """Tells the user the method, the settings that it ignores, and where the job resumes."""
    settings, weights = evolution.settings, sum(map(math.prod, evolution.history.shapes.values()))
    size, parents = f"{settings.population} candidates a generation", settings.parent_count
    unused = ["lr", "weight_decay"] if settings.method == "ga" else ["parents"]
    if weights:
        sigma = settings.sigma_for(weights)
        method, detail = "evolution strategies", f"learning rate {settings.lr or sigma:.3g}"
        if settings.method == "ga":
            method, detail = "the genetic algorithm", f"{parents} parents"
        yield f"Evolving {weights:,} weights by {method}: {size}, sigma {sigma:.3g}, {detail}."
    else:
        yield f"Evolving the task's own genomes: {size}, {parents} parents."
    for name in unused if weights else ["sigma", *unused]:
        if getattr(settings, name):
            yield f"This method has no use for --{name.replace('_', '-')}."
    if evolution.generation:
        yield f"Resuming at generation {evolution.generation}."
