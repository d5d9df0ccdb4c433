"""The context of a drafter that reads a model's hidden states: an MTP layer, EAGLE-3 or DFlash."""

from collections.abc import Sequence
from ctypes import c_int32

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.memory import DRAFT_CONTEXT, OUTPUT_ROWS
from potluck.core.shape import StateReader
from potluck.engine.native.abi import Embedding
from potluck.engine.native.context import Context
from potluck.engine.native.model import Model

_ENCODE, _DECODE = 0, 1  # llama_process_type.

Vector = NDArray[np.float32]


class DraftContext(Context):
    """It has one sequence. Its rows take a state each, which only the extended batch can carry.

    A call takes at most OUTPUT_ROWS rows. The model may be the `target`'s own, and otherwise may
    borrow its embedding and output matrices.
    """

    def __init__(self, model: Model, reader: StateReader, threads: int, target: Context | None):
        self._extended: int | None = None
        self.reader, self.width = reader, model.vector_width
        devices = target and target.model.device_map.virtual
        if devices:
            devices.claim_operations(True)
        try:
            super().__init__(
                model,
                cells=DRAFT_CONTEXT,
                kv_type="f16",
                slots=1,
                threads=threads,
                rows=OUTPUT_ROWS,
                mtp=reader.kind == "mtp",
                other=target,
            )
        finally:
            if devices:
                devices.claim_operations(False)
        if reader.kind == "dflash":
            self._c.llama_set_causal_attn(self._handle, reader.causal)
        else:
            self.keep_states([self.FINAL])
        self._extended = self._c.llama_batch_ext_init(self._handle)

    def run_layer(
        self, start: int, tokens: Sequence[int], states: Sequence[Vector], *, logits: bool
    ) -> tuple[Vector | None, Vector]:
        """For MTP and EAGLE-3. Gives the last row's own state, and the logits of a lone row."""
        self._process(_DECODE, start, tokens, states, outputs=logits)
        state = self.states(self.FINAL, len(tokens))[-1]
        return self._logits(1)[0] if logits else None, state

    def encode(self, states: Sequence[Vector]) -> list[Vector]:
        """EAGLE-3 first narrows the model's states to its own width."""
        start = self._c.llama_memory_seq_pos_max(self._memory, 0) + 1
        self._process(_ENCODE, start, (), states, outputs=True)
        return list(self.states(self.FINAL, len(states)))

    def add_states(self, start: int, states: Sequence[Vector]) -> None:
        """DFlash makes its cache from the model's states alone."""
        self._process(_DECODE, start, (), states, outputs=False)

    def run_block(self, start: int, token: int) -> Vector:
        """DFlash's logits for each of the positions that follow `token`, all guessed at once."""
        masks = [self._c.llama_vocab_mask(self._c.llama_model_get_vocab(self.model.handle))]
        self._process(_DECODE, start, [token, *masks * (self.reader.block - 1)], (), outputs=True)
        logits = self._logits(self.reader.block)[self.reader.first_row :]
        self.remove(0, start)
        return logits

    def close(self) -> None:
        if self._handle:
            self._c.llama_batch_ext_free(self._extended)
        super().close()

    def _process(
        self,
        kind: int,
        start: int,
        tokens: Sequence[int],
        states: Sequence[Vector],
        *,
        outputs: bool,
    ) -> None:
        c, handle, batch = self._c, self._open(), self._extended
        is_mtp = self.reader.kind == "mtp"
        give = c.llama_batch_ext_set_embd_state if is_mtp else c.llama_batch_ext_set_embd_token
        c.llama_batch_ext_clear(batch)
        for row in range(len(tokens or states)):
            state = Embedding(states[row].ctypes.data, 1, len(states[row])) if states else None
            if tokens:
                taken = c.llama_batch_ext_add_token(batch, 0, tokens[row]) == row
                taken = taken and (state is None or give(batch, row, state))
            else:
                taken = c.llama_batch_ext_add_embd(batch, 0, state) == row
            if not taken:
                raise BadModelError("It doesn't fit this model's tokens or hidden states.")
            c.llama_batch_ext_set_pos(batch, row, (c_int32 * 4)(*[start + row] * 3))
            c.llama_batch_ext_set_output_logits(batch, row, outputs)
        self._log.clear()
        if status := c.llama_process(handle, kind, batch):
            raise self._failure(status)
