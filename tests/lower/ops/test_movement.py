"""Operators that reshape, cut, pad and repeat, and those that make elements from positions."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, run_testbench
from lower.ops.calls import (
    Call,
    Fixed,
    check_calls,
    check_each,
    check_statuses,
    compiled,
    fixed,
    inputs_of,
)

END = np.iinfo(np.int64).max


def test_movement_over_varying_sizes():
    def table(n):
        x, image = floats(n, 6), floats(1, 8, n, 2)
        return [
            Call("Reshape", x, fixed(-1, 3, 2)),
            Call("Reshape", x, fixed(0, 2, 3)),
            Call("Slice", x, fixed(1, -1), fixed(END, -END), fixed(0, 1), fixed(2, -2)),
            Call("Slice", x, fixed(-3), fixed(4)),
            Call("Split", x, axis=1, num_outputs=2, outputs=2),
            Call("Concat", x, floats(2, 6), x, axis=0),
            Call("Tile", x, fixed(2, 3)),
            Call("Expand", x, fixed(2, 1, 1)),
            Call("Pad", x, fixed(1, -2, 2, 1), fixed(7, dtype="f")),
            Call("Trilu", x, np.int64(n - 3), upper=0),
            Call("Trilu", x, np.int64(END)),
            Call("EyeLike", x, k=-1, dtype=6),
            Call("DepthToSpace", image, blocksize=2),
            Call("DepthToSpace", image, blocksize=2, mode="CRD"),
            Call("SpaceToDepth", floats(1, 2, 2 * n, 4), blocksize=2),
            Call("CenterCropPad", x, fixed(4, 3)),
        ]

    check_each(table, [0, 1, 4, 9], oracle=tk.evaluate)


def test_sizes_that_may_each_be_one_broadcast():
    def table(sizes):
        a, b = (np.arange(size) for size in sizes)
        return [Call("Mul", Call("Add", a, b), b)]

    check_statuses(table, [(1, 5), (5, 1), (4, 4)], [(4, 5)])


def test_sizes_stay_symbolic_through_pads_that_may_crop():
    def table(n):
        x = floats(n)
        margin = Call("Sub", Call("Shape", x), fixed(5))
        return [Call("Pad", Fixed(floats(9)), Call("Concat", margin, margin, axis=0))]

    build = check_each(table, [1, 5, 8], oracle=tk.evaluate)
    assert max(dim.max for dim in build.manifest.dims) == 15


def test_attributes_of_old_opsets():
    x = floats(3, 1, 4)
    check_calls(
        [
            Call("Slice", x, starts=[1], ends=[-1], axes=[2]),
            Call("Pad", x, pads=[0, 1, 2, 1, 0, 0], value=1.5),
            Call("Pad", x, pads=[2, 0, 1, 0, 0, 3], mode="reflect"),
            Call("Split", x, split=[1, 2], outputs=2),
            Call("Squeeze", x, axes=[1]),
            Call("Unsqueeze", x, axes=[0, 4]),
            Call("TopK", x, k=2, outputs=2),
        ],
        opset=7,
    )


def test_slices_from_the_data():
    def table(case):
        start, end, step = case
        return [Call("Slice", floats(2, 7), ints(start), ints(end), fixed(1), ints(step))]

    good = [(1, 6, 2), (-1, -END, -1), (END, 2, -3), (5, 2, 1), (-99, END, END), (3, -END, -END)]
    check_statuses(table, good, [(0, 3, 0)])


def test_shapes_from_the_data():
    def table(shape):
        return [Call("Neg", Call("Reshape", floats(4, 6), ints(*shape)))]

    good = [(2, 3, 4), (0, -1, 2), (24, 1, 1)]
    check_statuses(table, good, [(5, 5, 1), (-1, -1, 2), (-2, -3, 4), (END, END, 24), (-1, 5, 1)])


def test_one_size_from_the_data_follows_from_the_others():
    def table(rows):
        return [Call("Reshape", floats(4, 6), Call("Concat", ints(rows), fixed(3), axis=0))]

    check_statuses(table, [8, -1], [7, 0])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_from_the_data(mode):
    def table(pads):
        return [Call("Pad", floats(3, 9), ints(*pads), mode=mode)]

    good = [(1, 2, 0, 1), (0, -2, 2, -1), (-1, 0, 1, 0)]
    check_statuses(table, good, [(0, 0, 0, 99), (-4, 0, 0, 0), (END, 0, END, 0)], max_size=12)


def test_sizes_from_the_data_stop_at_their_bound():
    def table(n):
        return [
            Call("Expand", floats(3, 1), ints(1, n)),
            Call("ConstantOfShape", ints(n, 2)),
            Call("Tile", floats(2), ints(n)),
            Call("OneHot", ints(0, -1, 4, -9), np.float32(n), floats(2), axis=0),
            Call("Split", floats(6), ints(n, 6 - n), outputs=2),
        ]

    check_statuses(table, [1, 5], [6, -1, 1 << 40], max_size=5)


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.float32])
def test_ranges(dtype):
    def table(case):
        return [Call("Range", *(dtype(value) for value in case))]

    good = [(0, 7, 1), (10, 3, -3), (4, 4, 2), (5, 0, 1), (-30000, 30000, 29999)]
    check_statuses(table, good, [(0, 5, 0), (0, 9, 1)], max_size=8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("Reshape", floats(6), fixed(4, -1)), "as many elements"),
        (Call("ConstantOfShape", ints(2)), "--max-size"),
        (Call("Reshape", floats(100, 100), ints(1, 2, 3)), "--max-size"),
        (Call("Squeeze", floats(1, 2), ints(0)), "--const"),
        (Call("DepthToSpace", floats(1, 6, 2, 2), blocksize=2), "must divide"),
        (Call("Gather", floats(3), Fixed(np.arange(99))), "between -3 and 2"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(tk.Error, match=message):
        compiled([call])


def test_a_guard_that_all_lanes_share_keeps_their_load_in_bounds(tmp_path):
    calls = [Call("Pad", floats(2, 32), fixed(3, 0, -1, 0))]
    build, inputs = check_calls(calls), inputs_of(calls)
    run_testbench(build, inputs, build.run(inputs), tmp_path)
