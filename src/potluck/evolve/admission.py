"""Bringing an evaluator that has built its model to the job's weights and generation.

One evaluator's model is the reference, the submitter's if it can run the task. `build()` is
seeded, so the others mostly have the same, and only what differs has to travel.
"""

from collections.abc import Callable

from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.evolve import protocol
from potluck.evolve.crew import Crew, Evaluator
from potluck.evolve.dealing import Dealer
from potluck.evolve.protocol import Built
from potluck.evolve.run import Run
from potluck.evolve.search import WEIGHTS, digest_of
from potluck.jobs.channel import LeaderContext


class Admission:
    def __init__(
        self,
        office: LeaderContext,
        crew: Crew,
        dealer: Dealer,
        run: Run | None,
        task_text: str,
        note: Callable[[str], None],
        refuse: Callable[[Evaluator, str], None],
    ) -> None:
        self.run = run
        self._task_text = task_text
        self._office, self._crew, self._dealer = office, crew, dealer
        self._note, self._refuse = note, refuse
        self._reference: Built | None = None

    def tend(self) -> None:
        everyone = self._crew.evaluators
        waiting = [each for each in everyone.values() if each.built and not each.joins]
        if self._reference is None and any(e.place.offer.is_submitter for e in everyone.values()):
            waiting = [each for each in waiting if each.place.offer.is_submitter]
        for each in waiting:
            if each.donor in everyone:
                continue
            if self.run:
                self._admit(each, self.run)
            elif not any(other.donor for other in everyone.values()):
                each.donor = each.address
                protocol.send(self._office, each.address, protocol.Give(None))

    def given(self, donor: Evaluator, letter: protocol.Given) -> None:
        assert donor.built
        if letter.to is None:
            self.run = Run.fresh(donor.built, letter.data)
            self._admit(donor, self.run)
        elif (each := self._crew.evaluators.get(letter.to)) and not each.joins:
            self.join(each, letter.data)

    def join(self, each: Evaluator, fixed: bytes = b"") -> None:
        """Also mends one that has drifted."""
        assert self.run and each.built
        state = self.run.search.state()
        if not each.joins and digest_of(state.vectors.get(WEIGHTS, b"")) == each.built.digest:
            state = replace(state, vectors={k: v for k, v in state.vectors.items() if k != WEIGHTS})
        if each.joins:
            self._dealer.remove(each.hand)
        each.joins += 1
        self._dealer.hands.append(each.hand)
        order = protocol.Join(self.run.settings, state, self.run.check_seed, fixed)
        protocol.send(self._office, each.address, order)

    def _admit(self, each: Evaluator, run: Run) -> None:
        assert each.built
        same_shapes = list(each.built.evolving.items()) == list(run.history.shapes.items())
        if self._reference is None:
            if not same_shapes:
                raise InvalidRequestError(
                    "The task now builds a model with other parameters than the checkpoint's. "
                    "Undo that change, or start again with --overwrite in place of --resume."
                )
            self._reference = each.built
            for note in run.adopt(each.built, self._task_text):
                self._note(note)
        reference = self._reference
        if not same_shapes or _shapes(each.built) != _shapes(reference):
            self._refuse(each, "The task builds another model there. Compare package versions.")
            return
        names = [name for name, known in reference.fixed.items() if each.built.fixed[name] != known]
        if names or each.built.digest != reference.digest:
            self._note(
                f"{each.place} built other weights from the same seed, and is sent the job's."
            )
        if not names:
            self.join(each)
        elif donors := self._crew.joined():
            each.donor = donors[0].address
            protocol.send(self._office, each.donor, protocol.Give(each.address, names))
        else:
            self._note(
                f"Nobody has the job's frozen weights now, so it goes on with {each.place}'s."
            )
            self._reference = replace(reference, fixed=each.built.fixed)
            self.join(each)


def _shapes(built: Built) -> dict[str, list[int]]:
    return {name: shape for name, (shape, _) in built.fixed.items()}
