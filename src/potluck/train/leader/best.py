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
    """Before the job's end, one high loss may be chance, so it takes two that climb."""
    if (loss := history.validation_loss) is None:
        return
    step, lowest = min(history.validation, key=lambda point: point[1])
    recent = history.validation[-1 if ending else -2 :]
    if loss >= recent[0][1] > lowest + _RISE * abs(lowest):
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
            f"The result has the weights of step {best.step:,}, the trained ones with the lowest "
            f"validation loss. The last weights, of step {last.step:,}, are in {last.folder}."
        )
    history = best.record(History)
    before, after = dict(history.validation).get(0), history.validation_loss
    if before is not None and after is not None and after > before:
        status.note(
            f"Training made the model worse on the validation data: its loss was {before:.4g} at "
            f"the start, and {after:.4g} at best. Try a lower --lr, or check the data."
        )
    return best
