"""What a terminal shows, for the few codes that Potluck and prompt_toolkit write."""

import re

_PIECE = re.compile(r"\x1b\[([?\d;]*) ?([A-Za-z])|(.)", re.DOTALL)


def shown(written, height=24):
    """Every line, with those that scrolled away. As on a terminal, the cursor can't reach them."""
    lines, row, column = [""], 0, 0
    for number, code, character in _PIECE.findall(written):
        count = int(number) if number.isdigit() else 1
        if character == "\n":
            row, column = row + 1, 0
            lines += [""] * (row + 1 - len(lines))
        elif character == "\r":
            column = 0
        elif character == "\b" or code == "D":
            column = max(0, column - count)
        elif character:
            lines[row] = lines[row][:column].ljust(column) + character + lines[row][column + 1 :]
            column += 1
        elif code == "A":
            row = max(row - count, len(lines) - height, 0)
        elif code == "C":
            column += count
        elif code in "JK":
            lines[row] = "" if number == "2" else lines[row][:column]
            if code == "J":
                lines[row + 1 :] = [""] * len(lines[row + 1 :])
    return "\n".join(line.rstrip() for line in lines).rstrip()
