import logging
from contextlib import ExitStack

import pytest

from tests.mesh.rig import Rig


@pytest.fixture
def rig(tmp_path, caplog):
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)
    # The mesh's threads log what they can't raise.
    errors = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not [record for record in errors if not record.msg.startswith("The handler of")]
