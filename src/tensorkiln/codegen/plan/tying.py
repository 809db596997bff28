"""Storing a matrix once when a product and other work both read it, as with a tied embedding."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules import Machine, vectors
from tensorkiln.codegen.schedules.instructions import is_packed_ahead
from tensorkiln.codegen.schedules.operands import packed_element
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.single import choose
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Nest, expressions, map_expressions, statements
from tensorkiln.te import Axis, Expr, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import loads, replace_loads, substitute

Reader = Callable[[Sequence[Expr]], Expr]


def tie_weights(program: Program, machine: Machine) -> Program:
    """Let a lookup read the product's packed weights. Equal weights are then written once."""
    tables = lookup_tables(program)
    if not tables or machine.plain:
        return program
    readers: dict[Tensor, Reader] = {}
    for product in _matrix_products(program, machine):
        for table in tables:
            if table not in readers and (reader := _reader(table, product, machine)):
                readers[table] = reader

    def tied(load: Load) -> Expr | None:
        is_tied = load.tensor in readers and _is_lookup(load)
        return readers[load.tensor](load.args) if is_tied else None

    body = map_expressions(program.body, lambda expr: replace_loads(expr, tied)) if readers else ()
    return dataclasses.replace(program, body=body or program.body)


def lookup_tables(program: Program) -> list[Tensor]:
    read = loads(*expressions(program.body))
    return list(dict.fromkeys(load.tensor for load in read if _is_lookup(load)))


def _is_lookup(load: Load) -> bool:
    """Whether it reads a constant matrix at a place that only the run knows."""
    is_matrix = isinstance(load.tensor, Constant) and load.tensor.rank == 2
    return is_matrix and not all(map(is_known, load.args))


def _matrix_products(program: Program, machine: Machine) -> Iterator[Contraction]:
    for nest in statements(program.body):
        if not isinstance(nest, Nest) or not nest.reductions or nest.schedule is not None:
            continue
        product = best_contraction(vectors.in_memory_order(nest), machine)
        if product and not product.batch and len(product.columns) == 1 and is_packed_ahead(product):
            yield product


def _reader(table: Tensor, product: Contraction, machine: Machine) -> Reader | None:
    for load in loads(product.nest.reductions[-1].body):
        terms = [axis for axis in product.terms if axis in load.free]
        extents = [axis.extent for axis in terms]
        place = (*product.columns, te.ravel(terms, extents))
        if not isinstance(load.tensor, Constant) or load.args not in (place, place[::-1]):
            continue
        order = _order_in(table, load.tensor, is_by_column=load.args == place)
        if order is None or not isinstance(tile := choose(product, machine), Tile):
            continue
        if (element := packed_element(product, load, tile, machine)) is not None:
            return functools.partial(_at, element, product.columns[0], terms, order)
    return None


def _at(
    element: Expr, column: Axis, terms: Sequence[Axis], order: slice, position: Sequence[Expr]
) -> Expr:
    row, term = position[order]
    digits = te.unravel(term, [axis.extent for axis in terms])
    return substitute(element, {column: row, **dict(zip(terms, digits, strict=True))})


def _order_in(table: Tensor, matrix: Constant, is_by_column: bool) -> slice | None:
    """What turns a position in the table into a column and a term, if it holds the matrix.

    Values are compared, since an exporter may store the transposed matrix apart.
    """
    assert isinstance(table, Constant)
    for step in (1, -1):
        if (table.dtype, table.shape[::step]) != (matrix.dtype, matrix.shape):
            continue
        rows = zip(table.array if step == 1 else table.array.T, matrix.array, strict=True)
        if all(x.tobytes() == y.tobytes() for x, y in rows):
            return slice(None, None, step if is_by_column else -step)
    return None
