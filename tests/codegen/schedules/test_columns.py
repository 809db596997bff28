import numpy as np
import pytest

import tensorkiln as tk
from harness import check, floats, ints, model_of, node, schedules_of


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMean"])
def test_columns_of_several_blocks(op):
    compiled = check([node(op, "x axes")], {"x": floats(133, 2100)}, {"axes": ints(0)})
    assert schedules_of(compiled) == ["columns"]


def test_a_row_times_a_varying_matrix():
    compiled = check([node("MatMul", "x z")], {"x": floats(1, 1100), "z": floats(1100, 301)})
    assert schedules_of(compiled) == ["columns"]


def test_long_columns_stay_accurate():
    x = np.full((40_000, 256), 0.1, np.float32)
    compiled = tk.compile(model_of([node("ReduceSum", "x axes")], {"x": x}, {"axes": ints(0)}))
    np.testing.assert_allclose(compiled(x)[0], x.sum(0, np.float64), rtol=3e-6)
