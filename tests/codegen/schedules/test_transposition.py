import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import check, floats, model_of, node, run_testbench, schedules_of

TYPES = {"a": np.float32, "b": np.int32, "c": np.float16, "d": np.uint8}


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64", "wasm32"])
def test_every_width_of_element(target, tmp_path):
    inputs = {name: (abs(floats(2, 67, 83)) * 50).astype(dtype) for name, dtype in TYPES.items()}
    nodes = [node("Transpose", name, name * 2, perm=[0, 2, 1]) for name in TYPES]
    compiled = tk.compile(model_of(nodes, inputs, outputs="aa bb cc dd"), target=target)
    assert schedules_of(compiled) == ["transpose"] * len(TYPES)
    for got, x in zip(runnable(compiled, tmp_path)(*inputs.values()), inputs.values(), strict=True):
        np.testing.assert_array_equal(got, x.transpose(0, 2, 1))


def test_varying_sizes_with_arithmetic(tmp_path):
    nodes = [node("Transpose", "x", "t"), node("Add", "t z")]
    shapes = {"x": ["m", "n"], "z": ["n", "m"]}
    model = model_of(nodes, {"x": floats(1, 1), "z": floats(1, 1)}, shapes=shapes)
    compiled = tk.compile(model, dims={"m": (0, 150), "n": (0, 150)})
    for m, n in [(0, 9), (1, 1), (7, 150), (64, 64), (150, 150), (65, 71)]:
        inputs = {"x": floats(m, n), "z": floats(n, m, seed=1)}
        np.testing.assert_array_equal(compiled.run(inputs)["y"], inputs["x"].T + inputs["z"])
    run_testbench(compiled, inputs, compiled.run(inputs), tmp_path)


def test_a_panel_that_runs_along_the_sum():
    check([node("Gemm", "x z", transB=1)], {"x": floats(50, 77), "z": floats(70, 77, seed=1)})


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("image", [(2, 3, 58, 45), (1, 3, 1201), (1, 3, 6, 810)])
def test_a_product_writes_channels_first_by_bands(image, threads):
    rank = len(image) - 2
    nodes = [node("Conv", "x w", "c", strides=[2] * rank, pads=[3] * 2 * rank), node("Relu", "c")]
    weights = {"w": floats(35, 3, *[7] * rank) if rank > 1 else floats(35, 3, 49)}
    check(nodes, {"x": floats(*image)}, weights, threads=threads)
