"""Finding the node that a command should ask, or starting one inside the command."""

import contextlib
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from potluck.cli import background
from potluck.cli.output import note
from potluck.client.client import Client
from potluck.client.transport import named_url
from potluck.core.errors import UnavailableError
from potluck.core.jobs import JobSpec
from potluck.jobhost.store import JobStore, real_out
from potluck.node.home import Home
from potluck.node.settings import Settings, load_settings

_FINDING_MEMBERS_S = 3.0


def running() -> Client:
    client = find()
    if client is None:
        raise UnavailableError(
            "No node is running on this machine. Start one with `potluck up`, or set POTLUCK_URL "
            "to another machine's."
        )
    return client


@contextlib.contextmanager
def running_or_embedded() -> Iterator[Client]:
    if client := find():
        yield client
        return
    # Imported here, so that commands that only ask a node start quickly.
    from potluck.node.server import running_node

    home = Home.default()
    settings = passing_settings(home)
    began = time.time()
    try:
        with running_node(settings, home, purpose="command") as (url, _):
            client = Client(url, settings.api_key)
            if _is_member(home, settings):
                _wait_for_members(client)
            yield client
    finally:
        views = [stored.view for stored in JobStore(home.path).read()]
        if any(view.started_at > began and not view.ended for view in views):
            note("A job was started on this node. It goes on in the background: `potluck jobs`.")
            background.start(home).close()


@contextlib.contextmanager
def connect() -> Iterator[Client]:
    """A client of the running node, or of one that lives in this program until the block ends."""
    with running_or_embedded() as client, client:
        yield client


def running_or_background(spec: JobSpec | None = None) -> Client:
    """For a job, which must outlive the command. `spec` is the one that will be submitted."""
    if client := find():
        return client
    # Imported here, so that commands that only ask a node start quickly.
    from potluck.engine.installation import has_extra, without_extra

    if spec and not has_extra():
        raise without_extra("This machine")
    home = Home.default()
    settings = load_settings(home.config, {})
    if spec and (spec.resume or spec.overwrite):
        # Or the node would resume that folder's job by itself, and with its old settings.
        store = JobStore(home.path)
        for stored in store.read():
            if real_out(stored.spec) == real_out(spec):
                store.cancel(stored)
    client = background.start(home)
    if _is_member(home, settings):
        _wait_for_members(client)
    return client


def passing_settings(home: Home) -> Settings:
    """For a node that nobody asked for: it loads only what is needed, and waits for nobody."""
    settings = replace(load_settings(home.config, {}), host="127.0.0.1", port=0)
    settings = replace(settings, no_restore=True, no_standby=True, drain=0, load=())
    if _is_member(home, settings):
        return settings
    return replace(settings, bind="127.0.0.1", mesh_port=0, no_discovery=True)


def _is_member(home: Home, settings: Settings) -> bool:
    from potluck.mesh.identity import belongs_to_cluster

    return bool(
        belongs_to_cluster(home.path)
        or settings.peer
        or settings.join
        or settings.secret_file
        or os.environ.get("POTLUCK_SECRET")
    )


def find() -> Client | None:
    client = Client()
    if client.is_up():
        return client
    if named_url():
        raise UnavailableError(
            f"No node answers at {client.url}. Check POTLUCK_URL; a node listens to other machines "
            "only with --host and --api-key."
        )
    return background.settled(Home.default())


def _wait_for_members(client: Client) -> None:
    """Until the links between them have stopped growing in number, or none has turned up."""
    count, deadline = 0, time.monotonic() + _FINDING_MEMBERS_S
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if (now := len(client.status().links)) > count:
            count, deadline = now, time.monotonic() + 1
    if count == 0:
        note("No other member answered, so this machine works alone.")
