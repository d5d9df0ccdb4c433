"""A multiple-choice row's choices as text, labelled so that an answer such as B or 2 names one."""

import re
from string import ascii_uppercase
from typing import Any

from potluck.train.data.records import BadRow, Unsupported, parsed

_LONGEST_LABEL = 3


def choices_text(given: object, answer: object) -> str:
    """Takes a list, an object from labels to texts, or an object with a list of each, as in ARC."""
    choices = parsed(given)
    if isinstance(given, str) and not isinstance(choices, list | dict):
        return given
    labels: list[Any] | None = None
    if isinstance(choices, dict):
        texts, named = choices.get("text"), choices.get("label")
        if isinstance(texts, list) and isinstance(named, list) and len(texts) == len(named):
            labels, choices = named, texts
        elif all(len(label) <= _LONGEST_LABEL for label in choices):
            # Parquet gives every row the keys of all rows.
            filled = {label: text for label, text in choices.items() if text is not None}
            labels, choices = list(filled), list(filled.values())
    if not isinstance(choices, list | tuple) or any(isinstance(c, list | dict) for c in choices):
        raise BadRow(
            "its choices aren't a list of texts. Make them one, or name the part that is, as in "
            "--columns choices=options.text. --columns options= ignores a field of that name."
        )
    texts = list(map(str, choices))
    labels = _checked_labels(labels, texts, answer) if labels else _labels(texts, answer)
    return "\n".join(map("{}. {}".format, labels, texts) if labels else texts)


def _checked_labels(own: list[Any], texts: list[str], answer: object) -> list[Any]:
    """The row's own labels, unless they are letters and its answer is a place."""
    key = _key(answer).upper()
    if key in (str(each).upper() for each in (*own, *texts)):
        return own
    # Where a column is blank, a place among the others isn't the one that the answer means.
    if own == list(ascii_uppercase[: len(own)]):
        return _labels(texts, answer) or own
    if len(key) == 1:
        raise _no_such_choice(key)
    return own


def _labels(texts: list[str], answer: object) -> list[str]:
    """Gives none if the answer is a choice's own text, or the choices have labels already."""
    key = _key(answer)
    if len(key) > _LONGEST_LABEL:
        return []
    numbers, letters = list(map(str, range(len(texts)))), list(ascii_uppercase[: len(texts)])
    # A number beside texts is a place, even if one of the texts has the same digits.
    if key in texts and (isinstance(answer, str) or key not in numbers):
        return []
    if any(re.match(rf"\W*{re.escape(key)}[.):]\D", text, re.IGNORECASE) for text in texts):
        return []
    if key == str(len(texts)):
        raise Unsupported(
            f"its answer is {key} of {key} choices, so this file counts them from 1, and Potluck "
            "counts from 0. Write the answers as letters, or as the right choices' texts."
        )
    if key in numbers:
        return numbers
    if len(key) == 1 and key.upper() in ascii_uppercase[len(texts) :]:
        raise _no_such_choice(key)
    return letters if key.upper() in letters and len(letters) == len(texts) else []


def _key(answer: object) -> str:
    return str(answer).strip(" ().").removesuffix(".0")


def _no_such_choice(key: str) -> BadRow:
    return BadRow(f"its answer, {key}, is none of its choices. Correct it, or add that choice.")
