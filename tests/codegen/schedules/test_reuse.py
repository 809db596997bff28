"""Equal layers are scheduled once, and still compute with their own weights."""

import numpy as np

import tensorkiln as tk
from harness import check, floats, node, schedules_of
from tensorkiln import te
from tensorkiln.codegen import targets


def convolutions(weights):
    nodes = [node("Conv", f"x{n} w{n}", f"x{n + 1}", pads=[1] * 4) for n in range(len(weights))]
    constants = {f"w{n}": each for n, each in enumerate(weights)}
    return [*nodes, node("Relu", f"x{len(weights)}")], {"x0": floats(1, 32, 16, 16)}, constants


def test_more_equal_layers_need_no_more_kernels(tmp_path):
    def scheduled(count):
        weights = [floats(32, 32, 3, 3, seed=seed) / 17 for seed in range(count)]
        check(*convolutions(weights), dump=tmp_path / str(count))
        lines = (tmp_path / str(count) / "5-loops.txt").read_text().splitlines()
        return sum(line.startswith("kernel") and line.endswith(":") for line in lines)

    assert scheduled(9) == scheduled(4)


def test_a_layer_whose_weights_need_another_algorithm_gets_it():
    weights = [floats(32, 32, 3, 3, seed=seed) / 17 for seed in range(5)]
    weights[2][:, :, 0, 0] = 0
    kinds = [each for each in schedules_of(check(*convolutions(weights))) if each != "fill"]
    assert kinds[1:6] == ["winograd", "winograd", "contraction", "winograd", "winograd"]


def test_weights_that_could_saturate_do_not_share_a_kernel_with_those_that_cannot():
    data, k = np.full((4, 32), 255, np.uint8), te.reduce_axis(32)
    x, outputs, weights = te.placeholder(data.shape, "uint8"), {}, {}
    for name, size in (("small", 60), ("large", 127)):
        weights[name] = np.random.default_rng(0).integers(size - 9, size, (32, 16), np.int8)
        w = te.constant(weights[name])
        outputs[name] = te.compute(
            (4, 16),
            lambda i, n, w=w: te.sum(te.cast(x[i, k], "int32") * te.cast(w[k, n], "int32"), k),
        )
    target = "x86-64-v3" if targets.host_can_run(targets.resolve("x86-64-v3")) else "native"
    got = tk.build([x], outputs, target=target).run({"x": data})
    for name, each in weights.items():
        np.testing.assert_array_equal(got[name], data.astype(np.int32) @ each)
