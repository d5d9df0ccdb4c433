"""Reading one tensor out of libllama's graph, with no Python between the graph's nodes.

libllama's evaluation callback fires for every node of every batch. A back-end sampler is instead
shown the graph once, when it is built and before its memory is laid out. This one samples nothing:
it marks the tensor as an output, so that nothing overwrites or fuses it, and remembers it. The
graph built last is the one that runs, so the tensor remembered last is the one to read.
"""

from ctypes import addressof, c_void_p

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.engine.native.abi import (
    ChainParams,
    SamplerApply,
    SamplerConfig,
    SamplerInit,
    SamplerInterface,
)
from potluck.engine.native.library import llama

_UNUSED_SEQUENCE = 255  # libllama's last.


class Tap:
    def __init__(self, tensor_name: str) -> None:
        c = self._c = llama()
        self._name = tensor_name.encode()
        self._tensor: int | None = None
        self._interface = SamplerInterface(
            backend_init=SamplerInit(lambda *_: True), backend_apply=SamplerApply(self._mark)
        )
        self._chain = c.llama_sampler_chain_init(ChainParams(True))
        sampler = c.llama_sampler_init(addressof(self._interface), None)
        c.llama_sampler_chain_add(self._chain, sampler)
        self.config = SamplerConfig(_UNUSED_SEQUENCE, self._chain)

    def read(self, into: NDArray[np.float32]) -> None:
        if not self._tensor or self._c.ggml_nbytes(self._tensor) != into.nbytes:
            raise BadModelError(
                "This model's layers don't give one hidden state for each token, so it can't be "
                "split. Run it on one device."
            )
        self._c.ggml_backend_tensor_get(self._tensor, into.ctypes.data, 0, into.nbytes)

    def close(self) -> None:
        self._c.llama_sampler_free(self._chain)

    def _mark(self, _sampler: int, _arena: int, graph: int, data: int) -> None:
        self._tensor = self._c.ggml_graph_get_tensor(graph, self._name)
        if self._tensor:
            self._c.ggml_set_output(self._tensor)
            # Dropping the logits, the data's first field, keeps sampling's nodes out of the graph.
            c_void_p.from_address(data).value = None
