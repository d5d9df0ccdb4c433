"""Starting a node: in this process, or in a new one that runs this module.

Every node runs in `running_node`. `run_node` gives a whole process to one, as `potluck up` does,
and `spawn_node` starts such a process, for a job or for the demo.

A background node holds `background.lock` from before it claims its home until it has released
it, and it stops when `background.stop` appears. That is how `potluck up` takes over from it.

Commands that only ask a node import this module too, so it imports the server and asyncio late.
"""

import contextlib
import gc
import io
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import IO, Literal

import filelock
from msgspec.structs import replace

from potluck.core.errors import PotluckError
from potluck.core.units import printable
from potluck.disk import writing
from potluck.node.configuration import Configuration
from potluck.node.home import Home
from potluck.node.logs import RECENT
from potluck.node.settings import Settings
from potluck.process.child import take_standard_input

HANDOVER_S = 60.0  # The longest wait for a background node to save its jobs and stop.
_SAVING_S = 25.0  # How long jobs may take to save on a node that has no --drain.
_USUAL_LOG_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}

# "up" is a node that the user started, and "command" lives inside one command or program.
# "jobs" runs in the background, resumes jobs whatever its settings, and stops once it is idle.
Purpose = Literal["up", "command", "jobs"]

log = logging.getLogger(__name__)


@contextlib.contextmanager
def running_node(
    settings: Settings, home: Home, purpose: Purpose, flags: Mapping[str, object] = {}
) -> Iterator[tuple[str, Future[None]]]:
    """Runs a node on a thread of its own. Gives its URL, and a future that ends with it.

    The calling thread stays free to take Ctrl-C, which works alike on every system. If it
    leaves by SystemExit, as on SIGTERM, requests may finish first; a second signal ends that wait.
    """
    import asyncio

    from potluck.node import server

    ensure_engine()
    with home.claim(), server.listen(settings) as listener:
        url = server.url_of(settings, listener)
        started: Future[None] = Future()
        ended: Future[None] = Future()
        loop = asyncio.new_event_loop()
        leaving = asyncio.Event()
        saving_s = settings.drain if purpose == "up" else _SAVING_S
        background = purpose == "jobs"
        task = loop.create_task(
            server.serve(settings, flags, home, listener, started, leaving, saving_s, background)
        )

        def run() -> None:
            try:
                loop.run_until_complete(task)
                ended.set_result(None)
            except asyncio.CancelledError:
                ended.set_result(None)
            except BaseException as error:
                (ended if started.done() else started).set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            _wait_for(started)
            home.url.write(url)
            try:
                yield url, ended
            except SystemExit:
                loop.call_soon_threadsafe(leaving.set)
                _wait_for(ended)
                raise
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


def run_node(
    settings: Settings,
    home: Home,
    purpose: Literal["up", "jobs"],
    *,
    flags: Mapping[str, object] = {},
    on_up: Callable[[str], None] = lambda _: None,
    until_input_closes: bool = False,
) -> None:
    """Gives this process to a node, and returns when that has stopped. `on_up` gets its URL."""
    start_logging(as_json=purpose == "up" and settings.log_format == "json")
    if until_input_closes:
        threading.Thread(target=_stop_at_eof, args=(take_standard_input(),), daemon=True).start()

    # Modules are never garbage, so collecting during and after their import only takes time.
    gc.disable()
    import_module("potluck.node.server")
    gc.freeze()
    gc.enable()

    with contextlib.ExitStack() as stack:
        if purpose == "jobs":
            stack.enter_context(filelock.FileLock(home.background_lock, timeout=2))
            home.background_stop.unlink(missing_ok=True)
        else:
            stop_background_node(home)
        stack.enter_context(contextlib.suppress(KeyboardInterrupt, SystemExit))
        url, ended = stack.enter_context(running_node(settings, home, purpose, flags))
        on_up(url)
        while purpose == "jobs" and not wait([ended], timeout=0.5).done:
            if home.background_stop.exists():
                raise SystemExit
        _wait_for(ended)


def spawn_node(
    purpose: Literal["up", "jobs"], log_path: Path, environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts a node's process, which takes its home and settings from its environment.

    A node for jobs outlives this process and its terminal. Any other stops when its input closes,
    which the system sees to even if this process is killed.
    """
    ensure_engine()  # Here, where the user sees its progress.
    detached = purpose == "jobs"
    with writing(log_path):
        log_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with log_path.open("wb") as log_file:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "potluck.node.launch", purpose],
                stdin=subprocess.DEVNULL if detached else subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=environment,
                start_new_session=detached,
                # On Windows it then has no console that could be closed, and nor has any child.
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0) if detached else 0,
            )


def ensure_engine() -> None:
    """Installs one if there is none, as for the first command after `pip install`."""
    from potluck.ggml.location import find_engine

    if find_engine() is None:
        from potluck.install.engines import install_missing_engine

        install_missing_engine(lambda line: print(printable(line), file=sys.stderr, flush=True))


def implicit_settings(home: Home) -> Settings:
    """For a node that the user didn't start. It loads only what is needed and doesn't drain.

    It opens no port to the network unless this machine belongs to a cluster.
    """
    settings = replace(Configuration(home).load(), host="127.0.0.1", port=0)
    settings = replace(settings, no_restore=True, no_standby=True, drain=0, load=())
    if is_member(home, settings):
        return settings
    return replace(settings, bind="127.0.0.1", mesh_port=0, no_discovery=True)


def is_member(home: Home, settings: Settings) -> bool:
    """Whether this machine belongs to a cluster, or its settings would join it to one."""
    from potluck.mesh.identity import belongs_to_cluster

    return bool(
        belongs_to_cluster(home.path)
        or settings.peer
        or settings.join
        or settings.secret_file
        or os.environ.get("POTLUCK_SECRET")
    )


def has_background_node(home: Home) -> bool:
    if not home.background_lock.exists():
        return False
    try:
        with filelock.FileLock(home.background_lock, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return False


def stop_background_node(home: Home) -> None:
    """Has a background node pause its jobs and stop, so that the caller's node can resume them."""
    if not has_background_node(home):
        return
    log.info("Taking over from the node that was started for a job.")
    deadline = time.monotonic() + HANDOVER_S
    with contextlib.suppress(OSError):  # Claiming the home will then say what is wrong.
        while has_background_node(home) and time.monotonic() < deadline:
            home.background_stop.touch()
            time.sleep(0.1)


def prepare_process() -> None:
    """Sets the signals, encodings and thread limits of a command's process or a node's."""
    # Idle BLAS threads would only take memory: the kernels are libllama's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A process that a script starts with `&` would otherwise ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def start_logging(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler, RECENT], format="%(message)s")
    logging.getLogger("potluck").setLevel(logging.INFO)
    logging.captureWarnings(True)


class _TextFormatter(logging.Formatter):
    """A log for people, without any control codes that a message holds."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # Further lines are indented, so that no message can pass for the start of another.
        text = printable(super().format(record)).replace("\n", "\n" + " " * 9)
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{text}"


class _JsonFormatter(logging.Formatter):
    """One JSON object a line. What a record is given as `extra` is added to its object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {k: v for k, v in vars(record).items() if k not in {*_USUAL_LOG_FIELDS, *entry}}
        return json.dumps(entry | extra, default=str)


def _wait_for(future: Future[None]) -> None:
    """Waits in short spells, since Windows delivers Ctrl-C only between them."""
    while not future.done():
        wait([future], timeout=0.25 if sys.platform == "win32" else 1)
    future.result()


def _stop_at_eof(pipe: IO[bytes]) -> None:
    while os.read(pipe.fileno(), 1024):
        pass
    signal.raise_signal(signal.SIGTERM)


def _main() -> None:
    prepare_process()
    home = Home.default()
    try:
        if sys.argv[1] == "jobs":
            run_node(implicit_settings(home), home, "jobs")
        else:
            run_node(Configuration(home).load(), home, "up", until_input_closes=True)
    except filelock.Timeout:
        pass  # Another command started a background node first, and that one serves both.
    except PotluckError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
