"""install.sh and the portable engine, for a user with an empty home."""

import os
import shlex
import subprocess

import pytest

from tests.platforms.mixed import check_both_orders
from tests.product.asking import succeed
from tests.support import releases
from tests.support.nodes import Nodes

pytestmark = [pytest.mark.platforms, pytest.mark.timeout(3600)]


def test_the_invitations_line_installs_and_joins_then_upgrades_and_uninstalls(whole, tmp_path):
    (home := tmp_path / "a user").mkdir()
    (home / ".profile").write_text(profile := "export MINE=1\n")
    with releases.release(releases.engine("cpu")) as (url, variables), Nodes(tmp_path) as nodes:
        first = nodes.start("first", env=variables)
        nodes.wait_ready()
        line = succeed(first, "invite")["install"]["Linux or macOS"]

        user = dict.fromkeys(os.environ) | releases.index_variables() | variables
        user |= {"HOME": str(home), "PATH": "/usr/bin:/bin", "POTLUCK_SECRET": None}
        del user["POTLUCK_RELEASE"]  # It follows from where the wheel came from.
        user.pop("POTLUCK_CACHE", None)
        # The line takes no flags of `up`, so the node's settings go in variables.
        settings = "POTLUCK_NAME=$3 POTLUCK_PORT=$5 POTLUCK_MESH_PORT=$7"
        script = f"export {settings} POTLUCK_BIND=127.0.0.1 POTLUCK_NO_DISCOVERY=1; "
        script += f"exec setsid bash -c {shlex.quote(line)}"
        new = nodes.start("new", env=user, peers=[], potluck=["bash", "-c", script, "-"])
        try:
            nodes.wait_ready(timeout_s=600)
            assert "portable cpu build" in new.log() and "Self-test passed" in new.log()
            check_both_orders(first, new, whole, layers=10)
            mapped = {entry.path for child in new.children() for entry in child.memory_maps()}
            assert any("potluck-engines" in path and "ggml-cpu-" in path for path in mapped)
            assert any("potluck-app/python" in path for path in mapped)
        finally:
            os.killpg(new.process.pid, 15)

        def shell(command):
            given = {name: value for name, value in user.items() if value}
            done = subprocess.run(["sh", "-lc", command], env=given, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout + done.stderr

        again = shell(f"curl -LsSf {url}/install.sh | sh")
        assert "Self-test passed" in again and "Trying" not in again
        assert shell("potluck --version").startswith("potluck 0.")
        assert (home / ".profile").read_text().count("Potluck") == 1
        shell(f"curl -LsSf {url}/install.sh | sh -s -- --uninstall")
    assert (home / ".profile").read_text().strip() == profile.strip()
    assert not [*home.glob(".local/bin/*"), *home.glob(".local/share/potluck-app")]
    assert (new.home / "identity.json").exists()
