"""Training examples as the model reads them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # The target of a token that has no loss, as in torch.


@dataclass(frozen=True)
class Rows:
    """Three arrays of one shape: rows by length. A row may hold several examples and padding."""

    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]  # The token that should follow each, or IGNORED.
    positions: NDArray[np.int32]  # They restart in each example, which attends only to itself.

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(self.tokens[rows], self.targets[rows], self.positions[rows])

    @property
    def counted(self) -> int:
        """How many tokens have a loss."""
        return int((self.targets != IGNORED).sum())
