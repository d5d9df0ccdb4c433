"""Those of a manifest's files that the hub has. An adapter's may be in two repositories."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from potluck.models.hub.client import HubClient, HubSettings
from potluck.models.hub.repository import HubFiles
from potluck.models.manifest import Manifest


class HubReader:
    """Without `settings`, it has nothing."""

    def __init__(
        self, manifest: Manifest, settings: HubSettings | None, pulse: Callable[[], None]
    ) -> None:
        self._stack = ExitStack()
        self._places: dict[str, tuple[HubFiles, str]] = {}
        for prefix, source in manifest.sources().items():
            if settings and not source.origin.is_path:
                client = HubClient(settings, source.origin.source)
                self._stack.callback(client.close)
                files = HubFiles(client, source.revision, source.files, {}, pulse)
                self._stack.callback(files.close)
                self._places |= {prefix + file: (files, file) for file in source.files}

    def has(self, name: str) -> bool:
        return name in self._places

    def stream(self, name: str, start: int, length: int, ahead_to: int = 0) -> Iterator[bytes]:
        files, file = self._places[name]
        return files.stream(file, start, length, ahead_to)

    def close(self) -> None:
        self._stack.close()
