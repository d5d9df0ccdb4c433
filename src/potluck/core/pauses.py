"""A pause, which gives a device back to its owner, and how it is put to users."""

from collections.abc import Collection, Mapping
from datetime import datetime

from msgspec import Struct

LONGEST_PAUSE_S = 366 * 86400


class Pause(Struct, frozen=True):
    """Why one device runs no stage and no worker. It is stored as it is."""

    by: str = ""  # The node on which a user asked for it. Empty if its own node yielded unasked.
    until: float | None = None  # Seconds since 1970. Without it, the pause lasts until it is ended.
    reason: str = ""  # Why its node yielded, as a clause.


def describe_pauses(node: str, pauses: Mapping[str, Pause], devices: Collection[str]) -> str:
    """A sentence for each pause, given by device. `devices` are all that the node has."""
    sentences = []
    for pause in dict.fromkeys(pauses.values()):
        paused = [device for device in pauses if pauses[device] == pause]
        who = node if len(paused) == len(devices) else f"{node}'s {' and '.join(paused)}"
        if pause.reason:
            sentences.append(f"{who} paused because {pause.reason}, and returns when that is over.")
            continue
        until = "someone runs `potluck resume`"
        if pause.until is not None:
            until = datetime.fromtimestamp(pause.until).astimezone().strftime("%H:%M %Z on %d %B")
            until += ", or until `potluck resume`"
        where = "by its user" if pause.by == node else f"from {pause.by}"
        sentences.append(f"{who} was paused {where} until {until}.")
    return " ".join(sentences)
