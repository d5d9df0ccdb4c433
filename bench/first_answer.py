"""60 s, over the time from the install line to an answer, in a bare Debian with no compiler.

The release, uv and uv's Python are on loopback. Python packages and the model come from where this
machine gets them, with empty caches. It needs root, debootstrap and micromamba.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.rig import machine
from bench.rig.compare import say
from tests.deploy import image
from tests.support import real_models, releases

GOAL_S = 60
USER = "1000:1000"


def run():
    machine.require_linux()
    wheel = releases.engine("cpu")
    with tempfile.TemporaryDirectory() as folder, releases.release(wheel) as (url, variables):
        image.run("cp", "--archive", _bare_debian(), root := Path(folder, "root"))
        assert not any(root.glob("usr/bin/*cc")) and not any(root.glob("usr/bin/python*"))
        (home := root / "home/user").mkdir()
        shutil.chown(home, 1000, 1000)
        lent = image.lend_network(root)
        variables |= releases.index_variables() | lent | {"SSL_CERT_FILE": lent["PIP_CERT"]}
        variables |= {"HOME": "/home/user", "PATH": "/usr/bin:/bin"}

        def timed(command):
            say(f"$ {command}")
            began = time.monotonic()
            shell = [*image.inside(root, variables, "/home/user", USER), "sh", "-lc", command]
            done = subprocess.run(
                shell, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
            )
            if done.returncode:
                sys.exit(f"It failed: {done.stdout}")
            return time.monotonic() - began, done.stdout

        install_s, _ = timed(f"curl -LsSf {url}/install.sh | sh")
        question = "'What is the capital of France?' --temperature 0"
        answer_s, answer = timed(f"potluck run {real_models.repository('135M')} {question}")
    assert "Paris" in answer, answer
    figures = {"install_s": install_s, "answer_s": answer_s, "answer": answer.strip()}
    return {"ratio": GOAL_S / (install_s + answer_s), **figures}


def _bare_debian():
    """Debian's smallest system, and the curl that the install line starts with."""
    root = releases.CACHE / "debian"
    if not root.exists():
        shutil.rmtree(partial := root.with_suffix(".partial"), ignore_errors=True)
        words = ["debootstrap", "--variant=minbase", "--include=curl", "bookworm", partial]
        subprocess.run(words, stdout=sys.stderr, check=True)
        partial.rename(root)
    return root
