import tensorkiln as tk
from harness import assert_same, floats, model_of, node, onnx_runtime


def pools(count):
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
    nodes = [node("MaxPool", f"x{n}", f"x{n + 1}", **pool) for n in range(count)]
    nodes.append(node("Conv", f"x{count} w", pads=[1] * 4))
    shapes = {"x0": [1, 8, "h", "v"]}
    model = model_of(nodes, {"x0": floats(1)}, {"w": floats(8, 8, 3, 3)}, shapes=shapes)
    compiled = tk.compile(model, dims={"h": (40, 400), "v": (40, 400)})
    return model, compiled, sum(file.stat().st_size for file in compiled.folder.glob("*.c"))


def test_a_size_is_spelled_out_once():
    model, compiled, size = pools(4)
    assert size < 2.5 * pools(1)[2]
    for height, width in ((40, 40), (41, 97), (128, 63)):
        inputs = {"x0": floats(1, 8, height, width)}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))
