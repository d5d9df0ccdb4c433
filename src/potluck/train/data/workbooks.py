"""Reads the rows of an Excel workbook, as its user sees them."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple

from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.train.data.fields import Columns, listed
from potluck.train.data.records import UNCOMPUTED, BadRow, CellError, Record, Where
from potluck.train.data.tables import TITLE_LINES, Table, no_columns

_LITERALS = re.compile(r'"[^"]*"|[\\_*].')  # The parts of a cell's format that are only shown.

_Row = tuple[int, list[object]]  # Its number, and its cells.


def workbook_records(path: Path, columns: Columns, notes: list[str]) -> Iterator[Record]:
    """Reads each visible sheet that has a header. A formula counts as its last value."""
    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and extensions.
    beginnings, left_out = [], []
    try:
        with (
            path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs misstate them.
                rows = enumerate(([*map(_cell, row)] for row in sheet.rows), 1)
                top = list(islice(rows, TITLE_LINES + 1))
                filled = [(n, [*map(str, cells)]) for n, cells in top if any(map(str, cells))]
                headers = [one for one in filled if columns.can_make_row(one[1])]
                if columns.numbered and filled:
                    headers = [(0, [str(n) for n in range(max(len(one[1]) for one in filled))])]
                beginnings += [listed(filter(None, cells)) for _, cells in filled[:1]]
                if not headers or sheet.sheet_state != "visible":
                    left_out += [sheet.title] if filled else []
                    continue
                # A title may well be the one word "Text".
                line, names = next((h for h in headers if sum(map(bool, h[1])) > 1), headers[0])
                table = Table(names, columns, Where(item=line), "Name each column.")
                for number, cells in _Markup(sheet).completed(chain(top[line:], rows)):
                    yield Record(Where(item=number), table.row(cells), sheet.title)
    except (BadRow, PotluckError):
        raise
    except Exception as error:  # Its zip and XML parsers raise kinds that share no other ancestor.
        raise InvalidRequestError(
            f"{path} can't be read as an Excel workbook ({error}). Save it again as .xlsx."
        ) from error
    if left_out and len(left_out) == len(beginnings):
        raise no_columns(path, f"It begins {beginnings[0]}")
    if left_out:
        notes.append(
            f"Sheets of {path.name} that are hidden or lack a header are left out: "
            f"{listed(left_out)}."
        )


def _cell(cell: Any) -> object:
    """Excel escapes a carriage return, keeps 15% as 0.15, and has no dates without a time."""
    if isinstance(value := cell.value, str):
        return CellError(value) if cell.data_type == "e" else value.replace("_x000D_", "")
    if type(value) in (int, float) and "%" in _LITERALS.sub("", cell.number_format):
        return f"{100 * value:.15g}%"
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    if isinstance(value, timedelta):  # Excel counts its hours past 24, and shows no days.
        minutes, seconds = divmod(abs(value), timedelta(minutes=1))
        shown = f"{minutes // 60}:{minutes % 60:02}:{seconds.total_seconds():06.3f}"
        return "-" * (value.days < 0) + shown.rstrip("0").rstrip(".")
    return "" if value is None else value


class _Markup:
    """What a sheet's XML says of cells that openpyxl gives as empty, when it streams them."""

    def __init__(self, sheet: Any) -> None:
        # Both are by row and then column, which count from 1.
        self._merged_down_to: dict[int, dict[int, int]] = {}
        self._uncomputed: dict[int, set[int]] = {}
        with sheet._get_source() as xml:
            for _, element in iterparse(xml):
                match element.tag.rpartition("}")[2]:
                    case "c" if element.find("{*}f") is not None and "r" in element.attrib:
                        if not element.findtext("{*}v") and element.get("t") != "str":
                            row, column = coordinate_to_tuple(element.attrib["r"])
                            self._uncomputed.setdefault(row, set()).add(column)
                    case "row":
                        element.clear()
                    case "mergeCell":
                        corners = [*map(coordinate_to_tuple, element.attrib["ref"].split(":"))]
                        row, column = corners[0]
                        self._merged_down_to.setdefault(row, {})[column] = corners[-1][0]

    def completed(self, rows: Iterable[_Row]) -> Iterator[_Row]:
        """A cell that is merged downwards stands in each of its rows that has anything else."""
        above: dict[int, tuple[int, object]] = {}  # By column, its last row and its value.
        for number, cells in rows:
            values = dict(enumerate(cells, 1))
            values |= dict.fromkeys(self._uncomputed.get(number, ()), UNCOMPUTED)
            above = {column: one for column, one in above.items() if one[0] >= number}
            if any(map(str, values.values())):
                values |= {column: value for column, (_, value) in above.items()}
            for column, last in self._merged_down_to.get(number, {}).items():
                above[column] = last, values.get(column, "")
            yield number, [values.get(at + 1, "") for at in range(max(values, default=0))]
