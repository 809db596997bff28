"""A short differential run. `make fuzz` is the long one."""

import dataclasses

import pytest

from fuzz.graphs import PACK, Settings, generate
from fuzz.run import describe
from fuzz.trials import judge, shrink

PACKS = range(0, 14 * PACK, PACK)


@pytest.mark.parametrize("first", PACKS)
def test_random_graphs(first):
    verdicts = judge([generate(seed) for seed in range(first, first + PACK)])
    assert not [describe(shrink(verdict)) for verdict in verdicts if verdict.is_fault]
    assert sum(verdict.kind == "refused" for verdict in verdicts) <= 2


def test_the_short_run_has_every_kind_of_build():
    settings = [Settings.of(first) for first in PACKS]
    for field in ("target", "threads", "exact", "sanitize", "contrary", "strips"):
        assert len({getattr(each, field) for each in settings}) > 1


@pytest.mark.parametrize("sanitize", [False, True])
def test_a_mismatch_is_noticed_and_shrunk(sanitize):
    graphs = (generate(seed) for seed in range(2000) if Settings.of(seed).sanitize == sanitize)
    graph = next(x for x in graphs if len(x.nodes) == 2 and x.nodes[1].op_type == "Relu")
    name = graph.nodes[1].output[0]
    spoiled = dataclasses.replace(graph, arrays=graph.arrays | {name: graph.arrays[name] + 1})
    verdict = shrink(judge([spoiled])[0])
    assert verdict.is_fault
    assert [node.op_type for node in verdict.graph.nodes] == ["Relu"]


@pytest.mark.parametrize("seed", [653, 3013, 3073, 3172, 3643, 4189])
def test_graphs_that_once_failed(seed):
    """A window of bools, the root of -inf, empty images, -0.0, and x - x in a partial vector."""
    (verdict,) = judge([generate(seed)])
    assert verdict.kind == "passed"
