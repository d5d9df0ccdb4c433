"""Finding the node that a command or a program should ask, and starting one if none runs."""

import contextlib
import math
import subprocess
import sys
import time
from collections.abc import Iterator

from potluck.client.client import Client
from potluck.client.transport import named_url
from potluck.core.errors import UnavailableError
from potluck.core.jobs import JobSpec
from potluck.jobhost.store import JobStore, real_out
from potluck.node import launch
from potluck.node.configuration import Configuration
from potluck.node.home import Home

_POLL_S = 0.1
_FIRST_LINK_S = 3.0  # How long a new node waits for its first link to another member.
_NEXT_LINK_S = 1.0


@contextlib.contextmanager
def connect() -> Iterator[Client]:
    """A client of the running node, or of one that lives in this program until the block ends."""
    if client := find():
        with client:
            yield client
        return
    home = Home.default()
    settings = launch.implicit_settings(home)
    began = time.time()
    try:
        with (
            launch.running_node(settings, home, "command") as (url, _),
            Client(url, settings.api_key) as client,
        ):
            if launch.is_member(home, settings):
                _wait_for_members(client)
            yield client
    finally:
        views = [record.view for record in JobStore(home.path).read()]
        if any(view.started_at > began and not view.ended for view in views):
            note = "A job was started on this node. It goes on in the background: `potluck jobs`."
            print(note, file=sys.stderr)
            _start_in_background(home).close()


def find() -> Client | None:
    """A client of the running node, if there is one."""
    client = Client()
    if client.is_up():
        return client
    if named_url():
        raise UnavailableError(
            f"No node answers at {client.url}. Check POTLUCK_URL; a node listens to other machines "
            "only with --host and --api-key."
        )
    # A background node may be starting or stopping.
    home, deadline = Home.default(), time.monotonic() + launch.HANDOVER_S
    while launch.has_background_node(home) and time.monotonic() < deadline:
        if found := _client_if_up(home):
            return found
        time.sleep(_POLL_S)
    return None


def running() -> Client:
    """As `find`, for what makes no sense without a running node."""
    if client := find():
        return client
    raise UnavailableError(
        "No node is running on this machine. Start one with `potluck up`, or set POTLUCK_URL "
        "to another machine's."
    )


def running_or_background(spec: JobSpec | None = None) -> Client:
    """For a job, which must outlive the command. `spec` is the one that will be submitted."""
    if client := find():
        return client
    # Imported here, so that commands that only ask a node start quickly.
    from potluck.engine.installation import has_extra, without_extra

    if spec and not has_extra():
        raise without_extra("This machine")
    home = Home.default()
    settings = Configuration(home).load()
    if spec and (spec.resume or spec.overwrite):
        # The new node would otherwise resume that folder's job by itself, with its old settings.
        store = JobStore(home.path)
        for record in store.read():
            if real_out(record.spec) == real_out(spec):
                store.cancel(record)
    client = _start_in_background(home)
    if launch.is_member(home, settings):
        _wait_for_members(client)
    return client


def wait_until_up(
    process: subprocess.Popen[bytes],
    home: Home,
    api_key: str | None = None,
    timeout_s: float = math.inf,
) -> Client | None:
    """A client of the node that `spawn_node` started, or None if that fails to start."""
    deadline = time.monotonic() + timeout_s
    while (client := _client_if_up(home, api_key)) is None:
        # The process also exits when another background node was quicker, which serves as well.
        failed = process.poll() is not None and not launch.has_background_node(home)
        if failed or time.monotonic() > deadline:
            break
        time.sleep(_POLL_S)
    return client


def _start_in_background(home: Home) -> Client:
    log_path = home.path / "background.log"
    if client := wait_until_up(launch.spawn_node("jobs", log_path), home):
        return client
    lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
    raise UnavailableError(f"A node couldn't be started. {''.join(lines[-1:])}")


def _client_if_up(home: Home, api_key: str | None = None) -> Client | None:
    if url := home.url.read():
        client = Client(url, api_key)
        if client.is_up():
            return client
        client.close()
    return None


def _wait_for_members(client: Client) -> None:
    """Waits until the number of links between members has stopped growing."""
    count, deadline = 0, time.monotonic() + _FIRST_LINK_S
    while time.monotonic() < deadline:
        time.sleep(_POLL_S)
        if (now := len(client.status().links)) > count:
            count, deadline = now, time.monotonic() + _NEXT_LINK_S
    if count == 0:
        print("No other member answered, so this machine works alone.", file=sys.stderr)
