"""Formulas of constants, evaluated as weights are packed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorkiln import te
from tensorkiln.te import Axis, Size
from tensorkiln.te.expr import Reduce
from tensorkiln.te.interpret import tabulate, tabulate_in_pieces
from tensorkiln.te.traverse import substitute

DATA = np.arange(24, dtype=np.float32).reshape(4, 6)
ROWS, COLUMNS = np.indices((4, 3))


@pytest.mark.parametrize("array", [DATA, np.asfortranarray(DATA), DATA[::-1], DATA.astype("i1")])
@pytest.mark.parametrize(
    "place",
    [
        lambda i, j: (i, j),
        lambda i, j: (3 - i, 2 * j + 1),
        lambda i, j: (j, i + j),
        lambda i, j: (2, 5 - j),
        lambda i, j: (i // 2, (i * 3 + j) % 6),
        lambda i, j: (j, j * j),
    ],
)
def test_loads_at_any_index(array, place):
    i, j = Axis("i", 4), Axis("j", 3)
    got = tabulate(te.constant(array)[place(i, j)], [i, j])
    assert_array_equal(got, array[place(ROWS, COLUMNS)], strict=True)


def test_axes_of_one_extent_are_told_apart():
    i, j = Axis("i", 4), Axis("j", 4)
    assert_array_equal(tabulate(te.constant(DATA)[j, i], [i, j]), DATA[:, :4].T)


def test_a_guard_hides_positions_outside():
    i, w = Axis("i", 9), te.constant(DATA[1])
    padded = te.where(te.is_inside([i - 2], w.shape), w[i - 2] * 2, -1)
    assert_array_equal(tabulate(padded, [i]), np.pad(DATA[1] * 2, (2, 1), constant_values=-1))


def test_one_constant_indexes_another():
    i, order = Axis("i", 3), te.constant([5, 0, 2])
    assert_array_equal(tabulate(te.constant(DATA)[1, order[i]], [i]), DATA[1, [5, 0, 2]])


@pytest.mark.parametrize("extent", [0, 1, Size("n", 0, 5)], ids=str)
def test_an_axis_runs_to_its_bound(extent):
    i = Axis("i", extent)
    assert_array_equal(tabulate(te.constant(DATA)[2, i], [i]), DATA[2, : te.upper(extent)])


@pytest.mark.parametrize("most", [1, 2, 5, 9, 100])
def test_pieces_make_up_the_whole(most):
    i, j, k = Axis("i", 3), Axis("j", 4), Axis("k", 2)
    value = te.where(j < 3, te.constant(DATA)[j, i], -1)
    pieces = list(tabulate_in_pieces(value, [i, j, k], most))
    assert max(piece.size for piece in pieces) <= most
    assert_array_equal(np.concatenate(pieces, None), tabulate(value, [i, j, k]).ravel())


def test_inputs_have_no_value():
    i = Axis("i", 2)
    with pytest.raises(TypeError, match="compile time"):
        tabulate(te.placeholder([2])[i], [i])


def test_substitution_does_not_capture_a_reductions_axis():
    i, k, x = Axis("i", 4), Axis("k", 4), te.placeholder([4, 4])
    moved = substitute(te.sum(x[i, k], k), {i: k})
    assert isinstance(moved, Reduce)
    assert moved.free == {k}
    assert moved.body is x[k, moved.axes[0]]
