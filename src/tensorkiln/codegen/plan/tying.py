"""Storing a matrix once when a product and other work both read it, as with a tied embedding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from tensorkiln.codegen.schedules import Machine, vectors
from tensorkiln.codegen.schedules.instructions import is_packed_ahead, stored
from tensorkiln.codegen.schedules.operands import packed_element
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.single import choose
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.dtypes import Array
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Nest, expressions, map_expressions, statements
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.interpret import tabulate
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
        if product and not product.batch and len(product.columns) == len(product.terms) == 1:
            yield product


def _reader(table: Tensor, product: Contraction, machine: Machine) -> Reader | None:
    weight, axes = stored(product.panel), [*product.columns, *product.terms]
    assert isinstance(table, Constant)
    if not isinstance(weight, Load) or weight.dtype is not table.dtype:
        return None
    if not is_packed_ahead(product):
        return None
    # Values are compared, since an exporter may store the transposed matrix apart.
    alike = (x for x in (axes, axes[::-1]) if table.shape == tuple(axis.extent for axis in x))
    order = next((x for x in alike if _are_equal(table.array, tabulate(weight, x))), None)
    if order is None or not isinstance(tile := choose(product, machine), Tile):
        return None
    if not isinstance(element := packed_element(product, tile, machine), Load):
        return None
    return lambda position: substitute(element, dict(zip(order, position, strict=True)))


def _are_equal(a: Array, b: Array) -> bool:
    return all(x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))
