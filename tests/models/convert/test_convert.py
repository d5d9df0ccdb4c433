"""Streaming one tensor."""

import contextlib
import itertools
import math
import tracemalloc

import msgspec
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.engine.quantise import quantise
from potluck.models.convert import TensorConversion, convert
from potluck.models.convert.transform import Tiling, Transform
from potluck.models.gguf.header import TensorInfo

TENSOR = TensorInfo("t", (32, 8), Type.Q8_0.value)
RECIPE = TensorConversion("f", 0, 1024, "F32", head_rows=4)


def run(tensor, conversion, chunks):
    return b"".join(convert(tensor, conversion, chunks, quantise))


@pytest.mark.parametrize("chunk_bytes", [1021, 1 << 19, 1 << 30])
def test_blocks_equal_the_whole_whatever_the_chunks(chunk_bytes):
    rows = np.random.default_rng(0).standard_normal((24 * 200, 160)).astype(np.float16)
    order = [head + i // 2 + i % 2 * 12 for head in range(0, len(rows), 24) for i in range(24)]
    data = rows.tobytes()
    chunks = (data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))
    tensor = TensorInfo("t", rows.shape[::-1], Type.Q8_0.value)
    actual = run(tensor, TensorConversion("f", 0, len(data), "F16", head_rows=24), chunks)
    assert actual == quantise(rows[order].astype(np.float32), tensor.type)


def test_a_large_matrix_takes_little_memory():
    tensor = TensorInfo("t", (512, 150 * 1024), Type.Q8_0.value)
    source = itertools.repeat(b"\x80\x3f" * (MIB // 2), 150)
    tracemalloc.start()
    try:
        written = sum(
            map(len, convert(tensor, TensorConversion("f", 0, 150 * MIB, "BF16"), source, quantise))
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert written == tensor.nbytes
    assert peak < 32 * MIB


@pytest.mark.parametrize("chunks", [[], [bytes(1023)], [bytes(1025)], itertools.repeat(b"1234")])
def test_a_source_of_the_wrong_length(chunks):
    with pytest.raises(BadModelError, match="not 1024"):
        run(TENSOR, RECIPE, chunks)


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [(np.nan, Type.Q8_0, "NaN"), (-np.inf, Type.F32, "infinity"), (-1e5, Type.F16, ":BF16")],
)
def test_values_that_cannot_be_stored(value, kind, message):
    values = np.zeros(256, np.float32)
    values[77] = value
    with pytest.raises(BadModelError, match=message):
        run(TensorInfo("t", (32, 8), kind.value), RECIPE, [values.tobytes()])


@pytest.mark.parametrize(
    "change",
    [
        {"start": -1},
        {"length": 512},
        {"dtype": "I32"},
        {"head_rows": 1},
        {"head_rows": 6},
        {"head_rows": -2},
        {"values": (1.0,)},
        {"more": (("f", 0, 4),)},
        {"length": 1028, "more": (("f", 0, -4),)},
        {"dtype": "MXFP4"},
        {"transform": Transform(transposed=True)},
        {"transform": Transform(tiling=Tiling(2, 2, 4))},
    ],
)
def test_an_inconsistent_conversion_is_refused_before_reading(change):
    with pytest.raises(BadModelError, match="inconsistent"):
        convert(TENSOR, msgspec.structs.replace(RECIPE, **change), [], quantise)


@given(
    dims=st.lists(st.sampled_from([-32, 0, 2, 32, 256]), max_size=3),
    kind=st.sampled_from([-1, 0, 1, 8, 12, 16, 30, 999]),
    head_rows=st.sampled_from([0, 2, 3, 32, 1 << 40]),
    values=st.sampled_from([(), (1.0, 2.0), (1e300, float("nan"))]),
)
def test_any_conversion_gives_the_right_size_or_a_clear_error(dims, kind, head_rows, values):
    tensor = TensorInfo("t", tuple(dims), kind)
    length = 0 if values else 2 * abs(int(np.prod(dims)))
    with contextlib.suppress(BadModelError):
        data = run(
            tensor, TensorConversion("f", 0, length, "F16", head_rows, values), [bytes(length)]
        )
        assert len(data) == tensor.nbytes


_SMALL = st.sampled_from([-1, 0, 1, 2, 32])


@settings(max_examples=1000)
@given(
    dims=st.lists(st.sampled_from([1, 2, 32, 64]), min_size=1, max_size=3),
    kind=st.sampled_from([Type.F32, Type.Q8_0, Type.MXFP4]),
    head_rows=st.sampled_from([0, 0, 2]),
    transform=st.builds(
        Transform,
        transposed=st.booleans(),
        run_values=st.sampled_from([-1, 0, 1, 2, 3, 32, 64, 1 << 62]),
        half=st.integers(0, 2),
        tiling=st.none() | st.builds(Tiling, _SMALL, _SMALL, _SMALL, st.booleans()),
    ),
)
def test_any_transform_gives_the_right_size_or_a_clear_error(dims, kind, head_rows, transform):
    tensor = TensorInfo("t", tuple(dims), kind.value)
    dtype, size = ("MXFP4", tensor.nbytes) if kind == Type.MXFP4 else ("F16", 2 * math.prod(dims))
    length = size * transform.tensors
    conversion = TensorConversion("f", 0, length, dtype, head_rows, transform=transform)
    with contextlib.suppress(BadModelError):
        assert len(run(tensor, conversion, [bytes(length)])) == tensor.nbytes
