import tracemalloc

import numpy as np

import tensorkiln as tk
from harness import floats, ints, model_of, node


def varying(nodes, constants=None):
    model = model_of(nodes, {"x": floats(1, 4)}, constants, shapes={"x": ["n", 4]})
    return tk.compile(model, dims={"n": (1, 1_000_000)})


def test_a_derived_size_is_remembered():
    compiled = varying([node("Tile", "x twice")], {"twice": ints(2, 1)})
    for rows in (3, 5):
        compiled(floats(rows, 4))
    tracemalloc.start()
    results = [compiled(floats(rows, 4, seed=1)) for rows in (3, 5, 3)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    for got in results:
        np.testing.assert_array_equal(got, np.tile(floats(len(got) // 2, 4, seed=1), (2, 1)))
    assert [len(got) for got in results] == [6, 10, 6]


def test_a_size_that_the_data_decides_is_not():
    compiled = varying([node("NonZero", "x")])
    for x in (np.zeros((3, 4), np.float32), floats(3, 4), np.eye(3, 4, dtype=np.float32)):
        np.testing.assert_array_equal(compiled(x), np.nonzero(x))
