"""Whatever is done to save RAM, each result must still be made from the same elements.

Programs run here in their real arena, on fingerprints in the place of numbers. That needs no
schedule and no C compiler, so one network can be tried under many plans.
"""

import dataclasses

import numpy as np
import pytest

from convnets import Network
from tensorkiln import graph, rewrite
from tensorkiln.codegen import plan
from tensorkiln.codegen.plan.layout import lay_out
from tensorkiln.codegen.plan.memory import allocate
from tensorkiln.codegen.plan.ram import Effort, save_ram
from tensorkiln.codegen.schedules import Machine
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.importers import load_model
from tensorkiln.loops import statements as ir
from tensorkiln.lower import Bindings, lower
from tensorkiln.te.interpret import interpret

EFFORTS = [Effort(pixels, layers, slack=0) for pixels in (1, 20) for layers in (1, 2, 4, 16)]


class Trace:
    """Every byte holds a fingerprint of all that its element was computed from."""

    def __init__(self, program):
        self._arena = allocate(program, thorough=True)
        self._offsets, end = dict(self._arena.offsets), self._arena.size
        for port in program.ports:
            self._offsets[port.tensor], end = end, end + port.tensor.nbytes
        self._memory = np.random.default_rng().integers(0, 2**63, end, np.uint64)
        self._memory[self._arena.size :] = np.arange(end - self._arena.size)
        self._run(program.body, {})
        self.arguments = self._memory[self._arena.size :]

    def _run(self, block, values):
        for statement in block:
            match statement:
                case ir.For(axis, body):
                    for number in range(axis.extent):
                        self._run(body, values | {axis: np.array(number)})
                case ir.If(condition, then):
                    self._run(then if interpret(condition, values) else (), values)
                case ir.Let(variable, value):
                    values[variable] = interpret(value, values)
                    assert variable.lo <= values[variable] <= variable.hi
                case _:
                    self._nest(statement, values)

    def _nest(self, nest, values):
        axes = [*nest.axes, *(axis for each in nest.reductions for axis in each.axes)]
        grid = np.indices([axis.extent for axis in axes], sparse=True)
        values = values | dict(zip(axes, grid, strict=True))
        written = self._bytes(nest.target, values, len(axes))
        total, is_written = np.uint64(1), np.zeros(self._memory.size, bool)
        is_written[written] = True
        for load in activations(nest.value):
            read = self._bytes(load, values, len(axes))
            # A schedule may work through a nest in any order.
            assert not is_written[read].any()
            summed = tuple(range(len(nest.axes), read.ndim))
            total = total + self._memory[read].sum(summed, keepdims=True)
        is_copy = nest.value in activations(nest.value)
        mixed = np.atleast_1d(total) * np.uint64(0x9E3779B97F4A7C15)
        self._memory[written] = self._memory[read] if is_copy else mixed ^ mixed >> np.uint64(29)

    def _bytes(self, load, values, rank):
        buffer, elements = load.tensor, interpret(load.args[0], values)
        assert elements.min() >= 0
        assert elements.max() < buffer.capacity
        first = np.array(self._offsets[buffer] + elements * buffer.dtype.size, ndmin=rank)
        return first[..., None] + np.arange(buffer.dtype.size)


def laid_out(model):
    machine, loaded = Machine.of("cortex-m4", 1, False), load_model(model)
    graph.normalize(loaded)
    rewrite.rewrite(loaded, [], for_compiler=True)
    return lay_out(
        plan.fuse(lower(loaded, Bindings(), print)), dataclasses.replace(machine, frugal=True)
    )


@pytest.mark.parametrize(
    "seed", [*range(100, 106), *(pytest.param(n, marks=pytest.mark.slow) for n in range(106, 300))]
)
def test_results_come_from_the_same_elements(seed):
    program = laid_out(Network(seed, integer=seed % 2).grow(2 + seed % 5))
    want = Trace(program).arguments
    for effort in EFFORTS:
        np.testing.assert_array_equal(Trace(save_ram(program, effort)).arguments, want, str(effort))


def test_the_trace_notices_a_result_that_trails_too_closely():
    program = laid_out(Network(2, integer=False).grow(3))
    saved = save_ram(program, EFFORTS[0])
    closer = {pair: distance - 256 for pair, distance in saved.overlaps.items()}
    with pytest.raises(AssertionError):
        np.testing.assert_array_equal(
            Trace(dataclasses.replace(saved, overlaps=closer)).arguments, Trace(program).arguments
        )
