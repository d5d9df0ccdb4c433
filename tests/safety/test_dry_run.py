"""Odd metadata is refused with a typed error, or gives stages that cover the model.

FUZZ_ROUNDS=20000 makes a longer run. A failure names its round, which is also its seed.
"""

import os
import random
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest
from gguf import GGUFValueType as Type

from potluck.core.errors import BadModelError
from potluck.core.shape import ModelShape
from potluck.engine import layout, native
from potluck.engine.dry_run import DryRun, Findings
from potluck.models.gguf.header import Array, Header, Single
from tests.engine.child import in_child
from tests.support.blueprints import VARIANTS
from tests.support.random_models import random_header

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
ODD_VALUES = [
    None,
    *(Single(Type.UINT32, number) for number in (0, 1, 2, 3, 7, 513, 2**31, 2**32 - 1)),
    *(Single(Type.INT64, number) for number in (-1, 2**40)),
    Single(Type.FLOAT32, float("nan")),
    Single(Type.STRING, "seven"),
    Single(Type.BOOL, False),
    *(Array.of(Type.INT32, items) for items in ([], [1], [0] * 7, [-1] * 7, [3] * 8)),
    Array.of(Type.STRING, ["a"] * 8),
]


def forked_findings(header, _key):
    """The real dry run. A fork survives its aborts as a new process would, in far less time."""
    import resource

    with tempfile.TemporaryDirectory() as folder:
        question = layout.question_for(header, Path(folder, "model.gguf"))
        reply = Path(folder, "reply")
        if (child := os.fork()) == 0:
            try:
                resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
                reply.write_bytes(msgspec.msgpack.encode(DryRun(question).findings()))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        if not reply.exists():
            raise BadModelError("libllama refused it, or aborted.")
        return msgspec.msgpack.decode(reply.read_bytes(), type=Findings)


def accepted_rounds(rounds):
    native.start()
    layout._findings, accepted = forked_findings, 0
    for seed in range(rounds):
        print(f"In round {seed}", file=sys.stderr)
        chance = random.Random(seed)
        header = random_header(chance.choice(list(VARIANTS)), layers=7, tokenizer=False)
        keys = chance.sample(list(header.metadata), chance.choice([1, 1, 2]))
        changed = header.metadata | {key: chance.choice(ODD_VALUES) for key in keys}
        metadata = {key: value for key, value in changed.items() if value is not None}
        try:
            found = layout.layout_of(Header(metadata, header.tensors))
        except BadModelError:
            continue
        shape = msgspec.msgpack.decode(msgspec.msgpack.encode(found.shape), type=ModelShape)
        stages = pairwise((0, *shape.cuts, len(shape.layers)))
        assert {name for stage in stages for name in found.needed_by(*stage)} == {*found.weights}
        accepted += 1
    return accepted


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits memory as Linux does")
def test_odd_metadata_is_refused_or_gives_stages_that_cover_the_model():
    assert 0 < in_child(accepted_rounds, ROUNDS, GGML_NO_BACKTRACE="1") < ROUNDS
