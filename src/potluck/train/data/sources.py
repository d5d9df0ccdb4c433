"""The files that --data names: itself, those in a folder, or those of a data set on the hub."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, errors

from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError
from potluck.core.train_settings import DATA_SET
from potluck.models.hub.client import settings_from_environment
from potluck.models.names import is_relative_file
from potluck.train.data.fields import listed

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".md")
_ABOUT_THE_DATA = ("readme", "license", "licence", "changelog", "dataset_info", "dataset_infos")
_TRAIN = {"train", "training"}
_VALIDATION = {"validation", "valid", "val", "dev", "eval"}
_TEST = {"test", "testing"}
_MOST_LISTED = 8


def files_of(
    source: str, notes: list[str], report: Callable[[str], None], *, validation: bool = False
) -> list[Path]:
    """Adds to `notes` which files it took and which it left out."""
    path = Path(source)
    if not path.is_absolute() and (named := DATA_SET.fullmatch(source)):
        return _download(named, notes, report, validation)
    if not path.is_dir():
        return [path]
    chosen = _choose(source, _names_in(path), "", notes, validation)
    return [path / name for name in chosen]


def _names_in(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InvalidRequestError(f"{error.filename} can't be read: {error.strerror}.")

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A job's own --out may lie among its data.
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not Path(parent, name, ".potluck-job").exists()
        ]
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return names


def _words(name: str) -> set[str]:
    return set(re.split(r"[^a-z]+", name.lower()))


def _choose(
    source: str, names: Iterable[str], part: str, notes: list[str], validation: bool
) -> list[str]:
    """Where files are named for their splits, it takes one split. `part` is from org/repo:PART."""
    # Excel keeps a ~$ file beside one that is open.
    every = sorted(name for name in names if not re.search(r"(^|/)(\.|~\$)", name))
    files = {name: PurePosixPath(name.lower().removesuffix(".gz")) for name in every}
    chosen = [
        n for n, f in files.items() if f.suffix in _SUFFIXES and f.stem not in _ABOUT_THE_DATA
    ]
    for word in filter(None, part.split("/")):
        # A folder of that very name comes before files whose names only include the word.
        chosen = [name for name in chosen if word in name.split("/")] or [
            name for name in chosen if re.search(rf"(^|[/_.-]){re.escape(word)}([/_.-]|$)", name)
        ]
    if validation:
        splits = ([n for n in chosen if _words(n) & split] for split in (_VALIDATION, _TEST))
        chosen = next(filter(None, splits), chosen)
    elif any(_words(name) & _TRAIN for name in chosen):
        others = _VALIDATION | _TEST
        chosen = [name for name in chosen if _words(name) & _TRAIN or not _words(name) & others]
    if not chosen:
        raise InvalidRequestError(
            f"{source} has no data files, whose names end in {', '.join(_SUFFIXES)}. Its files: "
            f"{listed(every, _MOST_LISTED)}. Give --data once for each that you want."
        )
    rest = sorted({*every} - {*chosen})
    left_out = f" Left out: {listed(rest, _MOST_LISTED)}." if rest else ""
    notes.append(f"From {source}: {listed(chosen, _MOST_LISTED)}.{left_out}")
    return chosen


def _download(
    named: re.Match[str],
    notes: list[str],
    report: Callable[[str], None],
    validation: bool,
) -> list[Path]:
    repo, revision, part = named["repo"], named["revision"], named["part"] or ""
    hub = settings_from_environment()
    api = HfApi(hub.endpoint, token=hub.token or None)
    where: dict[str, Any] = {"repo_type": "dataset", "cache_dir": hub.cache}
    fetch = partial(api.hf_hub_download, repo, **where)
    try:
        if hub.offline:
            cached = api.snapshot_download(
                repo, revision=revision, allow_patterns=[], local_files_only=True, **where
            )
            commit, names = Path(cached).name, _names_in(Path(cached))
        else:
            commit = str(api.dataset_info(repo, revision=revision, timeout=60).sha)
            names = api.list_repo_files(repo, repo_type="dataset", revision=commit)
        label = f"{repo}@{commit}" + (", as far as it is cached" if hub.offline else "")
        chosen = _choose(label, filter(is_relative_file, names), part, notes, validation)
        subsets = sorted({str(PurePosixPath(name).parent) for name in chosen})
        if len(subsets) > 1 and _words(part) <= {"", *_TRAIN, *_VALIDATION, *_TEST}:
            raise InvalidRequestError(
                f"{repo} has several subsets: {listed(subsets)}. Name one, as in "
                f"--data {repo}:{subsets[-1]}."
            )
        paths = []
        for number, name in enumerate(chosen, 1):
            report(f"downloading {repo}: file {number} of {len(chosen)}")
            paths.append(Path(fetch(name, revision=revision, local_files_only=hub.offline)))
    except PotluckError:
        raise
    except errors.GatedRepoError as error:
        raise InvalidRequestError(
            f"{repo} is gated. Accept its terms at {hub.endpoint}/datasets/{repo}, and set "
            "HF_TOKEN to a token of that account."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise InvalidRequestError(
            f"{named[0]} is neither a file here nor a data set on {hub.endpoint}. Check the "
            "spelling. A private data set needs HF_TOKEN."
        ) from error
    except Exception as error:  # Its transports raise kinds that share no other ancestor.
        raise UnavailableError(
            f"Can't get the data set {repo} from {hub.endpoint}: "
            f"{str(error).partition(chr(10))[0].rstrip('.')}. Check the network and the disk. "
            "With HF_HUB_OFFLINE=1, only what was downloaded before is used."
        ) from error
    return paths
