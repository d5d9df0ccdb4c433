"""A node's log on standard error: readable, or one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from potluck.cli.output import printable

_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " * (record.levelno >= logging.WARNING)
        # Further lines are indented, so that no message can pass for the start of another.
        text = printable(super().format(record)).replace("\n", "\n" + " " * 9)
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{text}"


class _Json(logging.Formatter):
    """What a record is given as `extra` is added to its object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {k: v for k, v in vars(record).items() if k not in {*_USUAL_FIELDS, *entry}}
        return json.dumps(entry | extra, default=str)


def start_logging(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Readable())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("potluck").setLevel(logging.INFO)
    logging.captureWarnings(True)
