"""A repository's files into the Hugging Face cache, where serving and other tools find them."""

import errno
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from potluck.core.errors import DiskError, PotluckError, UnavailableError
from potluck.core.units import format_size
from potluck.core.views import Progress, Report
from potluck.disk import replacing
from potluck.models.hub.client import HubSettings
from potluck.models.hub.repository import HubCache
from potluck.models.inspection import ModelSource

_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def download(model: ModelSource, wanted: Collection[str], hub: HubSettings, report: Report) -> Path:
    """Returns the folder that has the wanted files. A local model has them already."""
    if model.name.is_path:
        return Path(model.name.source)
    repo, cache = model.name.source, HubCache(hub.cache)
    sizes = {file: model.files.sizes()[file] for file in wanted}
    paths = cache.paths(repo, model.revision, sizes)
    missing = sorted(sizes.keys() - paths.keys(), key=sizes.__getitem__)
    total, done = sum(sizes[file] for file in missing), 0

    class Bar(tqdm):
        """A progress bar that draws nothing, and reports to the job instead."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self._arrived = options.get("initial", 0)
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self._arrived += int(n or 0)
            report(Progress("downloading", min(done + self._arrived, total), total))

    fetch = partial(hf_hub_download, repo, revision=model.revision, cache_dir=hub.cache)
    for file in missing:
        report(Progress("downloading", done, total))
        try:
            path = fetch(file, endpoint=hub.endpoint, local_files_only=hub.offline, tqdm_class=Bar)
        except PotluckError:
            raise
        except Exception as error:  # Its transports raise kinds that share no other ancestor.
            raise _failure(model, file, hub, total, error) from error
        paths[file] = Path(path)
        done += sizes[file]
    snapshot = next(path.parent for file, path in paths.items() if "/" not in file)
    if model.is_main and cache.main_commit(repo) is None:
        # huggingface_hub notes this only when asked by branch. A resumed job needs the same commit.
        with suppress(OSError):
            (refs := snapshot.parents[1] / "refs").mkdir(exist_ok=True)
            with replacing(refs / "main") as ref:
                ref.write(model.revision.encode())
    return snapshot


def _failure(
    model: ModelSource, file: str, hub: HubSettings, total: int, error: Exception
) -> PotluckError:
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return DiskError(
            f"Can't write {format_size(total)} of {model.name} in {hub.cache}: {error.strerror}. "
            "Free some space, or set HF_HOME to another folder."
        )
    try:
        next(model.files.stream(file, 0, 1))  # Potluck's own client explains the hub's refusals.
    except PotluckError as worded:
        return worded
    return UnavailableError(
        f"Can't download {file} of {model.name} from {hub.endpoint}: "
        f"{str(error).partition(chr(10))[0]} Check the network, then try again."
    )
