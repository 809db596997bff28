import numpy as np
import pytest

from harness import floats, model_of, node, onnx_runtime
from tensorkiln.dtypes import INT4, INT8, INT16, UINT8
from tensorkiln.tools.quantize.encoding import Encoding


@pytest.mark.parametrize("dtype", [INT4, INT8, UINT8, INT16], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("axis", "block_size"), [(None, 0), (0, 0), (1, 0), (1, 4)])
def test_simulation_is_what_onnx_runtime_computes(dtype, symmetric, axis, block_size):
    x = floats(6, 10) + 0.5
    encoding = Encoding.of_values(x, dtype, symmetric, axis, block_size)
    settings = {"axis": axis or 0, "block_size": block_size}
    nodes = [
        node("QuantizeLinear", "x s z", "q", **settings),
        node("DequantizeLinear", "q s z", "y", **settings),
    ]
    constants = {"s": encoding.scale, "z": encoding.zero_point.astype(dtype.numpy)}
    model = model_of(nodes, {"x": x}, constants)
    np.testing.assert_array_equal(encoding.simulate(2 * x), onnx_runtime(model, {"x": 2 * x})["y"])
    assert (np.abs(encoding.simulate(x) - x) <= 0.501 * encoding.spread(x.shape)[0]).all()
    assert not encoding.simulate(0 * x).any()


def test_symmetric_int8_leaves_out_the_lowest_code():
    x = np.array([-2, 1], np.float32)
    assert Encoding.of_values(x, INT8).quantize(x).tolist() == [-127, 64]


def test_halves_round_to_even_before_the_zero_point_is_added():
    encoding = Encoding(INT8, np.array(1, np.float32), np.array(1))
    assert encoding.quantize(np.array([0.5, 1.5, 2.5], np.float32)).tolist() == [1, 3, 3]


@pytest.mark.parametrize("high", [0, 1e-44, 3e38])
def test_any_range_has_a_usable_scale(high):
    scale = Encoding.of_range(-high, high, INT8).scale
    assert np.isfinite(scale) and scale >= np.finfo(np.float32).tiny
