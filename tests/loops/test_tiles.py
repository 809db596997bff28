"""Strips, vectors and register tiles, at sizes on both sides of the vector width."""

import dataclasses

import numpy as np
import pytest

from loops.problems import (
    FORMULAS,
    Problem,
    product,
    product_in_a_condition,
    product_in_a_scalar_epilogue,
)
from tensorkiln import te
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.vectorize import Span, across_lanes, vectorize
from tensorkiln.te import Axis
from tensorkiln.te.expr import Reduce, is_op
from tensorkiln.te.traverse import find

each_formula = pytest.mark.parametrize("formula", FORMULAS)
each_kind_of_size = pytest.mark.parametrize("varying", [False, True])


@each_formula
@each_kind_of_size
def test_plain_loops(formula, varying):
    p = Problem(formula, 5, varying)
    p.check(tiles.expand_block((p.nest,)))


@each_formula
@each_kind_of_size
@pytest.mark.parametrize(("lanes", "vectors", "rows"), [(1, 2, 1), (4, 2, 3), (8, 1, 1)])
def test_register_tiles(formula, varying, lanes, vectors, rows):
    for width in (0, 1, 3, 8, 13):
        p, code = Problem(formula, width, varying), Builder()
        for start, height in tiles.balanced_strips(code, p.i.extent, rows, "i"):
            points = [{p.i: start + row} for row in range(height)]
            for spans in tiles.vector_strips(code, p.j, lanes, vectors):
                tiles.register_tile(code, p.nest, points, spans, unroll=2)
        p.check(code.block)


@each_kind_of_size
@pytest.mark.parametrize(
    "cover",
    [
        lambda code, n: tiles.strips(code, n, [8, 3, 1], "j"),
        lambda code, n: tiles.balanced_strips(code, n, 6, "j"),
    ],
)
def test_strips_cover_each_point_once(cover, varying):
    for width in range(20):
        p, code = Problem(lambda p: (p.x(p.i, p.j), p.array), width, varying), Builder()
        with code.over(p.i):
            for start, count in cover(code, p.n):
                tiles.register_tile(code, p.nest, [{p.j: start + k} for k in range(count)])
        assert p.check(code.block).reads == p.array.size


def test_even_strips_leave_no_thin_tail():
    assert tiles.even_strips(13, 6) == [(1, 5), (2, 4)]
    assert tiles.even_strips(12, 6) == [(2, 6)]


def test_a_tile_reads_each_vector_once_for_all_its_rows():
    p, code = Problem(product, 8), Builder()
    tiles.register_tile(code, p.nest, [{p.i: row} for row in range(4)], [Span(p.j, 0, 8, 8)])
    assert p.check(code.block).reads == 4


@pytest.mark.parametrize("formula", [product_in_a_scalar_epilogue, product_in_a_condition])
def test_no_epilogue_takes_a_sum_out_of_its_vectors(formula):
    p = Problem(formula, 8)
    sums = find(Reduce, vectorize(p.nest.value, Span(p.j, 0, 8, 8)))
    assert [total.lanes for total in sums] == [8]


def test_only_neighbouring_elements_make_a_vector_load():
    p = Problem(product, 8)
    span = Span(p.j, 0, 4, 4)
    assert is_op(vectorize(p.x(p.i, p.j), span), "load")
    assert is_op(vectorize(p.x(p.i, 2 * p.j), span), "pack")
    assert vectorize(p.x(p.i, 0), span) is p.x(p.i, 0)


@each_kind_of_size
@pytest.mark.parametrize("ways", [1, 3])
@pytest.mark.parametrize(("ours", "theirs"), [(te.sum, np.sum), (te.max, np.max)])
def test_reductions_across_lanes(ours, theirs, ways, varying):
    def formula(p):
        row, k = Axis("row", 2), Axis("k", p.n)
        return ours(p.x(row, k) - 9, [row, k]), theirs(p.array[:2] - 9)

    for width in (2, 4, 7, 12, 17):
        p = Problem(formula, width, varying)
        spread = dataclasses.replace(p.nest, value=across_lanes(p.nest.value, 4, ways))
        p.check(tiles.expand_block((spread,)))
