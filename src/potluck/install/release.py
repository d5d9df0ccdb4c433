"""A release is a URL or a folder with the install scripts, wheels, and an index of those."""

import html
import json
import os
import re
import shlex
import subprocess
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit
from urllib.request import url2pathname

import httpx
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from potluck.core.errors import UnavailableError

RELEASE_VARIABLE = "POTLUCK_RELEASE"
_LATEST = "/releases/latest/download"
_TIMEOUT = httpx.Timeout(30, connect=10)
_GITHUB = re.compile(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?(?:/archive/.*|/)?$")


def release_url() -> str | None:
    """That of the wheel that Potluck came in, or the latest one of its repository on GitHub."""
    if given := os.environ.get(RELEASE_VARIABLE):
        return given.rstrip("/") if "://" in given else Path(given).absolute().as_uri()
    origin = json.loads(distribution("potluck").read_text("direct_url.json") or "{}")
    url = urldefrag(str(origin.get("url", ""))).url  # uv keeps the SHA-256 there.
    if url.endswith(".whl"):
        return url.rpartition("/")[0]
    if url.startswith("file:"):
        url = _remote_of(_path_of(url))
    found = _GITHUB.search(url)
    return f"https://github.com/{found[1]}{_LATEST}" if found else None


def _remote_of(clone: Path) -> str:
    with suppress(OSError):
        if (clone / ".git").exists():
            asked = ["git", "-C", str(clone), "remote", "get-url", "origin"]
            return subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    return ""


def install_lines(code: str) -> dict[str, str]:
    """For each kind of system, the line that installs Potluck and joins with that invitation."""
    release = release_url() or ""
    # A repository's latest release may be another version than this clone, or not exist.
    if not release.startswith("http") or release.endswith(_LATEST):
        return {
            "Linux or macOS, in a copy of Potluck's folder": f"sh install.sh --join {code}",
            "Windows, in a copy of Potluck's folder": (
                f"powershell -ExecutionPolicy Bypass -File install.ps1 -Join {code}"
            ),
        }
    quoted = "'" + release.replace("'", "''") + "'"
    return {
        "Linux or macOS": (
            f"curl -LsSf {shlex.quote(f'{release}/install.sh')} | "
            f"sh -s -- --from {shlex.quote(release)} --join {code}"
        ),
        "Windows, in PowerShell": (
            f"$r = {quoted}; & ([scriptblock]::Create((irm $r/install.ps1))) -From $r -Join {code}"
        ),
    }


def find_wheel(index: str, name: str, version: str) -> str:
    """The link on that page to the wheel that suits this machine best, with its SHA-256.

    pip could read the page itself, but not as GitHub serves it, and it would take an unhashed link.
    """
    ranks = {tag: rank for rank, tag in enumerate(sys_tags())}
    suitable = []
    for href in re.findall(r"""href=["']([^"']+)""", _read(index), re.IGNORECASE):
        link = urljoin(index, html.unescape(href))
        with suppress(InvalidWheelFilename):
            file = unquote(urlsplit(link).path.rpartition("/")[2])
            its_name, its_version, _, tags = parse_wheel_filename(file)
            if (its_name, its_version.public) == (name, version):
                suitable += [(ranks[tag], link) for tag in tags if tag in ranks]
    if not suitable:
        raise UnavailableError(f"{index} has no {name} {version} for this system.")
    _, link = min(suitable)
    if not re.search("#sha256=[0-9a-f]{64}$", link):
        raise UnavailableError(f"{index} gives no SHA-256 for it, so it can't be verified.")
    return link


def _read(url: str) -> str:
    try:
        if url.startswith("file:"):
            return _path_of(url).read_text("utf-8", errors="replace")
        response = httpx.get(url, timeout=_TIMEOUT, follow_redirects=True)
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(f"{url} can't be reached ({error}).") from None
    if not response.is_success:
        raise UnavailableError(f"{url} answered {response.status_code}.")
    return response.text


def _path_of(url: str) -> Path:
    parts = urlsplit(url)  # A Windows share has a host.
    return Path(url2pathname(f"//{parts.netloc}{parts.path}" if parts.netloc else parts.path))
