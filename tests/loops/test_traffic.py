import tensorkiln as tk
from harness import floats, ints, model_of, node


def touched(nodes, inputs, constants):
    return [x.bytes for x in tk.compile(model_of(nodes, inputs, constants)).manifest.kernels]


def test_what_is_read_many_times_counts_once():
    kernels = touched([node("MatMul", "x w")], {"x": floats(48, 32), "w": floats(32, 32)}, {})
    assert 4 * (2 * 48 * 32) < max(kernels) <= 4 * (2 * 48 * 32 + 32 * 32) + 128


def test_a_lookup_does_not_count_its_whole_table():
    kernels = touched(
        [node("Gather", "table ids")], {"ids": ints(1, 2)}, {"table": floats(9999, 64)}
    )
    rows = 2 * 64 * 4
    assert 2 * rows <= max(kernels) <= 3 * rows
