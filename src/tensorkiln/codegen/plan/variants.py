"""A second form of some kernels, for the calls in which a varying size is very small.

Attention runs its vectors across queries, and a product's tile is several rows high. Both waste
most of their work on a single token. Such nests are repeated under an `If`, with the size in a
narrower range, and each copy gets the schedule that suits it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.codegen.plan.kernels import count_uses
from tensorkiln.codegen.schedules import LONGEST_GROUP, Machine, attention, vectors
from tensorkiln.codegen.schedules.products import best_contraction
from tensorkiln.loops import steps
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Block, If, Kernel, Let, Nest, Statement
from tensorkiln.te import Axis, Dim, Expr, Size, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace_loads, substitute

_FEWEST_WEIGHTS = 1 << 14

# Statements, and the nests that they replace.
Choice = tuple[Block, Sequence[Nest]]


def add_variants(program: Program, machine: Machine) -> Program:
    if machine.plain or machine.frugal or machine.lanes == 1 or not program.dims:
        return program
    uses = count_uses(program.body)
    # Variants share their sizes, so that equal ones are scheduled once.
    narrowed = functools.cache(lambda size, most: Size(size.name, size.lo, most, size))

    def choice_of(
        run: Sequence[Nest], size: Dim, limits: Sequence[int], inner: Sequence[Tensor]
    ) -> Choice | None:
        """A variant for the sizes up to each limit. Only the run uses the buffers in `inner`."""
        if not isinstance(size, Size):
            return None
        useful = sorted({most for most in limits if size.lo <= most < size.hi // 2}, reverse=True)
        block: Block = tuple(run)
        for most in useful:
            block = (If(size <= most, _variant(run, size, narrowed(size, most), inner), block),)
        return (block, run) if useful else None

    def of_attention(nests: list[Nest]) -> Choice | None:
        run = nests[: attention.chain_length(nests) or 0]
        own, inner = count_uses(run), [nest.target.tensor for nest in run[:-1]]
        is_enclosed = all(type(x) is Buffer and own[x] == uses[x] for x in inner)
        found = attention.recognize(run, machine) if run and is_enclosed else None
        limits = [1, machine.lanes // 2 - 1]
        # With as few keys as queries, there is hardly any work to save.
        if found is None or found.key.extent == found.query.extent:
            return None
        return choice_of(run, found.query.extent, limits, inner)

    def of_products(nests: list[Nest]) -> Choice | None:
        size = _rows_of(nests[0], machine)
        run = itertools.takewhile(lambda nest: _rows_of(nest, machine) is size, nests)
        return None if size is None else choice_of(list(run), size, [1], [])

    def visit(block: Block) -> Block:
        result: list[Statement] = []
        position = 0
        while position < len(block):
            each, nests = (
                block[position],
                _leading_nests(block[position : position + LONGEST_GROUP]),
            )
            if choice := nests and (of_attention(nests) or of_products(nests)):
                result += choice[0]
            else:
                result.append(each if isinstance(each, Kernel) else each.with_blocks(visit))
            position += len(choice[1]) if choice else 1
        return tuple(result)

    return dataclasses.replace(program, body=visit(program.body))


def _leading_nests(block: Block) -> list[Nest]:
    ends = (n for n, each in enumerate(block) if not isinstance(each, Nest) or each.schedule)
    return [each for each in block[: next(ends, None)] if isinstance(each, Nest)]


def _rows_of(nest: Nest, machine: Machine) -> Dim | None:
    """If it multiplies by a large constant matrix: its rows, if they are one varying size."""
    product = best_contraction(vectors.in_memory_order(nest), machine) if nest.reductions else None
    if product is None or not product.has_constant_panel or product.batch:
        return None
    rows = te.product(axis.extent for axis in product.rows)
    is_large = points([*product.columns, *product.terms]) >= _FEWEST_WEIGHTS
    return rows if is_large and isinstance(rows, Size) else None


def _variant(run: Sequence[Nest], size: Size, few: Size, inner: Sequence[Tensor]) -> Block:
    nests = [_resized(nest, {size: te.as_dim(few)}) for nest in run]
    smaller: dict[Tensor, Tensor] = {}
    for buffer, nest in zip(inner, nests, strict=False):
        capacity = min(buffer.capacity, nest.target.args[0].hi + 1)
        smaller[buffer] = Buffer(capacity, buffer.dtype, buffer.name)

    def moved(expr: Expr) -> Expr:
        return replace_loads(expr, lambda x: Load(smaller.get(x.tensor, x.tensor), x.args))

    copies = (steps.drop_unit_axes(nest.with_expressions(moved)) for nest in nests)
    return (*[Let(few, size)] * (few.lo < few.hi), *copies)


def _resized(nest: Nest, sizes: dict[Size, Dim]) -> Nest:
    axes = {x: Axis(x.name, substitute(te.as_index(x.extent), sizes)) for x in nest.axes}
    resized = nest.with_expressions(lambda expr: substitute(expr, {**sizes, **axes}))
    return dataclasses.replace(resized, axes=tuple(axes.values()))
