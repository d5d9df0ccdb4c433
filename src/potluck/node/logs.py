"""The latest lines of this process's log, for `potluck logs`."""

import logging
from collections import deque

from potluck.core.administration import MAX_LOG_LINES, LogLine
from potluck.core.units import printable

_MAX_LINE_CHARS = 4000  # All of the lines then fit one message of the mesh.


class RecentLog(logging.Handler):
    """Keeps the last lines in memory, so it works alike in a terminal and under any service."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = deque[LogLine](maxlen=MAX_LOG_LINES)
        self._dropped_us = 0  # The place of the last line that no longer fitted.

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record)).encode(errors="replace").decode()
        if len(text) > _MAX_LINE_CHARS:  # A traceback has its cause at the end.
            text = f"{text[: _MAX_LINE_CHARS // 2]} ... {text[-_MAX_LINE_CHARS // 2 :]}"
        if len(self._lines) == MAX_LOG_LINES:
            self._dropped_us = self._lines[0].at_us
        at_us = max(int(record.created * 1e6), self._lines[-1].at_us + 1 if self._lines else 0)
        self._lines.append(LogLine(at_us, record.levelname.lower(), text))

    def read(self, after_us: int, count: int) -> tuple[tuple[LogLine, ...], bool]:
        """The last `count` lines after that place, and whether others after it are left out."""
        new = [line for line in self._lines.copy() if line.at_us > after_us]
        return tuple(new[-count:]), len(new) > count or after_us < self._dropped_us


RECENT = RecentLog()
