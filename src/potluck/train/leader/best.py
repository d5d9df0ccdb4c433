"""Which weights become a job's result: those with the lowest validation loss."""

import math

from potluck.jobs.checkpoints import Checkpoint, Checkpoints
from potluck.jobs.status import StatusReporter
from potluck.train.leader.state import History, validation_loss

_RISE = 0.02  # A validation loss moves by less than this share from noise alone.


def is_unsaved_best(history: History, checkpoints: Checkpoints) -> bool:
    if (loss := history.validation_loss) is None:
        return False
    best = checkpoints.best()
    lowest = validation_loss(best) if best else None
    return loss < (math.inf if lowest is None else lowest)


def note_rise(history: History, status: StatusReporter, *, ending: bool) -> None:
    """Before the job's end, one high loss may be chance, so it takes two in a row."""
    if (loss := history.validation_loss) is None:
        return
    step, lowest = min(history.validation, key=lambda point: point[1])
    recent = history.validation[-1 if ending else -2 :]
    if all(each - lowest > _RISE * abs(lowest) for _, each in recent):
        status.note(
            f"The validation loss is rising: {lowest:.4g} at step {step:,}, and {loss:.4g} at step "
            f"{history.step:,}. The model may be overfitting, so the best weights are kept. Try "
            "fewer --epochs or --steps, a lower --lr, or more data.",
            key=f"rise from {step}",
        )


def choose(checkpoints: Checkpoints, last: Checkpoint, status: StatusReporter) -> Checkpoint:
    best = checkpoints.best() or last
    for note in checkpoints.notes:
        status.note(note)
    if best.folder != last.folder:
        status.note(
            f"The result has the weights of step {best.step:,}, whose validation loss was the "
            f"lowest. The last weights, of step {last.step:,}, are in {last.folder}."
        )
    return best
