"""Half precision: products with constant weights, on operands of two bytes.

Where the target multiplies pairs of 16-bit integers, new nests convert the rows a block at a time,
and the product becomes a sum over blocks, each scaled by its steps. Elsewhere the weights are
stored as float16. A product stays as it is if the cost model expects no gain.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.schedules import Machine, pairs, single, vectors
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import code_bits
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.dtypes import FLOAT32, INT32, Array
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Block, Kernel, Nest, Statement, tensors_written
from tensorkiln.te import Axis, Dim, Expr, fixed, index
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads, substitute

# A longer block takes less scaling, and a shorter one confines an outlier better.
_BEST_BLOCK, _SHORTEST_BLOCK = 160, 16
# In cycles: converting a block and each vector of it, and scaling a vector of its sums.
_PER_BLOCK, _PER_VECTOR, _PER_SUM = 40, 4, 2
_MARGIN = 0.93


def halve_products(program: Program, machine: Machine) -> Program:
    if not machine.half or machine.plain:
        return program
    return dataclasses.replace(program, body=_visit(program.body, machine))


@dataclass(frozen=True)
class _Blocks:
    """The blocks of a row operand. Element `term` of the block at `axes` is `source`."""

    axes: Sequence[Axis]
    term: Axis
    source: Expr

    @property
    def shape(self) -> list[Dim]:
        return [axis.extent for axis in self.axes]

    def equals(self, other: _Blocks) -> bool:
        if (self.shape, self.term.extent) != (other.shape, other.term.extent):
            return False
        same = dict(zip([*self.axes, self.term], [*other.axes, other.term], strict=True))
        return substitute(self.source, same) is other.source


class _Converted:
    def __init__(self, blocks: _Blocks) -> None:
        self.blocks = blocks
        name, count = loads(blocks.source)[0].tensor.name, points(blocks.axes)
        self.words = Buffer(count * points([blocks.term]) // 2, INT32, f"{name} (int16)")
        self.steps = Buffer(count, FLOAT32, f"{name} (steps)")

    def nests(self, nodes: tuple[str, ...]) -> list[Nest]:
        axes, term, x = self.blocks.axes, self.blocks.term, self.blocks.source
        number = te.ravel(axes, self.blocks.shape)

        def place(j: Expr) -> Load:
            return Load(self.words, [number * (term.extent // 2) + j])

        def temporary(name: str) -> Load:
            return Load(Buffer(self.steps.capacity, FLOAT32, name), [number])

        nests = pairs.conversion(axes, term, x, Load(self.steps, [number]), place, temporary)
        return [dataclasses.replace(nest, nodes=nodes) for nest in nests]


def _visit(block: Block, machine: Machine) -> Block:
    result: list[Statement] = []
    converted: list[_Converted] = []
    for statement in block:
        if isinstance(statement, Nest):
            result += _halved(statement, converted, machine)
        elif isinstance(statement, Kernel):
            result.append(statement)
        else:
            result.append(statement.with_blocks(lambda inner: _visit(inner, machine)))
        written = set(tensors_written([statement]))
        converted = [
            each
            for each in converted
            if isinstance(statement, Nest)
            and written.isdisjoint(load.tensor for load in loads(each.blocks.source))
        ]
    return tuple(result)


def _halved(nest: Nest, converted: list[_Converted], machine: Machine) -> list[Nest]:
    """`converted` holds the operands that earlier products have converted already."""
    product = None if nest.schedule else best_contraction(vectors.in_memory_order(nest), machine)
    if product is None or not _may_be_halved(product):
        return [nest]
    if machine.target.multiplies(INT32) is None:
        return [_with_float16_weights(product, machine) or nest]
    *taps, channel = product.terms
    length = _block_length(points([channel]), machine.lanes)
    if length is None:
        return [nest]
    block, term = Axis("block", channel.extent // length), Axis("k", length)
    source = substitute(product.broadcast, {channel: block * length + term})
    found = _blocks_of(source, [*product.nest.axes, *taps, block], term)
    if found is None or not np.isfinite(weights := _weights_of(product)).all():
        return [nest]
    blocks, number = found
    known = next((each for each in converted if each.blocks.equals(blocks)), None)
    rows = known or _Converted(blocks)
    words, steps = pairs.of_weights(weights.reshape(*weights.shape[:-1], -1, length))
    name, j = loads(product.panel)[-1].tensor.name, Axis("j", length // 2)
    place = (*product.batch, *product.columns, *taps, block)
    step = Constant(steps, f"{name} (steps)")[place]
    run = te.sum(
        fixed.pairs(rows.words[number * j.extent + j], Constant(words, name)[*place, j]), j
    )
    scaled = te.cast(run, FLOAT32) * step * rows.steps[number]
    halved = product.with_sum(Reduce("add", scaled, product.sum.initial, [*taps, block]))
    converting = 0 if known else _PER_BLOCK + _PER_VECTOR * length / machine.lanes
    scaling = _PER_SUM * points([*nest.axes, *taps, block]) / machine.lanes
    cycles = _cycles(Contraction(halved), machine) + scaling + converting * points(blocks.axes)
    if cycles > _MARGIN * _cycles(product, machine):
        return [nest]
    converted += [] if known else [rows]
    return [halved] if known else [*rows.nests(nest.nodes), halved]


def _may_be_halved(product: Contraction) -> bool:
    if product.sum.dtype is not FLOAT32 or product.blocks or not product.has_constant_panel:
        return False
    is_fixed = all(isinstance(x.extent, int) for x in (*product.terms, *product.columns))
    is_gathered = any(x.reads_memory for load in loads(product.broadcast) for x in load.args)
    is_smaller = (code_bits(product.panel) or 16) < 16
    return is_fixed and bool(activations(product.broadcast)) and not is_gathered and not is_smaller


def _cycles(product: Contraction, machine: Machine) -> float:
    return min(single.plans(product, machine).values())


def _weights_of(product: Contraction) -> Array:
    return tabulate(product.panel, [*product.batch, *product.columns, *product.terms])


def _block_length(channels: int, lanes: int) -> int | None:
    """Best if each half of it is whole vectors."""
    lengths = (n for n in range(_SHORTEST_BLOCK, pairs.LONGEST_BLOCK + 1, 2) if channels % n == 0)
    return min(lengths, key=lambda n: (n % (2 * lanes) > 0, abs(n - _BEST_BLOCK)), default=None)


def _blocks_of(source: Expr, axes: Sequence[Axis], term: Axis) -> tuple[_Blocks, Expr] | None:
    """The blocks that a product reads, and the number of the one at `axes`."""
    used = [axis for axis in axes if axis in source.free]
    if points([*used, term]) <= max(load.tensor.capacity for load in activations(source)):
        blocks = _Blocks(used, term, source)
        return blocks, te.ravel(used, blocks.shape)
    # Windows overlap, so the image is converted as it lies in memory.
    if not isinstance(source, Load) or index.stride(source.args[0], term) != 1:
        return None
    offset = source.args[0] - term
    start = substitute(offset, dict.fromkeys(used, 0))
    number = index.exact_quotient(offset - start, term.extent)
    strides = (index.stride(offset, axis) for axis in used)
    if number is None or not all(x is not None and te.lower(x) >= 0 for x in strides):
        return None
    last = substitute(te.as_index(number), {axis: axis.extent - 1 for axis in used})
    is_empty = te.equal(te.product(axis.extent for axis in used), 0)
    count = te.clamp(te.where(is_empty, 0, last + 1), 0, source.tensor.capacity // term.extent)
    block = Axis("block", count)
    element = Load(source.tensor, [start + block * term.extent + term])
    return _Blocks([block], term, element), te.as_index(number)


def _with_float16_weights(product: Contraction, machine: Machine) -> Nest | None:
    """Each column is scaled by a power of two, which keeps it in the range of float16."""
    if not machine.target.converts_float16 or code_bits(product.panel):
        return None
    weights, axes = _weights_of(product), [*product.batch, *product.columns]
    if not np.isfinite(weights).all() or not isinstance(single.choose(product, machine), Tile):
        return None
    peak = np.abs(weights).max(tuple(range(len(axes), weights.ndim)), keepdims=True)
    scale = np.ldexp(np.float32(1), np.maximum(np.frexp(peak)[1] - 15, -126))
    name = loads(product.panel)[-1].tensor.name
    stored = Constant((weights / scale).astype(np.float16), name)[*axes, *product.terms]
    factor = Constant(scale.reshape(weights.shape[: len(axes)]), f"{name} (scale)")[*axes]
    total = te.sum(product.broadcast * te.cast(stored, FLOAT32), product.terms)
    return product.with_sum(total * factor + product.sum.initial)
