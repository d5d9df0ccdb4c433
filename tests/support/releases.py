"""Releases of Potluck on loopback, and the portable engines and tools that go in them."""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import platformdirs

from deploy.engine import build

CACHE = platformdirs.user_cache_path("potluck-tests") / "engines"
UV_VERSION = re.findall(r"uv_version=(\S+)", (build.ROOT / "install.sh").read_text())[0]


class _Handler(SimpleHTTPRequestHandler):
    def guess_type(self, _):
        return "application/octet-stream"  # As GitHub serves every file of a release.

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    handler = functools.partial(_Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def conda(name, platform, *packages):
    """A cached folder with those packages of conda-forge."""
    prefix = CACHE / name
    if not (prefix / ".complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
        channel = ["--override-channels", "--channel", "conda-forge", "--platform", platform]
        subprocess.run([*create, *channel, *packages], check=True)
        (prefix / ".complete").touch()
    return prefix


def tools():
    """A newer glslang writes shaders that the SPIR-V tools of any shaderc refuse."""
    vulkan = ("libvulkan-headers", "libvulkan-loader", "spirv-headers")
    return conda("tools", "linux-64", "shaderc=2025.5", "glslang=16.1", *vulkan, "actionlint")


def engine(backend, cross=None, extra=()):
    """The wheel of a portable engine, which takes some minutes to build the first time."""
    name = f"potluck_engine_{backend}-{build.VERSION}-py3-none-{build.platform_tag(cross)}.whl"
    wheel = CACHE / "wheels" / name
    return wheel if wheel.exists() else build.build(backend, CACHE, wheel.parent, cross, extra)


def libraries(wheel):
    """The folder of a wheel's libraries, unpacked."""
    folder = CACHE / "unpacked" / wheel.stem
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder / "llama_cpp/lib"


@contextmanager
def release(*wheels):
    """Serves a release with those engines, and in place of GitHub, uv and a Python for it.

    Gives the release's URL, and the variables that send the install scripts to this server.
    """
    with tempfile.TemporaryDirectory() as name, serving(name) as url:
        folder = Path(name)
        for each in (*wheels, _mirror() / "astral-sh", _mirror() / "python.tar.gz"):
            (folder / each.name).symlink_to(each)
        build.write_release(folder, url)
        build.write_index(folder)
        python = {"name": "cpython", "os": "linux", "libc": "gnu", "prerelease": ""}
        python |= {"arch": {"family": "x86_64"}, "major": 3, "minor": 12, "patch": 0}
        python |= {"url": f"{url}/python.tar.gz", "sha256": _sha256(folder / "python.tar.gz")}
        (folder / "pythons.json").write_text(json.dumps({"cpython-3.12.0": python}))
        yield (
            url,
            {
                "POTLUCK_RELEASE": url,
                "UV_INSTALLER_GITHUB_BASE_URL": url,
                "UV_PYTHON_DOWNLOADS_JSON_URL": f"{url}/pythons.json",
            },
        )


def _mirror():
    """uv's archives, packed anew from its wheels, and conda-forge's Python in place of uv's."""
    mirror = CACHE / f"mirror-{UV_VERSION}"
    if (mirror / "python.tar.gz").exists():
        return mirror
    downloads = mirror / "astral-sh/uv/releases/download" / UV_VERSION
    downloads.mkdir(parents=True, exist_ok=True)
    linux, windows = "uv-x86_64-unknown-linux-gnu", "uv-x86_64-pc-windows-msvc"
    with tempfile.TemporaryDirectory() as work:
        for target, platform in (("linux", "manylinux2014_x86_64"), ("windows", "win_amd64")):
            pip_install(Path(work, target), platform, f"uv=={UV_VERSION}")
        with tarfile.open(downloads / f"{linux}.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(Path(work, "linux/bin/uv"), f"{linux}/uv")
        with zipfile.ZipFile(downloads / f"{windows}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(Path(work, "windows/bin/uv.exe"), "uv.exe")
    for file in (downloads / f"{linux}.tar.gz", downloads / f"{windows}.zip"):
        Path(f"{file}.sha256").write_text(f"{_sha256(file)} *{file.name}\n")
    with tarfile.open(mirror / "python.partial", "w:gz", compresslevel=1) as archive:
        archive.add(conda("python-linux", "linux-64", "python=3.12"), "python")
    (mirror / "python.partial").rename(mirror / "python.tar.gz")
    return mirror


def pip_install(target, platforms, *words):
    """For another system's Python 3.12."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
    command += ["--python-version", "3.12", "--only-binary", ":all:", "--no-compile"]
    command += [f"--platform={each}" for each in platforms.split()]
    subprocess.run([*command, *words], check=True)


def index_variables():
    """Those with which pip, uv and the hub's client reach what they reach from here."""
    wanted = r"(?i)\w+_proxy|(pip|uv)_\w*(index\w*|cert)|ssl_cert_\w+|hf_endpoint"
    return {name: value for name, value in os.environ.items() if re.fullmatch(wanted, name)}


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
