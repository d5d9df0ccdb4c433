"""Writes the manual's tables of options from their declarations. `make docs` runs it.

A table goes between `<!-- make docs: NAME -->` and the next `<!-- end -->` of any page.
"""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from potluck.core.evolution import EvolveSettings
from potluck.core.options import Option, options_of
from potluck.core.plan import LoadOptions
from potluck.core.train_settings import TrainSettings
from potluck.disk import replacing
from potluck.node.settings import Settings

PAGES = sorted(Path(__file__).parent.glob("*.md"))
TABLES = {"up": Settings, "load": LoadOptions, "train": TrainSettings, "evolve": EvolveSettings}
MARKED = re.compile(r"(<!-- make docs: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def with_current_tables(text: str) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{_table(found[2])}\n", text)


def _table(name: str) -> str:
    rows = [("Flag", "Default", "Meaning"), *map(_row, options_of(TABLES[name]))]
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
    heading, *body = (f"| {line} |\n".replace("|  |", "| |") for line in lines)
    return "".join([heading, "|---|---|---|\n", *body])


def _row(option: Option) -> tuple[str, str, str]:
    value, default = option.metavar, option.default_text
    if get_origin(option.kind) is Literal:
        value = "|".join(map(str, get_args(option.kind)))
    if default and not option.flag.default:
        default = f"`{default}`"
    flag = f"`{option.command_flag} {value}`" if value else f"`{option.command_flag}`"
    return flag, default, option.description.removesuffix(".")


if __name__ == "__main__":
    for page in PAGES:
        old = page.read_text(encoding="utf-8")
        if (new := with_current_tables(old)) != old:
            with replacing(page) as file:
                file.write(new.encode())
            print(f"Updated {page.name}.")
