"""Sets of ring orders, as graphs for the search to walk.

`orders[state]` lists the moves from a state: the device that takes the next stage, and the state
that follows, or HEAD if that stage is the last. State 0 is the start, moves lead to higher states,
no path repeats a device, and every path has at least two stages.
"""

from collections.abc import Sequence

HEAD = -1

Orders = list[list[tuple[int, int]]]


def any_order(devices: Sequence[int], including: int | None = None) -> Orders:
    """Every ring of these devices. A state is the set of those already used."""
    orders: Orders = []
    everyone = (1 << len(devices)) - 1
    needed = 0 if including is None else 1 << devices.index(including)
    for used in range(everyone):
        moves = []
        for place, device in enumerate(devices):
            after = used | 1 << place
            if after not in (used, everyone):
                moves.append((device, after))
            if used and after != used and after & needed == needed:
                moves.append((device, HEAD))
        orders.append(moves)
    return orders


def one_of_each(slots: Sequence[Sequence[int]]) -> Orders:
    """One device from each slot, in order."""
    return [
        [(device, place if place < len(slots) else HEAD) for device in slot]
        for place, slot in enumerate(slots, 1)
    ]


def some_of_each(slots: Sequence[Sequence[int]]) -> Orders:
    """At least one device from each slot, in order. A state is the last device used."""
    row = [(place, device) for place, slot in enumerate(slots) for device in slot]
    orders: Orders = []
    for state in range(len(row) + 1):
        current = row[state - 1][0] if state else -1
        moves = []
        for after, (place, device) in enumerate(row[state:], state + 1):
            if place <= current + 1:
                moves.append((device, after))
                if state and place == len(slots) - 1:
                    moves.append((device, HEAD))
        orders.append(moves)
    return orders
