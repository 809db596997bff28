"""Naming a value saves work, and moves nothing out of its guard or past a change."""

import numpy as np
import pytest

from loops.problems import FORMULAS, Problem, elementwise
from tensorkiln import te
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.sharing import hoist_indices, share_each
from tensorkiln.loops.statements import Let


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("change", [share_each, hoist_indices])
def test_results_stay(formula, change):
    p = Problem(formula, 5, varying=True)
    p.check(change(tiles.expand_block((p.nest,))))


def test_a_repeated_load_is_read_once():
    p = Problem(elementwise, 5)
    reads = p.check(share_each(tiles.expand_block((p.nest,)))).reads
    assert reads == p.array.size + (p.array <= 0).sum()


def test_a_repeated_load_stays_under_its_guard():
    def formula(p):
        before = p.x(p.i - 1, p.j)
        return te.where(p.i > 0, before * before, 0), np.pad(p.array[:-1] ** 2, ((1, 0), (0, 0)))

    p = Problem(formula, 5)
    p.check(share_each(tiles.expand_block((p.nest,))))


def test_equal_terms_of_an_unrolled_sum_each_count():
    def formula(p):
        k = te.reduce_axis(5)
        return te.sum(p.x(te.minimum(k, 4 - k), p.j), k), p.array[[0, 1, 2, 1, 0]].sum(0)

    p, code = Problem(formula, 5), Builder()
    with code.nested(p.nest.axes):
        tiles.register_tile(code, p.nest, unroll=5)
    p.check(code.block)


def test_an_invariant_product_leaves_the_inner_loop():
    p = Problem(elementwise, 5, varying=True)
    (outer,) = hoist_indices(tiles.expand_block((p.nest,)))
    assert isinstance(outer.body[0], Let)
    assert outer.body[0].value is p.i * p.n


def test_a_variable_that_changes_is_not_hoisted():
    p, code = Problem(lambda p: (p.x(p.i, p.j), p.array), 5, varying=True), Builder()
    row = code.variable("row", 0)
    with code.over(p.i):
        with code.over(p.j):
            code.store(p.nest.target, p.x(row, p.j))
        code.assign(row, row + 1)
    p.check(hoist_indices(code.block))
