"""libmtmd, which turns a picture into tokens and rows of embeddings for one model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p, memmove
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError, InvalidRequestError, PotluckError
from potluck.core.hardware import CPU
from potluck.engine.native.abi import LogCallback, fields
from potluck.engine.native.backends import device_handle
from potluck.engine.native.library import capture_log, log_callback
from potluck.engine.native.model import Model
from potluck.ggml import SharedLibrary

_P = c_void_p


class ProjectorParams(Structure):
    """`mtmd_context_params`"""

    _fields_ = fields(
        (c_bool, "use_gpu"),
        (_P, "device"),
        (c_bool, "print_timings"),
        (c_int, "n_threads"),
        (_P, "image_marker media_marker"),
        (c_int, "flash_attn_type"),
        (c_bool, "warmup"),
        (c_int, "image_min_tokens image_max_tokens"),
        (_P, "cb_eval cb_eval_user_data"),
        (c_int, "batch_max_tokens"),
        (_P, "progress_callback progress_callback_user_data"),
    )


class InputText(Structure):
    """`mtmd_input_text`"""

    _fields_ = fields(
        (c_char_p, "text"), (c_size_t, "text_len"), (c_bool, "add_special parse_special")
    )


class DecoderPosition(Structure):
    """`mtmd_decoder_pos`"""

    _fields_ = fields((c_uint32, "t x y z"))


_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "mtmd_bitmap_free": (None, _P),
    "mtmd_bitmap_init": (_P, c_uint32, c_uint32, c_char_p),
    "mtmd_context_params_default": (ProjectorParams,),
    "mtmd_decode_use_mrope": (c_bool, _P),
    "mtmd_decode_use_non_causal": (c_bool, _P, _P),
    "mtmd_encode_chunk": (c_int, _P, _P),
    "mtmd_free": (None, _P),
    "mtmd_get_marker": (c_char_p, _P),
    "mtmd_get_output_embd": (_P, _P),
    "mtmd_image_tokens_get_decoder_pos": (DecoderPosition, _P, c_int, c_size_t),
    "mtmd_init_from_file": (_P, c_char_p, _P, ProjectorParams),
    "mtmd_input_chunk_get_n_pos": (c_int, _P),
    "mtmd_input_chunk_get_n_tokens": (c_size_t, _P),
    "mtmd_input_chunk_get_tokens_image": (_P, _P),
    "mtmd_input_chunk_get_tokens_text": (_P, _P, _P),
    "mtmd_input_chunks_free": (None, _P),
    "mtmd_input_chunks_get": (_P, _P, c_size_t),
    "mtmd_input_chunks_init": (_P,),
    "mtmd_input_chunks_size": (c_size_t, _P),
    "mtmd_log_set": (None, LogCallback, _P),
    "mtmd_support_vision": (c_bool, _P),
    "mtmd_tokenize": (c_int, _P, _P, _P, _P, c_size_t),
}


@cache
def _mtmd() -> SharedLibrary:
    try:
        library = SharedLibrary(_PROTOTYPES, "mtmd")
    except PotluckError as error:
        raise PotluckError(
            f"This node's engine can't read pictures ({error}) An engine from `potluck engine "
            "install --compile` can."
        ) from error
    library.mtmd_log_set(log_callback(), None)
    return library


class Tile(NamedTuple):
    """A picture, or a part of one, as the language model takes it."""

    embeddings: NDArray[np.float32]
    # M-RoPE's four positions of each row, if the tile were at position 0, and then at 1.
    positions: NDArray[np.int32] | None
    span: int  # How many positions it takes, which with M-RoPE is fewer than its rows.
    causal: bool


class Projector:
    """One thread may encode while another divides pictures."""

    def __init__(self, path: str, model: Model, device: str, threads: int, rows: int) -> None:
        """Rows that attend to each other must share a batch, so they are kept to `rows`."""
        c = self._c = _mtmd()
        self._width = model.input_width
        params = c.mtmd_context_params_default()
        params.use_gpu, params.n_threads = device != CPU, threads
        params.device = device_handle(device) if device != CPU else None
        params.print_timings = params.warmup = False
        self._handle = self._open(path, model, params)
        if c.mtmd_decode_use_non_causal(self._handle, None):
            c.mtmd_free(self._handle)
            params.image_max_tokens = rows
            self._handle = self._open(path, model, params)
        if not c.mtmd_support_vision(self._handle):
            raise BadModelError("This model's projector isn't for pictures. Choose another model.")

    def _open(self, path: str, model: Model, params: ProjectorParams) -> int:
        log = capture_log()
        if not (handle := self._c.mtmd_init_from_file(os.fsencode(path), model.handle, params)):
            raise BadModelError(
                f"libmtmd can't load this model's projector ({log.problems()}). Fetch the model "
                "again, or choose another."
            )
        return int(handle)

    @contextmanager
    def divided(self, width: int, height: int, rgb: bytes) -> Iterator[list[list[int] | int]]:
        """The tokens that mark a picture and its tiles, and between them a handle of each tile."""
        c, log = self._c, capture_log()
        marker = c.mtmd_get_marker(self._handle)
        text = InputText(marker, len(marker), False, True)
        bitmap, chunks = _P(c.mtmd_bitmap_init(width, height, rgb)), c.mtmd_input_chunks_init()
        try:
            if c.mtmd_tokenize(self._handle, chunks, byref(text), byref(bitmap), 1):
                raise InvalidRequestError(
                    f"A picture of {width} by {height} pixels can't be read ({log.problems()}). "
                    "Resize it."
                )
            count = c.mtmd_input_chunks_size(chunks)
            yield [self._part(c.mtmd_input_chunks_get(chunks, index)) for index in range(count)]
        finally:
            c.mtmd_input_chunks_free(chunks)
            c.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: int) -> list[int] | int:
        if self._c.mtmd_input_chunk_get_tokens_image(chunk):
            return chunk
        count = c_size_t()
        address = self._c.mtmd_input_chunk_get_tokens_text(chunk, byref(count))
        return list((c_int * count.value).from_address(address)) if count.value else []

    def rows(self, tile: int) -> int:
        return int(self._c.mtmd_input_chunk_get_n_tokens(tile))

    def encode(self, tile: int) -> Tile:
        c, handle, rows, log = self._c, self._handle, self.rows(tile), capture_log()
        if c.mtmd_encode_chunk(handle, tile):
            raise PotluckError(f"The projector failed ({log.problems()}). Send a smaller picture.")
        embeddings = np.empty((rows, self._width), np.float32)
        memmove(embeddings.ctypes.data, c.mtmd_get_output_embd(handle), embeddings.nbytes)
        positions = None
        if c.mtmd_decode_use_mrope(handle):
            image = c.mtmd_input_chunk_get_tokens_image(tile)
            ask = c.mtmd_image_tokens_get_decoder_pos
            found = [[ask(image, start, row) for row in range(rows)] for start in (0, 1)]
            positions = np.array([[(p.t, p.y, p.x, p.z) for p in each] for each in found], np.int32)
        causal = not c.mtmd_decode_use_non_causal(handle, tile)
        return Tile(embeddings, positions, c.mtmd_input_chunk_get_n_pos(tile), causal)
