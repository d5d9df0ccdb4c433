"""Seeded damage to valid input: to its bytes, or to one value of a well-formed document."""

import copy
import re

_NUMBERS = [0, 1, -1, 2, 3, 255, 65536, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
_ODD = [
    *_NUMBERS,
    0.5,
    -1e308,
    1e308,
    1e-320,
    None,
    True,
    "",
    " ",
    "\0",
    "../x",
    "9" * 5000,
    "\u0130",
]
_ODD += [[], {}, [[]], [None], [0] * 300, [""], {"": {}}, {"type": None}]
_MARKS = [
    b"[" * 2000,
    b"\x91" * 2000,
    b"\\ud800",
    b"9" * 5000,
    b"1e999",
    b"nan",
    b"\xff",
    b"%",
    b"\0",
]


def mutate_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, span = random.randint(0, len(data)), random.choice([1, 2, 4, 8])
        match random.randrange(6):
            case 0:
                data[at : at + 1] = random.randbytes(1)
            case 1:
                data[at : at + span] = (random.choice(_NUMBERS) % 256**span).to_bytes(
                    span, "little"
                )
            case 2:
                del data[at : at + random.choice([span, len(data)])]
            case 3:
                data[at:at] = random.choice(_MARKS)
            case 4:
                start = random.randint(0, len(data))
                data[at:at] = data[start : start + 8 * span]
            case 5 if found := re.compile(rb'\d+|"[^"]*"').search(data, at):
                data[found.start() : found.end()] = repr(random.choice(_ODD)).encode()
    return bytes(data)


def mutate_value(random, value):
    """A copy with one of its parts dropped, or replaced by something odd or by a sibling."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
        return random.choice(_ODD)
    value = copy.copy(value)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key, luck = random.choice(keys), random.random()
    if luck < 0.1:
        del value[key]
    elif luck < 0.2:
        value[key] = value[random.choice(keys)]
    else:
        value[key] = mutate_value(random, value[key])
    return value
