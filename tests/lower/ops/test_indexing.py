"""Gathering, scattering, selecting, sorting and running totals."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints
from lower.ops.calls import Call, Fixed, check_calls, check_each, check_statuses, fixed


def integers(low, high, *shape):
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


def test_gathers_and_scatters_over_varying_sizes():
    def table(n):
        x, along, pairs = floats(3, 4, 9), integers(-4, 4, 2, n, 9), integers(-3, 3, n, 2)
        return [
            Call("Gather", x, pairs.astype(np.int32), axis=1),
            Call("GatherElements", x, along, axis=-2),
            Call("GatherND", x, pairs),
            Call("GatherND", x, integers(-4, 4, 3, n, 1), batch_dims=1),
            Call("ScatterElements", x, along, floats(2, n, 9), axis=1, reduction="add"),
            Call("ScatterND", x, pairs, floats(n, 9), reduction="max"),
            Call("ReverseSequence", floats(n, 3, 2), integers(0, n + 1, 3)),
            Call("CumSum", floats(2, n, 3), Fixed(np.int32(1)), exclusive=1, reverse=1),
            Call("CumProd", floats(2, n), Fixed(np.int64(-1))),
        ]

    check_each(table, [0, 1, 6], opset=26, oracle=tk.evaluate)


@pytest.mark.parametrize(
    "call",
    [
        lambda k: Call("Gather", floats(4, 2), ints(0, k)),
        lambda k: Call("GatherElements", floats(4), ints(0, k)),
        lambda k: Call("GatherND", floats(9, 4), ints(8, k)),
        lambda k: Call("ScatterElements", floats(4), ints(1, k), floats(2)),
        lambda k: Call("ScatterND", floats(4, 2), ints(k), floats(2)),
    ],
)
def test_an_index_out_of_range_stops_the_run(call):
    check_statuses(lambda k: [call(k)], [3, -4], [4, -5, 1 << 32, -(1 << 63)])


def test_the_mean_of_scattered_integers_rounds_down_without_overflow():
    most = np.iinfo(np.int64).max
    operands = (ints(most, -4, 3), ints(0, 0, 1, 1), ints(most, most - 1, 1, -2))
    check_calls([Call("ScatterElements", *operands, reduction="mean")], 29, tk.evaluate)


def test_writing_into_a_cache():
    def table(start):
        cache, update = floats(2, 2, 5, 3), floats(2, 2, 2, 3)
        return [
            Call("TensorScatter", cache, update, ints(0, start)),
            Call("TensorScatter", cache, update, ints(4, 7 * start), mode="circular"),
        ]

    check_statuses(table, [0, 3], [4, -1], opset=24)


def test_sizes_that_the_data_decides_flow_on():
    def table(n):
        x = integers(-1, 2, n, 4).astype(np.float32)
        places = Call("Transpose", Call("NonZero", x))
        rows = Call("Compress", x, integers(0, 2, n).astype(bool), axis=0)
        return [
            Call("Exp", Call("GatherND", x, places)),
            Call("MatMul", rows, Fixed(floats(4, 8))),
            Call("Compress", x, integers(0, 2, 2 * n).astype(bool)),
            Call("Unique", x, outputs=4),
            Call("Unique", integers(0, 2, n, 2), axis=0, sorted=0, outputs=4),
        ]

    check_each(table, [1, 2, 13])


def test_nothing_selected():
    def table(n):
        x = np.zeros((n, 2), np.float32)
        return [Call("NonZero", x), Call("Unique", x), Call("Compress", x, np.zeros(n, bool))]

    check_each(table, [0, 3], oracle=tk.evaluate)


def test_ties_and_nan_in_orderings():
    x = integers(0, 4, 3, 37).astype(np.float32)
    x[1, [5, 20]] = np.nan
    check_calls(
        [
            Call("TopK", x, fixed(9), outputs=2),
            Call("TopK", x, fixed(2), axis=0, largest=0, outputs=2),
            Call("ArgMax", x, axis=1),
            Call("ArgMin", x, axis=-1, keepdims=0, select_last_index=1),
            Call("ArgMax", integers(0, 3, 5, 11).astype(np.uint8)),
        ],
        oracle=tk.evaluate,
    )


def test_k_from_the_data():
    check_statuses(lambda k: [Call("TopK", floats(2, 6), ints(k), outputs=2)], [0, 1, 6], [7, -1])


def test_determinants():
    singular, swap = np.ones((3, 3), np.float32), np.eye(2, dtype=np.float32)[::-1]
    check_each(lambda n: [Call("Det", x) for x in (floats(2, n, n), singular, swap)], [1, 2, 7])
