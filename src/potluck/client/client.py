"""`potluck.Client`. docs/python.md is its manual, and what that names keeps working."""

import base64
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack
from urllib.parse import quote, urlencode

import msgspec
from msgspec.structs import replace

from potluck.client import transport
from potluck.client.answers import Answer, AnswerStream, OnText
from potluck.client.options import (
    ChatOptions,
    EvolveOptions,
    LoadOptions,
    Messages,
    ModelName,
    PlanOptions,
    absolute_name,
    chat_body,
    evolve_spec,
    load_body,
    training_spec,
)
from potluck.client.transport import Body, Transport
from potluck.core import views
from potluck.core.administration import ConfigView, LogView, PruneView, Value
from potluck.core.aliases import Alias, is_short
from potluck.core.errors import CancelledError, InvalidRequestError, UnavailableError
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.core.units import MIB
from potluck.core.views import Check, ClusterView, ModelView, PlacementView, Progress, ProposalView

_POLL_S = 0.5
_MAX_FILE_BYTES = 4 * MIB  # Above the node's limit on a cluster file, so the node refuses it.
_PROGRESS_EVENTS = msgspec.json.Decoder(views.ProgressEvent)

T = TypeVar("T")
OnStatus = Callable[[JobView], object]
OnProgress = Callable[[Mapping[str, Progress]], object]


class Client:
    """A cluster, through any one of its nodes. Threads may share it.

    `url` defaults to POTLUCK_URL, or else this machine's node, and `api_key` to POTLUCK_API_KEY,
    or else the one in config.toml. `timeout_s` is the longest silence to wait through.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeout_s: float = 600
    ) -> None:
        key = transport.default_api_key() if api_key is None else api_key
        named = url or transport.named_url()
        *recorded, last = [named] if named else transport.local_urls()
        for each in recorded:  # A node that was killed leaves its record behind.
            self._transport = Transport(each, key, timeout_s)
            if self.is_up():
                return
            self.close()
        self._transport = Transport(last, key, timeout_s)

    @property
    def url(self) -> str:
        return self._transport.url

    def is_up(self) -> bool:
        return self._transport.is_up()

    def status(self) -> ClusterView:
        """The nodes, their links, and who holds which layers."""
        return self.request("GET", "/v1/cluster", None, ClusterView)

    def models(self) -> list[ModelView]:
        """The models in the members' stores."""
        return self.request("GET", "/v1/cluster/models", None, dict[str, list[ModelView]])["models"]

    def aliases(self) -> list[Alias]:
        return self.request("GET", "/v1/cluster/aliases", None, dict[str, list[Alias]])["aliases"]

    def alias(
        self, name: str, model: ModelName, *, system: str | None = None, **parameters: Any
    ) -> Alias:
        """Names a model for the whole cluster. `parameters` are a Modelfile's, such as num_ctx."""
        given = {"name": name, "system": system, "parameters": parameters}
        return self.request(
            "POST", "/v1/cluster/alias", {"model": absolute_name(model), **given}, Alias
        )

    def remove_alias(self, name: str) -> None:
        self.request("POST", "/v1/cluster/unalias", {"model": name}, dict[str, Any])

    def full_name(self, model: ModelName) -> str:
        """The model that a short name or an alias means."""
        body = {"model": absolute_name(model)}
        return self.request("POST", "/v1/cluster/name", body, dict[str, str])["model"]

    def chat(
        self,
        model: ModelName,
        messages: Messages,
        *,
        system: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Answer:
        """The whole answer to a prompt or a conversation. A model in the store is loaded."""
        return self.stream(model, messages, system=system, **options).answer()

    def stream(
        self,
        model: ModelName,
        messages: Messages,
        *,
        system: str | None = None,
        on_reasoning: OnText | None = None,
        **options: Unpack[ChatOptions],
    ) -> AnswerStream:
        """As `chat`, but gives the text as it is generated."""
        body = chat_body(model, messages, system, options)
        return AnswerStream(self._transport, body, on_reasoning)

    def load(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[LoadOptions],
    ) -> tuple[PlacementView, ...]:
        """Fetches and loads a model, and keeps it. Gives its replicas, once one at least serves."""
        body = load_body(model, options, LoadOptions)
        return self._follow_progress("/v1/cluster/load", body, views.Loaded, on_progress).placements

    def prepare(
        self, model: ModelName, *, on_progress: OnProgress | None = None
    ) -> tuple[PlacementView, ...]:
        """As `load`, but it leaves a running model as it is, and the model may later be evicted."""
        body = {"model": absolute_name(model), "on_demand": True}
        return self._follow_progress("/v1/cluster/load", body, views.Loaded, on_progress).placements

    def unload(self, model: ModelName) -> str:
        """Frees a model's memory on every node. Gives its name as the cluster knew it."""
        body = {"model": absolute_name(model)}
        return self.request("POST", "/v1/cluster/unload", body, dict[str, str])["unloaded"]

    def pull(self, model: ModelName, *, on_progress: OnProgress | None = None) -> ModelView:
        """Fetches a whole model to this client's node."""
        body = {"model": absolute_name(model)}
        return self._follow_progress("/v1/cluster/pull", body, views.Pulled, on_progress).model

    def remove(self, model: ModelName, *, node: str | None = None) -> int:
        """Deletes a model from every member's store, or from one. Gives the bytes freed."""
        body = {"model": absolute_name(model), **_named(node)}
        return int(self.request("POST", "/v1/cluster/remove", body, dict[str, Any])["freed_bytes"])

    def prune(self, *, last_copies: bool = False, dry_run: bool = False) -> PruneView:
        """Deletes the copies of layers that no plan needs, but by default not a model's last."""
        body = {"last_copies": last_copies, "dry_run": dry_run}
        return self.request("POST", "/v1/cluster/prune", body, PruneView)

    def config(self, node: str | None = None) -> ConfigView:
        """The settings of this client's node, or of another member."""
        path = f"/v1/cluster/config?{urlencode(_named(node), errors='replace')}"
        return self._transport.request("GET", path, None, ConfigView, as_owner=True)

    def configure(self, key: str, value: Value, *, node: str | None = None) -> ConfigView:
        """Changes a setting, which that node then remembers. None forgets it."""
        body = {"key": key, "value": value, "node": node}
        return self._transport.request(
            "POST", "/v1/cluster/config", body, ConfigView, as_owner=True
        )

    def logs(self, node: str | None = None, *, lines: int = 100, after_us: int = 0) -> LogView:
        """The last lines of a member's log. To follow it, pass the last one's `at_us`."""
        query = urlencode({"lines": lines, "after_us": after_us, **_named(node)}, errors="replace")
        return self.request("GET", f"/v1/cluster/logs?{query}", None, LogView)

    def plan(
        self,
        model: ModelName,
        *,
        cluster: str | os.PathLike[str] | None = None,
        add: str | os.PathLike[str] | None = None,
        **options: Unpack[PlanOptions],
    ) -> ProposalView:
        """Where a model would run and how fast: here, on a file's machines, or on both (`add`)."""
        body = load_body(model, options, PlanOptions)
        if add is not None:
            if cluster is not None:
                raise InvalidRequestError(
                    "--add adds to the real cluster, and --cluster stands in for it. Give one."
                )
            cluster, body["add"] = add, True
        if cluster is not None:
            try:
                with Path(cluster).open("rb") as file:
                    body["cluster_file"] = base64.b64encode(file.read(_MAX_FILE_BYTES)).decode()
            except OSError as error:
                raise InvalidRequestError(f"Can't read {cluster}: {error.strerror}.") from error
            body["cluster_file_name"] = os.fspath(cluster)
        return self.request("POST", "/v1/cluster/plan", body, ProposalView)

    def train(
        self,
        model: ModelName | None = None,
        *,
        out: str | os.PathLike[str],
        resume: bool = False,
        overwrite: bool = False,
        wait: bool = True,
        on_status: OnStatus | None = None,
        **settings: Any,
    ) -> JobView:
        """As `potluck train`, with its flags as keywords and its times in seconds."""
        if model is not None and is_short(absolute_name(model)):
            model = self.full_name(model)
        spec = training_spec(out, {"model": model, **settings}, resume=resume, overwrite=overwrite)
        view = self.submit(spec)
        return self.wait_job(view.id, on_status=on_status) if wait else view

    def evolve(
        self,
        task: str | os.PathLike[str],
        *,
        out: str | os.PathLike[str],
        resume: bool = False,
        overwrite: bool = False,
        wait: bool = True,
        on_status: OnStatus | None = None,
        **options: Unpack[EvolveOptions],
    ) -> JobView:
        """As `potluck evolve`, with its flags as keywords."""
        view = self.submit(evolve_spec(task, out, options, resume=resume, overwrite=overwrite))
        return self.wait_job(view.id, on_status=on_status) if wait else view

    def submit(self, spec: JobSpec) -> JobView:
        """Starts a job, which goes on without this program. Only the node's owner may."""
        spec = replace(spec, out=str(Path(spec.out).expanduser().absolute()))
        with contextlib.suppress(OSError):
            spec = replace(spec, cwd=spec.cwd or str(Path.cwd()))
        body = msgspec.to_builtins(spec)
        return self._transport.request("POST", "/v1/jobs", body, JobView, as_owner=True)

    def jobs(self) -> list[JobView]:
        """Every member's, oldest first."""
        return self.request("GET", "/v1/jobs", None, dict[str, list[JobView]])["jobs"]

    def job(self, id: str) -> JobView:
        return self.request("GET", _job_path(id), None, JobView)

    def cancel_job(self, id: str) -> JobView:
        """Returns once the job has saved a checkpoint and ended."""
        return self.request("DELETE", _job_path(id), None, JobView)

    def wait_job(self, id: str, *, on_status: OnStatus | None = None) -> JobView:
        """The job, once it is done. Raises its error if it fails or is cancelled."""
        while True:
            view = self.job(id)
            if on_status:
                on_status(view)
            if view.ended:
                return succeeded(view)
            time.sleep(_POLL_S)

    def pause(
        self, node: str | None = None, *, device: str | None = None, for_s: float | None = None
    ) -> views.NodeView:
        """Gives a node, by default this client's, back to its owner. Returns once it is vacated."""
        body = {"node": node, "device": device, "for_s": for_s}
        return self.request("POST", "/v1/cluster/pause", body, views.NodeView)

    def resume(self, node: str | None = None, *, device: str | None = None) -> views.NodeView:
        """Ends a pause. The layers return a moment later."""
        body = {"node": node, "device": device}
        return self.request("POST", "/v1/cluster/resume", body, views.NodeView)

    def doctor(self) -> list[Check]:
        """Checks the node's build, devices and links."""
        return self.request("POST", "/v1/cluster/doctor", None, dict[str, list[Check]])["checks"]

    def request(self, method: str, path: str, body: Body | None, kind: type[T]) -> T:
        """Asks any other route that answers in JSON, and reads that as a `kind`."""
        return self._transport.request(method, path, body, kind)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def _follow_progress(
        self, path: str, body: Body, result: type[T], on_progress: OnProgress | None
    ) -> T:
        with contextlib.closing(self._transport.stream(path, body, _PROGRESS_EVENTS)) as events:
            for event in events:
                if isinstance(event, views.Failed):
                    raise event.error.error()
                if isinstance(event, result):
                    return event
                if isinstance(event, views.Working) and on_progress:
                    on_progress(event.parts)
        raise UnavailableError("The node stopped before it had finished. Start it, and try again.")


def succeeded(view: JobView) -> JobView:
    """Gives back a job that has ended well, and raises for one that failed or was cancelled."""
    if view.error:
        raise view.error.error()
    if view.state == "cancelled":
        raise CancelledError(f"Job {view.id} was cancelled. --resume continues it.")
    return view


def _named(node: str | None) -> dict[str, str]:
    return {} if node is None else {"node": node}


def _job_path(id: str) -> str:
    if not id.isalnum():
        raise no_such_job(id)
    return f"/v1/jobs/{quote(id)}"
