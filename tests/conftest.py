"""Settings shared by every test, and how pytest-xdist's workers share the tests out."""

import compileall
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import potluck
from potluck.jobs.task import refuse_hub_code
from tests.support.nodes import ISOLATION, SHARED_CACHE, Nodes

os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, as OpenMP's would.
os.environ["POTLUCK_CACHE"] = str(SHARED_CACHE)  # Never the developer's own.
os.environ.update(ISOLATION)
refuse_hub_code()  # Some tests import peft themselves.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],  # Other workers may have the cores.
)
settings.load_profile("seeded")

_LONGEST = ("tests/product/", "tests/mesh/")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):
        return
    # Under PYTHONDONTWRITEBYTECODE, each of some hundreds of processes would compile the source.
    compileall.compile_dir(Path(potluck.__file__).parent, quiet=2)
    # An earlier run's findings would hide a change to the dry run.
    shutil.rmtree(SHARED_CACHE / "layouts", ignore_errors=True)
    if session.config.getoption("numprocesses", None):
        _measure_the_cpu()


def _measure_the_cpu():
    """Before the workers make it busy, since every node of every test plans by the result."""
    with tempfile.TemporaryDirectory() as folder, Nodes(folder) as nodes:
        nodes.start("a")
        nodes.wait_ready(timeout_s=300)


def pytest_collection_modifyitems(items):
    """Tests that share a cluster or a module's fixture go to one worker, so that it is made once.

    Short groups come last, to fill the gaps.
    """
    on_split = {item.path for item in items if "split" in item.fixturenames}
    ranks = {}
    for item in items:
        own_file = item.path.relative_to(item.config.rootpath).as_posix()
        if not own_file.startswith(_LONGEST):
            ranks[item], group = 3, own_file
        elif "split" in item.fixturenames or _shares_a_fixture(item):
            ranks[item], group = (0, "split") if item.path in on_split else (1, own_file)
        else:
            ranks[item], group = 2, None
        if group:
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=ranks.get)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through torch and transformers.


def _shares_a_fixture(item):
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(definition[-1].scope == "module" for definition in definitions)
