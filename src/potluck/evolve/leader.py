"""An evolution job's leader: it has each generation scored, and keeps what comes of it."""

import math
import time
from pathlib import Path
from typing import Any

import msgspec

from potluck.core.errors import DiskError, InvalidRequestError, PotluckError
from potluck.core.evolution import EvolveSpec
from potluck.core.jobs import JobSpec
from potluck.evolve import history, protocol, result
from potluck.evolve.methods import describe, unused
from potluck.evolve.protocol import CHECK
from potluck.evolve.run import Run
from potluck.evolve.team import Team
from potluck.jobs.channel import Address, LeaderContext
from potluck.jobs.checkpoints import Checkpoints
from potluck.jobs.out import publishing
from potluck.jobs.task import TaskError, read_task

_GATHERING_S = 30.0
_MOST_EXPORTS = 4


def lead(spec: JobSpec, office: LeaderContext) -> dict[str, Any]:
    try:
        job = msgspec.convert(spec.settings, EvolveSpec)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"These are not an evolution's settings: {error}.") from None
    source = read_task(Path(job.task))
    checkpoints, run, options = Checkpoints(Path(spec.out)), None, job.options
    if spec.resume and (checkpoint := checkpoints.latest()):
        run = Run.resumed(*history.load(checkpoint), options)
        options = msgspec.structs.asdict(run.settings)
    team = Team(office, source, options, run)
    for note in checkpoints.notes:
        team.progress.note(note)
    try:
        return _Leader(office, team, checkpoints, Path(spec.out)).lead()
    finally:
        team.publish()


class _Leader:
    def __init__(
        self, office: LeaderContext, team: Team, checkpoints: Checkpoints, out: Path
    ) -> None:
        self._office, self._team, self._checkpoints, self._out = office, team, checkpoints, out
        team.tend()
        while not (team.admission.run and team.crew.joined()):
            team.turn()
        self._run = team.admission.run
        self._saved = self._run.generation
        self._saved_at = time.monotonic()

    def lead(self) -> dict[str, Any]:
        run, progress = self._run, self._team.progress
        weights = sum(map(math.prod, run.history.shapes.values()))
        progress.note(describe(run.settings, weights))
        for name in unused(run.settings, weights):
            progress.note(f"This method has no use for --{name.replace('_', '-')}.")
        if run.generation:
            progress.note(f"Resuming at generation {run.generation}.")
        self._gather()
        progress.phase, start = "evolving", time.monotonic()
        try:
            self._evolve()
        except PotluckError:
            if run.history.best and run.generation > self._saved:
                self._save()
            raise
        seconds, best, first = time.monotonic() - start, run.history.best, run.history.first
        if best is None or first is None:
            raise self._team.faults.barren()
        progress.phase = "saving"
        self._save()
        files = self._export(best)
        places = self._team.crew.places.values()
        nodes = {p.offer.machine.id: p.node for p in places if p.done or p.proven}
        return {
            "first_fitness": first[1],
            "best_fitness": best.fitness,
            "nodes": len(nodes),
            "node_names": sorted(nodes.values()),
            "generations": run.generation,
            "best_generation": best.generation,
            "failed_candidates": run.history.failed,
            "candidates_per_s": round(sum(place.done for place in places) / seconds, 2),
            "out": str(self._out),
            "files": files,
        }

    def _evolve(self) -> None:
        run, team, first = self._run, self._team, self._run.generation
        team.begin(self._candidates(first), None)
        while True:
            while team.dealer.open:
                team.turn()
            step = run.record(team.dealer.scores, team.genomes)
            if not step.scores or run.reached_target:
                return
            if run.generation == first:
                self._gather()  # A node's other cores start once its first has scored.
            team.begin(self._candidates(run.generation + 1), step)
            run.advance(step)  # Only now, while the evaluators do the same.
            if time.monotonic() - self._saved_at >= run.settings.checkpoint_every:
                self._save_or_say()

    def _candidates(self, generation: int) -> list[int]:
        """After the last generation, only its champion is left to score."""
        settings = self._run.settings
        over = generation >= settings.generations or self._run.reached_target
        return [CHECK, *range(0 if over else settings.population)]

    def _gather(self) -> None:
        """Or a quick job would be over before most evaluators had imported torch."""
        crew, deadline = self._team.crew, time.monotonic() + _GATHERING_S
        self._team.tend()
        while len(crew.joined()) < len(crew.evaluators) and time.monotonic() < deadline:
            self._team.turn()

    def _save(self) -> None:
        history.save(self._checkpoints, self._run.history, self._run.search.state())
        self._saved = self._run.generation

    def _save_or_say(self) -> None:
        try:
            if self._run.history.best:
                self._save()
        except DiskError as error:
            self._team.progress.note(f"A checkpoint is missed. {error}")
        self._saved_at = time.monotonic()

    def _export(self, best: history.Best) -> list[str]:
        """Only an evaluator has the whole model."""
        team = self._team
        asked: list[Address] = []
        team.begin((), None)
        while not team.files:
            if (not asked or asked[-1] not in team.crew.evaluators) and team.crew.joined():
                if len(asked) == _MOST_EXPORTS:
                    raise TaskError(f"The model can't be saved. {team.faults.latest}")
                nearest = min(team.crew.joined(), key=lambda e: (e.hand.behind, e.hand.trip_s))
                asked.append(nearest.address)
                protocol.send(self._office, asked[-1], protocol.Export(best.weights, best.genome))
            team.turn()
        is_adapter = result.ADAPTER in team.files
        names = [result.ADAPTER_CONFIG, result.ADAPTER] if is_adapter else [result.MODEL]
        files = {name: team.files[name] for name in names}  # No other name becomes a path.
        if best.genome is not None:
            files[result.GENOME] = f"{best.genome}\n".encode()
        with publishing(self._out, last=names[-1]) as folder:
            for name, data in files.items():
                (folder / name).write_bytes(data)
        return list(files)
