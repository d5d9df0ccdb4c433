"""Keeping a GPU's clocks up while its stage waits for the next batch of an answer.

A driver lowers them within a fraction of a second, which a ring over long links often exceeds.
"""

import math
import threading
import time

import numpy as np

from potluck.engine import native
from potluck.process.child import Inbox

_EVERY_S = 0.05
_ANSWER_GAP_S = 3.0  # With no batch for this long, no answer is under way.
_WIDTH, _F32 = 256, 0


class ClockKeeper:
    """A thread wakes the stage's loop with an empty message, and the loop calls `tick`.

    So the GPU is only ever used from one thread, which some back ends need.
    """

    def __init__(self, device: str, inbox: Inbox) -> None:
        self._product = native.Product(device, bytes(4 * _WIDTH**2), _F32, _WIDTH, (1, _WIDTH))
        self._row = np.zeros((1, _WIDTH), np.float32)
        self._batch_s = self._used_s = -math.inf
        self._answering = threading.Event()
        threading.Thread(target=self._wake, args=(inbox,), daemon=True).start()

    def note_batch(self) -> None:
        self._batch_s = self._used_s = time.monotonic()
        self._answering.set()

    def tick(self) -> None:
        """Call it when there is no batch to run."""
        if (now_s := time.monotonic()) - self._batch_s > _ANSWER_GAP_S:
            self._answering.clear()
        elif now_s - self._used_s >= _EVERY_S:
            self._used_s = now_s
            self._product.run(self._row)

    def _wake(self, inbox: Inbox) -> None:
        while self._answering.wait():
            time.sleep(_EVERY_S)
            if time.monotonic() - self._used_s >= _EVERY_S:
                inbox.post(b"")
