"""The file that libllama is given in place of a model: its header, and holes for the weights."""

from collections.abc import Mapping
from pathlib import Path

from potluck.core.errors import DiskError
from potluck.core.shape import TINY_TENSOR_BYTES, TensorLocation
from potluck.engine import native
from potluck.models.files import read_range
from potluck.models.gguf.format import encode_header
from potluck.models.gguf.header import Array, Header

_MERGES = "tokenizer.ggml.merges"


def write_skeleton(
    path: Path,
    header: Header,
    locations: Mapping[str, TensorLocation],
    *,
    tokenizes: bool,
    whole: bool = False,
) -> None:
    """Of the tensors in `locations`, only the tiny ones are written, unless it is to be `whole`.

    A model that never `tokenizes` is spared the merges, which are most of a tokenizer's memory.
    """
    # A skeleton is one file, however many parts its model came in.
    metadata = {key: item for key, item in header.metadata.items() if not key.startswith("split.")}
    if not tokenizes and isinstance(merges := metadata.get(_MERGES), Array):
        metadata[_MERGES] = Array(merges.item_type, 0, b"")
    preamble, offsets, size = encode_header(Header(metadata, header.tensors))
    try:
        with path.open("wb") as file:
            native.allow_holes(file)
            file.write(preamble)
            for tensor in header.tensors:
                at = locations.get(tensor.name)
                if at and (whole or tensor.nbytes <= TINY_TENSOR_BYTES):
                    file.seek(offsets[tensor.name])
                    file.writelines(read_range(Path(at.path), at.offset, tensor.nbytes))
            file.seek(size)  # On Windows, `truncate` would write every zero.
            file.write(b"\0")
    except OSError as error:
        raise DiskError(
            f"Can't write {path}: {error.strerror}. Set TMPDIR to a folder with some free space, "
            "on a file system that has sparse files (not FAT or exFAT)."
        ) from error
