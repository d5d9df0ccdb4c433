"""A second context on a model, which runs only its layer for multi-token prediction."""

from collections.abc import Sequence
from ctypes import byref, c_int32, memmove

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.memory import BATCH_ROWS, DRAFT_CONTEXT
from potluck.engine.native.abi import Embedding
from potluck.engine.native.context import Context
from potluck.engine.native.graph import GraphHook
from potluck.engine.native.model import Model

_DECODE = 1  # LLAMA_PROCESS_TYPE_DECODE.

Vector = NDArray[np.float32]


class MtpContext(Context):
    """It has one sequence. Its rows take a state each, which only the extended batch can carry."""

    def __init__(self, model: Model, threads: int) -> None:
        self._extended: int | None = None
        self._hook = GraphHook(lambda _: None)  # It makes room for the virtual devices' tensors.
        devices = model.device_map.virtual
        if devices:
            devices.claim_operations(True)
        try:
            super().__init__(
                model,
                cells=DRAFT_CONTEXT,
                kv_type="f16",
                slots=1,
                threads=threads,
                rows=BATCH_ROWS,
                hook=self._hook,
                mtp=True,
            )
        finally:
            if devices:
                devices.claim_operations(False)
        self.width = model.vector_width
        self.keep_states()
        self._extended = self._c.llama_batch_ext_init(self._handle)

    def run_layer(
        self, start: int, tokens: Sequence[int], states: Sequence[Vector], *, logits: bool
    ) -> tuple[Vector | None, Vector]:
        """The last row's logits, if they are wanted, and its own state."""
        c, handle, batch = self._c, self._open(), self._extended
        c.llama_batch_ext_clear(batch)
        for position, (token, state) in enumerate(zip(tokens, states, strict=True), start):
            row = c.llama_batch_ext_add_token(batch, 0, token)
            c.llama_batch_ext_set_pos(batch, row, byref(c_int32(position)))
            given = Embedding(state.ctypes.data, 1, len(state))
            if not c.llama_batch_ext_set_embd_state(batch, row, given):
                raise BadModelError("libllama's MTP layer takes no state of this model's width.")
        c.llama_batch_ext_set_output_logits(batch, len(tokens) - 1, logits)
        self._log.clear()
        if status := c.llama_process(handle, _DECODE, batch):
            raise self._failure(status)
        state = self.states(len(tokens))[-1]
        if not logits:
            return None, state
        output = np.empty(self._vocabulary, np.float32)
        memmove(output.ctypes.data, c.llama_get_logits(handle), output.nbytes)
        return output, state

    def close(self) -> None:
        if self._handle:
            self._c.llama_batch_ext_free(self._extended)
        super().close()
