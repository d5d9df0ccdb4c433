"""Dividing libllama's graph of a whole model among its layers, so that it can be cut between two.

Nothing here knows an architecture. It relies only on libllama's names for stored tensors: a weight
of layer N starts with `blk.N.`, and a cache or state of layer N ends with `_lN`, or with `-N` if
the graph has renamed it.

- An *activation* is a node whose value depends on the batch's tokens or on a cache. Each belongs to
  one layer, and whatever is computed before a cut and read after it crosses that cut.
- Every other node (a view, a mask, arithmetic on weights) is repeated by each stage that needs it.
- The division depends on the graph's topology alone, never on a batch's size or on where a model
  is cut. So two stages agree on what passes between them without ever comparing notes.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_WEIGHT = re.compile(r"blk\.(\d+)\.")
_CACHE = re.compile(r"(?:_l|-)(\d+)$")
_NODE = re.compile(r"-(\d+)$")
_LOOKUP = -1  # The layer of the embedding lookup, which the head does before the first stage.


class Node(NamedTuple):
    """One operation of the graph. Nodes are listed in the order in which they run."""

    sources: tuple[int, ...] = ()  # The earlier nodes that it reads, by index.
    stored: frozenset[str] = frozenset()  # The weights and caches that it reads or writes directly.
    is_view: bool = False
    reads_input: bool = False
    picks_outputs: bool = False  # It reads the list of rows that get logits, which a head sets.
    is_lookup: bool = False  # It takes the batch's rows from the embedding matrix.


def weight_layer(name: str) -> int | None:
    return int(match[1]) if (match := _WEIGHT.match(name)) else None


def cache_layer(name: str) -> int | None:
    return int(match[1]) if (match := _CACHE.search(name)) else None


def node_layer(name: str) -> int | None:
    """The layer that libllama built a node for, if it named the node."""
    return int(match[1]) if (match := _NODE.search(name)) else None


class Partition:
    """The layer of each activation, and from that the legal cuts and each stage's part.

    A node that touches a layer's weights or cache belongs to that layer. One that could go on
    either side of a cut goes where the fewest tensors have to cross it. A cut is illegal where it
    would part a cache from a node that uses it, or make an activation flow backwards.
    """

    def __init__(self, nodes: Sequence[Node], layers: int) -> None:
        self._nodes = nodes
        self._last = layers - 1
        self._illegal: set[int] = set()
        # For each activation: the activations that it reads, and the stored tensors that it uses,
        # both looking through the nodes that are repeated.
        self._feeds: dict[int, set[int]] = {}
        self._uses: dict[int, frozenset[str]] = {}
        self._trace()
        self._readers: dict[int, list[int]] = {index: [] for index in self._feeds}
        for index, feeds in self._feeds.items():
            for feed in feeds:
                self._readers[feed].append(index)
        self._layer = self._assign(*self._bounds())
        self._keep_caches_whole()

    @property
    def cuts(self) -> tuple[int, ...]:
        """The layers at which a later stage may begin."""
        return tuple(cut for cut in range(1, self._last + 1) if cut not in self._illegal)

    def crossing(self, cut: int) -> list[int]:
        """The nodes that are sent to the stage that begins at `cut`. At 0 they are the lookups."""
        layer = self._layer
        return [
            index
            for index, readers in self._readers.items()
            if layer[index] < cut and any(layer[reader] >= cut for reader in readers)
        ]

    def nodes_of(self, first: int, end: int) -> list[int]:
        """What the stage of layers `first` to `end` runs, in order."""
        found = {index for index, layer in self._layer.items() if first <= layer < end}
        pending = list(found)
        while pending:
            for source in self._nodes[pending.pop()].sources:
                if source not in self._layer and source not in found:
                    found.add(source)
                    pending.append(source)
        return sorted(found)

    def stored_by_layer(self) -> list[set[str]]:
        """The weights and caches that each layer uses."""
        stored: list[set[str]] = [set() for _ in range(self._last + 1)]
        for index, layer in self._layer.items():
            if layer != _LOOKUP:
                stored[layer] |= self._uses[index]
        return stored

    def layer_of(self, index: int) -> int | None:
        """None for a node that is no activation of any layer."""
        layer = self._layer.get(index, _LOOKUP)
        return None if layer == _LOOKUP else layer

    def _trace(self) -> None:
        repeated: dict[int, tuple[set[int], frozenset[str], bool]] = {}
        for index, node in enumerate(self._nodes):
            feeds, uses, varies = set[int](), node.stored, node.reads_input
            for source in node.sources:
                if source in repeated:
                    their_feeds, their_uses, they_vary = repeated[source]
                    feeds, uses, varies = feeds | their_feeds, uses | their_uses, varies | they_vary
                else:
                    feeds.add(source)
            has_cache = any(map(_CACHE.search, uses))
            if not node.is_view and (feeds or has_cache or (varies and uses)):
                self._feeds[index], self._uses[index] = feeds, uses
            else:
                repeated[index] = feeds, uses, varies

    def _pin(self, index: int) -> int | None:
        """The layer that a node has to be in, if any."""
        node, uses = self._nodes[index], self._uses[index]
        if node.is_lookup:
            return _LOOKUP
        if node.picks_outputs:
            return self._last
        for layer_of in (cache_layer, weight_layer):
            if layers := [layer for name in uses if (layer := layer_of(name)) is not None]:
                return min(max(layers), self._last)
        return None

    def _bounds(self) -> tuple[dict[int, int], dict[int, int]]:
        """The earliest and the latest layer that each activation could be in."""
        earliest: dict[int, int] = {}
        latest: dict[int, int] = {}
        for index, feeds in self._feeds.items():
            pin = self._pin(index)
            earliest[index] = max([pin or 0, *(earliest[feed] for feed in feeds)])
            latest[index] = self._last if pin is None else earliest[index]
            if pin is not None:
                self._illegal.update(range(pin + 1, earliest[index] + 1))
        for index, readers in reversed(self._readers.items()):
            latest[index] = min([latest[index], *(latest[reader] for reader in readers)])
        return earliest, latest

    def _assign(self, earliest: dict[int, int], latest: dict[int, int]) -> dict[int, int]:
        """Fills the layers in turn. Each takes the nodes that can't wait, and then as many of the
        others, in the graph's order, as leaves the fewest tensors to cross the cut after it."""
        layers: dict[int, int] = {}
        unread = {index: len(readers) for index, readers in self._readers.items()}
        possible = defaultdict(list)
        for index, layer in earliest.items():
            possible[layer].append(index)

        def take(index: int, step: int) -> int:
            """Moves a node before the cut (1) or back (-1). Gives how many more tensors cross."""
            for feed in self._feeds[index]:
                unread[feed] -= step
            return bool(self._readers[index]) - sum(not unread[f] for f in self._feeds[index])

        free: list[int] = []
        for layer in range(_LOOKUP, self._last + 1):
            candidates, free = sorted(free + possible[layer]), []
            for index in candidates:
                if latest[index] <= layer:
                    layers[index] = layer
                    take(index, 1)
                else:
                    free.append(index)
            crossing = [0]
            for index in free:
                crossing.append(crossing[-1] + take(index, 1))
            best = crossing.index(min(crossing))
            layers.update(dict.fromkeys(free[:best], layer))
            free = free[best:]
            for index in free:
                take(index, -1)
        return layers

    def _keep_caches_whole(self) -> None:
        """libllama puts a cache on its own layer's device, so its users must be in that stage."""
        for layer, stored in enumerate(self.stored_by_layer()):
            for home in map(cache_layer, stored):
                if home is not None:
                    self._illegal.update(range(min(home, layer) + 1, max(home, layer) + 1))
