"""Each step changes a nest's axes as it says, and never its result."""

import numpy as np
import pytest

from loops.problems import FORMULAS, ROWS, Problem, elementwise, mirrored, product
from tensorkiln import te
from tensorkiln.loops import steps
from tensorkiln.te import Axis

each_formula = pytest.mark.parametrize("formula", FORMULAS)


def extents(axes):
    return [axis.extent for axis in axes]


@each_formula
def test_split(formula):
    p = Problem(formula, 6)
    nest = steps.split(steps.split(p.nest, p.j, 3)[0], p.i, 2)[0]
    assert extents(nest.axes) == [2, 2, 2, 3]
    p.check([nest])


@each_formula
@pytest.mark.parametrize("varying", [False, True])
def test_fuse(formula, varying):
    p = Problem(formula, 5, varying)
    nest, axis = steps.fuse(p.nest, p.nest.axes)
    assert nest.axes == (axis,)
    p.check([nest])


@each_formula
def test_reorder(formula):
    p = Problem(formula, 5)
    nest = steps.reorder(p.nest, lambda axis: -axis.serial)
    assert nest.axes == (p.j, p.i)
    p.check([nest])


@each_formula
def test_at(formula):
    p = Problem(formula, 5)
    p.check([steps.at(p.nest, {p.i: row}) for row in range(ROWS)])


@each_formula
@pytest.mark.parametrize("varying", [False, True])
def test_coalesce_and_linearize(formula, varying):
    p = Problem(formula, 6, varying)
    p.check([steps.coalesce(p.nest)])
    p.check([steps.linearize(steps.fuse(p.nest, p.nest.axes)[0])])


def test_a_reductions_axis_splits_and_fuses():
    p = Problem(product, 3)
    nest, outer, inner = steps.split(p.nest, p.nest.reductions[0].axes[0], 2)
    assert nest.reductions[0].axes == (outer, inner)
    p.check([nest])
    p.check([steps.fuse(nest, [outer, inner])[0]])


def test_an_axis_that_two_nested_reductions_share_is_split_in_both():
    def formula(p):
        k, m = Axis("k", ROWS), Axis("m", ROWS)
        value = te.sum(p.x(k, p.j) * te.max(p.x(m, p.j), m), k) + te.min(p.x(m, p.j), m)
        return value, p.array.sum(0) * p.array.max(0) + p.array.min(0)

    p = Problem(formula, 3)
    p.check([steps.split(p.nest, p.nest.reductions[0].axes[0], 2)[0]])


def test_only_straight_accesses_coalesce():
    straight = Problem(lambda p: (-p.x(p.i, p.j), np.negative(p.array)), 6)
    assert extents(steps.coalesce(straight.nest).axes) == [24]
    assert extents(steps.coalesce(straight.nest, keep=[straight.j]).axes) == [4, 6]
    for formula in (elementwise, mirrored):
        assert extents(steps.coalesce(Problem(formula, 6).nest).axes) == [4, 6]


def test_linearize_with_a_varying_stride():
    def formula(p):
        return p.x(0, (p.i * p.n + p.j) // 4), p.array[0].repeat(4).reshape(4, -1)

    p = Problem(formula, 6, varying=True)
    p.check([steps.linearize(p.nest)])


def test_linearize_undoes_a_fusion():
    nest = Problem(mirrored, 6).nest
    assert extents(steps.linearize(steps.fuse(nest, nest.axes)[0]).axes) == [4, 6]
