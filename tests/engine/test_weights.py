"""Quantising rows and reading them back, against the gguf package's own arithmetic."""

import os

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.core.shape import EmbeddingMatrix, TensorLocation
from potluck.engine.quantise import quantise
from potluck.engine.vocabulary import EmbeddingRows

ROWS = np.random.default_rng(0).standard_normal((10, 512), np.float32)


def rows_of(path, offset, *shape, modified_ns=None):
    at = TensorLocation(str(path), offset, None, modified_ns)
    return EmbeddingRows(EmbeddingMatrix(at, *shape))


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_0, Type.Q4_0])
def test_simple_types_equal_the_gguf_packages(kind):
    assert quantise(ROWS[::2], kind) == quants.quantize(ROWS[::2].copy(), kind).tobytes()


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (Type.F32, 0),
        (Type.F16, 1e-3),
        (Type.BF16, 0.01),
        (Type.Q8_0, 0.01),
        (Type.Q6_K, 0.03),
        (Type.Q4_K, 0.1),
    ],
)
def test_a_table_is_read_back_by_row(tmp_path, kind, error):
    blocks = quantise(ROWS, kind)
    expected = quants.dequantize(np.frombuffer(blocks, np.uint8).reshape(10, -1), kind)
    assert np.linalg.norm(expected - ROWS) <= error * np.linalg.norm(ROWS)
    (tmp_path / "table").write_bytes(b"pad" + blocks)
    table = rows_of(tmp_path / "table", 3, kind, 512, 10)
    assert np.array_equal(table.rows([9, 0, 9]), expected[[9, 0, 9]])
    assert table.rows([]).shape == (0, 512)


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf, -1e30])
def test_a_broken_weight_is_refused(weight):
    rows = ROWS.copy()
    rows[7, 300] = weight
    with pytest.raises(BadModelError):
        quantise(rows, Type.Q4_K)


@pytest.mark.parametrize(("kind", "width"), [(Type.Q4_K, 96), (Type.IQ2_XXS, 512), (999, 512)])
def test_an_impossible_format_is_refused(kind, width):
    with pytest.raises(BadModelError):
        quantise(ROWS[:, :width], kind)


def test_a_bad_table_or_token_is_refused(tmp_path):
    path = tmp_path / "table"
    with pytest.raises(DiskError):
        rows_of(path, 0, Type.F32, 512, 10)
    path.write_bytes(ROWS.tobytes())
    for offset, kind, width in ((1, Type.F32, 512), (0, 999, 512), (0, 4, 512), (0, Type.Q4_K, 32)):
        with pytest.raises(BadModelError):
            rows_of(path, offset, kind, width, 10)
    for token in (-1, 10):
        with pytest.raises(InvalidRequestError):
            rows_of(path, 0, Type.F32, 512, 10).rows([token])


def test_a_users_file_that_is_replaced_gives_no_more_rows(tmp_path):
    path = tmp_path / "table"
    path.write_bytes(ROWS.tobytes())
    os.utime(path, ns=(0, 0))
    table = rows_of(path, 0, Type.F32, 512, 10, modified_ns=0)
    path.write_bytes((ROWS + 1).tobytes())
    with pytest.raises(BadModelError, match="has changed"):
        table.rows([1])
