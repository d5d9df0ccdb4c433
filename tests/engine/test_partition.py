"""The division of seeded random graphs, against plain definitions and against running them."""

import random
from functools import cache
from itertools import pairwise

import pytest

from potluck.engine.partition import Node, Partition

SEEDS = range(400)


class RandomGraph:
    """Mostly a chain of layers, with long skips, and now and then another layer's tensors."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.layers = rng.randint(2, 6)
        self.nodes = [Node(stored=frozenset({"token_embd"}), reads_input=True, is_lookup=True)]
        self.homes = {}  # The layer of each weight and cache.
        for layer in range(self.layers):
            for _ in range(rng.randint(2, 7)):
                self.nodes.append(self._node(layer))
        self.nodes.append(Node((len(self.nodes) - 1,), reads_input=True, picks_outputs=True))
        self.nodes.append(Node((len(self.nodes) - 1,), frozenset({"output"})))
        self.is_activation, self.reads = cache(self._is_activation), cache(self._reads)
        self.activations = [i for i in range(len(self.nodes)) if self.is_activation(i)]

    def _node(self, layer):
        rng, count = self.rng, len(self.nodes)
        near = [max(0, count - 1 - int(rng.expovariate(0.5))) for _ in range(rng.randint(1, 3))]
        home = layer if rng.random() < 0.93 else rng.randrange(self.layers)
        weight, state = f"blk.{home}.weight", f"cache_k_l{home}"
        self.homes |= {weight: home, state: home}
        return rng.choice(
            [
                Node(tuple(near)),
                Node(tuple(near), frozenset({weight})),
                Node(tuple(near), frozenset({state})),
                Node(tuple(near), frozenset({"shared"})),
                Node(tuple(near[:1]), is_view=True),
                Node(stored=frozenset({state}), is_view=True),
                Node(stored=frozenset({weight})),
                Node(stored=frozenset({weight}), reads_input=True),
                Node(reads_input=True),
            ]
        )

    def _reads(self, index):
        """The activations and stored tensors that a node reads, and "input" if it reads one."""
        node = self.nodes[index]
        found = {*node.stored, *["input"] * node.reads_input}
        for source in node.sources:
            found |= {source} if self.is_activation(source) else self.reads(source)
        return found

    def _is_activation(self, index):
        reads = self.reads(index)
        changes = any(isinstance(each, int) or each.startswith("cache") for each in reads)
        return not self.nodes[index].is_view and (changes or ("input" in reads and len(reads) > 1))

    def feeds(self, index):
        return [each for each in self.reads(index) if isinstance(each, int)]

    def homes_of(self, index, prefix):
        stored = self.reads(index) & self.homes.keys()
        return [self.homes[name] for name in stored if name.startswith(prefix)]

    def required_layers(self, index):
        """A node stays with its caches, or else with the last of its weights."""
        if self.nodes[index].picks_outputs:
            return [self.layers - 1, *self.homes_of(index, "cache")]
        return self.homes_of(index, "cache") or sorted(self.homes_of(index, "blk"))[-1:]

    def is_legal(self, cut):
        """Nothing that must be before the cut may need anything that must be after it."""
        after = set()
        for index in self.activations:
            required = self.required_layers(index)
            if after.intersection(self.feeds(index)) or any(layer >= cut for layer in required):
                after.add(index)
                if any(layer < cut for layer in required):
                    return False
        return True

    def run(self, indices, values):
        """A value is a hash of all that went into it. One that isn't there raises KeyError."""
        for index in indices:
            values[index] = hash((index, *(values[each] for each in self.nodes[index].sources)))
        return values


@pytest.fixture(scope="module")
def cases():
    graphs = map(RandomGraph, SEEDS)
    return [(graph, Partition(graph.nodes, graph.layers)) for graph in graphs]


def test_the_legal_cuts_are_exactly_those_that_nothing_flows_back_across(cases):
    verdicts = []
    for seed, (graph, partition) in enumerate(cases):
        assert partition.cuts == tuple(filter(graph.is_legal, range(1, graph.layers))), seed
        verdicts += map(graph.is_legal, range(1, graph.layers))
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.9


def test_what_crosses_is_what_is_computed_before_a_cut_and_read_after_it(cases):
    for seed, (graph, partition) in enumerate(cases):
        for cut in partition.cuts:
            later = set(partition.nodes_of(cut, graph.layers)).intersection(graph.activations)
            read = {feed for index in later for feed in graph.feeds(index)}
            assert partition.crossing(cut) == sorted(read - later), (seed, cut)


def test_any_stages_compute_each_activation_once_from_what_they_hold_and_receive(cases):
    for seed, (graph, partition) in enumerate(cases):
        whole, stored = graph.run(range(len(graph.nodes)), {}), partition.stored_by_layer()
        cuts = [cut for cut in partition.cuts if graph.rng.random() < 0.7]
        values, computed = {0: whole[0]}, [0]
        for first, end in pairwise((0, *cuts, graph.layers)):
            own = partition.nodes_of(first, end)
            values = graph.run(own, {index: values[index] for index in partition.crossing(first)})
            assert values.items() <= whole.items(), seed
            used = {name for index in own for name in graph.nodes[index].stored}
            assert used == set().union(*stored[first:end]), seed
            caches = [graph.homes[name] for name in used if name.startswith("cache")]
            assert all(first <= layer < end for layer in caches), seed
            computed += filter(graph.is_activation, own)
        assert sorted(computed) == graph.activations, seed
        assert len(graph.nodes) - 1 in values, seed


def weighted(layer, *sources):
    return Node(sources, frozenset({f"blk.{layer}.weight"}))


LOOKUP = Node(stored=frozenset({"token_embd"}), reads_input=True, is_lookup=True)


def test_a_sum_of_two_results_is_made_before_the_cut():
    nodes = [LOOKUP, weighted(0, 0), weighted(0, 1), Node((1, 2)), weighted(1, 3)]
    assert Partition(nodes, 2).crossing(1) == [3]


def test_two_forms_of_one_result_are_made_after_the_cut():
    nodes = [LOOKUP, weighted(0, 0), Node((1,)), Node((1,)), weighted(1, 2, 3)]
    assert Partition(nodes, 2).crossing(1) == [1]
