"""The leader's own copy of the search, which is the one that counts."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from potluck.core.errors import InvalidRequestError
from potluck.core.evolution import read_evolve_settings
from potluck.evolve import protocol
from potluck.evolve.history import History
from potluck.evolve.methods import open_search
from potluck.evolve.protocol import CHECK, Built
from potluck.evolve.search import WEIGHTS, Individual, State, digest_of, fittest

_FOR_GOOD = ("seed", "method")


class Run:
    def __init__(self, history: History, state: State, given: Collection[str] = ()) -> None:
        """`given` names the settings that the user has just chosen."""
        self._given = given
        self.history = history
        self.settings = history.settings
        self.search = open_search(self.settings, state)
        self.digests = {state.generation: self.search.digest()}  # Old ones judge late scores.

    @classmethod
    def fresh(cls, built: Built, weights: bytes) -> "Run":
        settings = built.settings
        if not weights and settings.method == "es":
            raise InvalidRequestError(
                "Evolution strategies can't use a task's own genomes. Leave out --method, or "
                "remove genome() and mutate() from the task."
            )
        if settings.method is None:
            settings = msgspec.structs.replace(settings, method="es" if weights else "ga")
        state = State(vectors={WEIGHTS: weights} if weights else {})
        return cls(History(settings=settings, shapes=built.evolving, own=built.own), state)

    @classmethod
    def resumed(cls, history: History, state: State, options: Mapping[str, Any]) -> "Run":
        before = msgspec.structs.asdict(history.settings)
        for name in _FOR_GOOD:
            if options.get(name, before[name]) != before[name]:
                raise InvalidRequestError(
                    f"This job began with --{name} {before[name]}, which can't change. "
                    "Go back to that, or start again with --overwrite in place of --resume."
                )
        history.settings = read_evolve_settings(before | dict(options))
        return cls(history, state, set(options))

    def adopt(self, built: Built, text: str) -> list[str]:
        """Takes in what has been edited since the checkpoint. Gives notes for the user."""
        history, notes = self.history, []
        edited = {k: v for k, v in built.own.items() if history.own.get(k) != v}
        if edited := {k: v for k, v in edited.items() if k not in self._given}:
            renewed = Run.resumed(history, self.search.state(), edited)
            self.settings, self.search = renewed.settings, renewed.search
        task = digest_of(text.encode(), msgspec.json.encode(built.fixed))
        if history.best and task != history.task:
            history.best = None
            notes.append(
                "The task or its frozen weights have changed since the checkpoint, so the result "
                "will be the best from here on."
            )
        history.own, history.task = built.own, task
        return notes

    @property
    def generation(self) -> int:
        return self.search.generation

    @property
    def check_seed(self) -> int:
        return self.history.check_seed(self.generation)

    @property
    def reached_target(self) -> bool:
        best, target = self.history.best, self.settings.target
        return best is not None and target is not None and best.fitness >= target

    def record(self, scores: Mapping[int, float], genomes: Mapping[int, str]) -> protocol.Next:
        """Gives what everyone needs for the next generation."""
        champion = Individual(genome=genomes[CHECK]) if CHECK in genomes else self.search.champion()
        ordered = [scores[index] for index in range(len(scores) - 1)]
        self.history.add(self.generation, champion, scores[CHECK], ordered)
        chosen = fittest(ordered, self.settings.parent_count) if genomes else []
        check_seed = self.history.check_seed(self.generation + 1)
        return protocol.Next(ordered, {index: genomes[index] for index in chosen}, check_seed)

    def advance(self, step: protocol.Next) -> None:
        self.search.advance(step.scores, step.genomes)
        self.digests[self.generation] = self.search.digest()
