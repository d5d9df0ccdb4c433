"""What the HTTP API needs of a node."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Protocol

from potluck.core.administration import ConfigView, LogView, PruneView, Value
from potluck.core.aliases import Alias
from potluck.core.jobs import JobSpec, JobView
from potluck.core.plan import LoadOptions
from potluck.core.requests import ChatEvent, ChatRequest, Embeddings, EmbedRequest, Tokens
from potluck.core.views import Check, ClusterView, ModelView, NodeView, ProgressEvent, ProposalView
from potluck.models.manifest import Manifest
from potluck.planner.cluster_file import ClusterFile


class Backend(Protocol):
    """The node, as the routes see it. Closing one of its generators cancels that work."""

    def cluster(self) -> ClusterView: ...

    def models(self) -> list[ModelView]: ...

    def aliases(self) -> list[Alias]: ...

    async def set_alias(self, alias: Alias) -> Alias:
        """Gives it as it is kept, with its model's full name."""

    async def remove_alias(self, name: str) -> None: ...

    async def target(self, model: str) -> tuple[str, Alias | None]:
        """The full spelling of a model's name, and the alias if it was one."""

    async def defaults(self, model: str) -> Alias:
        """What a request for this name gets where it sets nothing."""

    def expiries(self) -> dict[str, float]:
        """When idle models will be unloaded, in seconds since 1970, by their names."""

    async def prepare(self, model: str, context: int | None, keep_alive_s: float | None) -> None:
        """Loads a model as a request would, and waits until it serves."""

    async def manifest(self, model: str) -> Manifest:
        """The manifest of a model in some member's store. This downloads nothing."""

    async def reasons(self, manifest: Manifest) -> bool:
        """Whether the model's chat template has reasoning."""

    def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]: ...

    async def count_tokens(self, request: ChatRequest) -> int: ...

    async def render(self, request: ChatRequest) -> str: ...

    async def tokenize(
        self, model: str, text: str | tuple[int, ...], *, add_special: bool
    ) -> Tokens:
        """Given token ids, it only adds their bytes."""

    async def embed(self, request: EmbedRequest) -> Embeddings: ...

    def invitation(self) -> str:
        """The command that joins another machine to the cluster."""

    def load(self, model: str, options: LoadOptions | None) -> AsyncGenerator[ProgressEvent]: ...

    def pull(self, model: str) -> AsyncGenerator[ProgressEvent]: ...

    async def unload(self, model: str) -> str: ...

    async def remove(self, model: str, node: str | None = None) -> tuple[int, list[str]]:
        """Gives the bytes freed, and the absent members that will remove it when they return.

        Given an alias and no node, it removes only that.
        """

    async def prune(self, *, last_copies: bool, dry_run: bool) -> PruneView: ...

    async def config(self, node: str | None) -> ConfigView: ...

    async def configure(self, node: str | None, key: str, value: Value) -> ConfigView: ...

    async def logs(self, node: str | None, after_us: int, lines: int) -> LogView: ...

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: ClusterFile | None
    ) -> ProposalView: ...

    async def pause(self, node: str | None, device: str | None, for_s: float | None) -> NodeView:
        """None means this node, all of its devices, and until it is resumed."""

    async def resume(self, node: str | None, device: str | None) -> NodeView: ...

    async def doctor(self) -> list[Check]: ...

    async def rotate(self, keep: Sequence[str]) -> dict[str, str]:
        """Changes the secret for the members in `keep`. Returns why it failed on any of them."""

    def home(self) -> Path:
        """The folder that holds the owner's token."""

    async def submit(self, spec: JobSpec) -> JobView: ...

    def jobs(self) -> list[JobView]: ...

    def job(self, id: str) -> JobView: ...

    async def cancel_job(self, id: str) -> JobView: ...
