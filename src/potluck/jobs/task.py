"""The only foreign code that a job's processes run: the user's task file.

Reading one runs nothing. Only `load_task` does, and only where the node allows it. Libraries are
kept from downloading code of their own by `refuse_hub_code`.
"""

import contextlib
import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec import Struct

from potluck.core.errors import ForbiddenError, InvalidRequestError

MAX_BYTES = 1 << 20
_MAX_REPORT_CHARS = 4000
_MODULE = "potluck_task"


class TaskError(InvalidRequestError):
    """The task's own code failed. The message has its traceback; the caller adds the node."""


class TaskSource(Struct, frozen=True):
    """A task file's text, as it is sent to workers."""

    path: str  # On the submitting machine.
    text: str


def read_task(path: Path) -> TaskSource:
    try:
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{path} is not a file. Name the task's .py file.")
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(
            f"Can't read the task file {path}: {error.strerror}. Check its path."
        ) from None
    if len(raw) > MAX_BYTES:
        raise InvalidRequestError(
            f"{path} is larger than 1 MiB. Keep data out of the task file, and load it from there."
        )
    try:
        text = importlib.util.decode_source(raw)
    except (SyntaxError, UnicodeError):
        raise InvalidRequestError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        compile(text, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        detail = "".join(traceback.format_exception_only(error)).rstrip()
        raise TaskError(f"{path} is not valid Python:\n{_shortened(detail)}") from None
    return TaskSource(str(path), text)


class TaskFile(Struct, frozen=True):
    """A task file that has been run. Whatever its functions raise becomes a TaskError."""

    module: ModuleType
    name: str

    def has(self, function: str) -> bool:
        return callable(getattr(self.module, function, None))

    def require(self, *signatures: str) -> None:
        """Checks for functions, written as the user would, such as `fitness(model, seed)`."""
        if missing := [s for s in signatures if not self.has(s.partition("(")[0])]:
            raise TaskError(
                f"{self.name} lacks {' and '.join(missing)}. "
                f"It must define {', '.join(signatures)}."
            )

    def call(self, function: str, *arguments: Any) -> Any:
        with task_errors(f"{function}() in {self.name}"):
            return getattr(self.module, function)(*arguments)


def load_task(source: TaskSource, *, may_run_code: bool) -> TaskFile:
    """Runs the file's top level in this process, which must be one that can be thrown away."""
    if not may_run_code:
        raise ForbiddenError("This node runs no task files. Start it with --allow-code.")
    path = Path(source.path)
    module = ModuleType(_MODULE)
    module.__file__ = source.path
    sys.modules[_MODULE] = module  # Dataclasses look their module up.
    # Tracebacks then show its lines on machines that don't have the file.
    lines = source.text.splitlines(keepends=True)
    linecache.cache[source.path] = (len(source.text), None, lines, source.path)
    # It goes last, so that a file beside the task can't shadow a package that is imported later.
    sys.path.append(str(path.parent))
    with task_errors(path.name):
        exec(compile(source.text, source.path, "exec", dont_inherit=True), module.__dict__)
    return TaskFile(module, path.name)


@contextlib.contextmanager
def task_errors(what: str) -> Iterator[None]:
    """Whatever the block raises, `sys.exit` included, becomes a TaskError."""
    try:
        yield
    except TaskError:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, contextlib.__file__):
            frames = frames.tb_next
        trace = _shortened("".join(traceback.format_exception(type(error), error, frames)).rstrip())
        if isinstance(error, ModuleNotFoundError):
            raise TaskError(
                f"{what} needs the package {error.name}. Install it on that node.\n{trace}"
            ) from None
        raise TaskError(f"{what} raised {type(error).__name__}:\n{trace}") from None


def _shortened(text: str) -> str:
    half = _MAX_REPORT_CHARS // 2
    text = text.encode(errors="replace").decode()  # Lone surrogates can't be encoded.
    return text if len(text) <= _MAX_REPORT_CHARS else f"{text[:half]}\n...\n{text[-half:]}"


def refuse_hub_code() -> None:
    """From now on, `kernels` seems not to be installed. Its users all have code to fall back on.

    transformers would fetch layers through it in `from_pretrained`. bitsandbytes, which peft
    imports, would fetch a kernel when it is imported on some CPUs, or is used on Apple's GPUs.
    """
    modules: dict[str, Any] = sys.modules
    modules["kernels"] = None
    # Child processes inherit these. Without the first, transformers would raise.
    os.environ["USE_HUB_KERNELS"] = "NO"
    os.environ["LOCAL_KERNELS"] = "kernels-community/quantization-bitsandbytes=none"
