"""Quantized graphs run in integers, within one step of the evaluator."""

import re

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import GUESTS, runnable
from harness import ints, model_of, node, run_testbench, schedules_of
from quantized import Graph


def convolutions(g):
    x = g.input((1, 3, 9, 11))
    w = g.weights((20, 3, 3, 3), axis=0)
    y = g.op("Relu", g.op("Conv", x, w, g.bias(20), pads=[1, 1, 1, 1], strides=[2, 1]))
    yield g.quantized(y, 0.1, -100)
    x = g.input((2, 32, 5, 7), zero=200, dtype=np.uint8)
    y = g.op("Conv", x, g.weights((18, 16, 3, 2), axis=0), group=2, pads=[0, 1, 2, 0])
    yield g.quantized(y, 0.5, 120, np.uint8)
    y = g.op("Conv", x, g.weights((9, 32, 1, 1), zero=131, dtype=np.uint8))
    yield g.quantized(g.op("Clip", y, np.float32(-3), np.float32(6)), 0.1)


def depthwise(g):
    x = g.input((1, 19, 8, 9))
    y = g.op("Conv", x, g.weights((19, 1, 3, 3), axis=0), g.bias(19), group=19, pads=[1] * 4)
    yield g.quantized(y, 0.1)
    w = g.weights((38, 1, 2, 2), axis=0, zero=None, dtype=np.uint8)
    yield g.quantized(g.op("Conv", x, w, group=19, strides=[2, 2]), 0.1)


def transposed(g):
    x = g.input((1, 8, 5, 6))
    for geometry in (
        {"strides": [2, 2], "pads": [1, 0, 1, 1]},
        {"strides": [2, 4], "dilations": [2, 2]},
    ):
        y = g.op("ConvTranspose", x, g.weights((8, 10, 3, 4), axis=1), g.bias(10), **geometry)
        yield g.quantized(g.op("Relu", y), 0.1)


def dense(g):
    x = g.input((7, 45))
    y = g.op("Gemm", x, g.weights((33, 45), axis=0), g.bias(33), transB=1)
    yield g.quantized(y, 0.3)
    y = g.op("MatMul", g.input((1, 64)), g.weights((64, 70), axis=1, dtype=ml_dtypes.int4))
    yield g.quantized(g.op("Add", y, g.bias(70)), 0.03)
    yield g.quantized(g.op("MatMul", g.input((3, 80)), g.weights((80, 2))), 0.3)


def batched(g):
    a, b = g.input((2, 3, 9, 21)), g.input((2, 3, 13, 21), 0.02, 140, np.uint8)
    y = g.op("MatMul", a, g.op("Transpose", b, perm=[0, 1, 3, 2]))
    yield g.quantized(y, 0.6)


def sixteen_bits(g):
    x = g.input((5, 40), 0.001, -700, np.int16)
    yield g.quantized(g.op("MatMul", x, g.weights((40, 17), axis=1)), 0.01, 50, np.int16)
    deep = g.input((3, 3000), 0.001, 40000, np.uint16)
    yield g.quantized(g.op("MatMul", deep, g.weights((3000, 9), axis=1)), 0.3, 9, np.int16)
    other = g.input((5, 40), 0.0007, 9, np.int16)
    yield g.quantized(g.op("Add", x, other), 0.0015, 50, np.int16)


def large_and_small_multipliers(g):
    x = g.input((6, 4), 1.0, 0)
    yield g.quantized(g.op("MatMul", x, g.weights((4, 9), axis=1, scale=1.0)), 1.0, 0, np.int16)
    y = g.op("Gemm", x, g.weights((4, 9), axis=1, scale=1e-12), g.bias(9, 50))
    yield g.quantized(y, 1.0)
    w = g.op("DequantizeLinear", g.codes((4, 3), np.int8), np.float32([300, 1e-3, 1e-9]))
    yield g.quantized(g.op("Gemm", x, w, g.bias(3, 20)), 0.7)


def arithmetic(g):
    a, b = g.input((2, 11, 7)), g.input((11, 1), 0.02, 100, np.uint8)
    yield g.quantized(g.op("Relu", g.op("Add", a, b)), 0.07, -20)
    yield g.quantized(g.op("Sub", a, g.weights((7,))), 0.06)
    yield g.quantized(g.op("Mul", a, b), 0.1)
    yield g.quantized(g.op("PRelu", a, g.weights((11, 1))), 0.06)
    yield g.quantized(g.op("Concat", a, g.input((2, 5, 7), 0.03), axis=1), 0.05, 3)


def pools(g):
    x = g.input((1, 10, 9, 8))
    window = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}
    yield g.quantized(g.op("MaxPool", x, **window), 0.05, 3)
    yield g.quantized(g.op("AveragePool", x, **window), 0.03)
    yield g.quantized(g.op("GlobalAveragePool", x), 0.01)
    yield g.quantized(g.op("ReduceMean", x, ints(3)), 0.02)
    wide = g.op("MaxPool", g.input((1, 8, 40, 40)), kernel_shape=[2, 2], strides=[2, 2])
    yield g.quantized(wide, 0.05, 3)
    y = g.op("Relu", g.op("Conv", x, g.weights((12, 10, 1, 1), axis=0)))
    yield g.quantized(g.op("Flatten", g.op("MaxPool", y, **window)), 0.1)


def tables(g):
    x = g.input((4, 100), 0.04)
    yield g.quantized(g.op("Softmax", x), 1 / 1024, -128)
    yield g.quantized(g.op("Softmax", x, axis=0), 1 / 65536, 0, np.uint16)
    yield g.quantized(g.op("LogSoftmax", x), 0.06, 127)
    yield g.quantized(g.op("LogSoftmax", x, axis=0), 0.0002, 32767, np.int16)
    yield g.quantized(g.op("Mul", x, g.op("Sigmoid", x)), 0.03)
    y = g.requantized(g.op("MatMul", x, g.weights((100, 19), axis=1)), 0.3)
    yield g.quantized(g.op("LeakyRelu", y), 0.3)


FAMILIES = [
    convolutions,
    depthwise,
    transposed,
    dense,
    batched,
    sixteen_bits,
    large_and_small_multipliers,
    arithmetic,
    pools,
    tables,
]


def built(families, **options):
    graph = Graph(**options)
    return graph, " ".join(name for family in families for name in family(graph))


def source_of(compiled):
    return "".join(path.read_text() for path in compiled.folder.glob("*.c"))


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_are_integer_and_within_one_step(family):
    graph, outputs = built([family])
    compiled = graph.check(outputs=outputs)
    assert compiled.manifest.float_nodes == []
    assert not re.search(r"\b(float|double|f32)", source_of(compiled))
    extreme, _ = built([family], extreme=True)
    extreme.check(outputs=outputs, target="portable")


@pytest.mark.parametrize(
    "target", ["x86-64", "x86-64-v4", *(x for x in GUESTS if x != "cortex-m7")]
)
def test_every_target_gives_the_same_bits(target, tmp_path):
    graph, outputs = built(FAMILIES)
    model = graph.model(outputs)
    got = runnable(tk.compile(model, target=target), tmp_path).run(graph.inputs)
    for name, want in tk.compile(model, target="portable").run(graph.inputs).items():
        np.testing.assert_array_equal(got[name], want, name)


def test_kernels_stay_in_bounds(tmp_path):
    graph, outputs = built(FAMILIES[:5])
    model = graph.model(outputs)
    want = tk.compile(model, target="portable").run(graph.inputs)
    run_testbench(tk.compile(model), graph.inputs, want, tmp_path)


def test_a_function_of_one_code_is_the_specification_exactly():
    g = Graph()
    x = g.input((256,), 0.25, 0)
    g.inputs["x0"] = np.arange(-128, 128, dtype=np.int8)
    ties, curve = g.quantized(x, 0.5, 1), g.quantized(g.op("Tanh", x), 1 / 128, 0)
    g.check(steps=0, outputs=f"{ties} {curve}")


def test_exact_rounds_as_the_specification_does():
    g = Graph()
    g.quantized(
        g.op(
            "MatMul",
            g.input((9, 2), 0.5),
            g.op("DequantizeLinear", np.int8([[1], [2]]), np.float32(1)),
        ),
        1.0,
    )
    g.check(steps=0, exact=True)


def test_products_are_integer_even_if_their_results_are_not():
    g = Graph()
    g.op("Erf", g.op("MatMul", g.input((9, 40)), g.weights((40, 24), axis=1, scale=0.001)))
    compiled = g.check()
    assert schedules_of(compiled) == ["integer"]
    assert any("Erf" in node for node in compiled.manifest.float_nodes)


def test_dynamic_quantization_with_varying_sizes_and_threads():
    g = Graph()
    x = g.real(70, 96)
    g.nodes.append(node("DynamicQuantizeLinear", x, "codes scale zero"))
    total = g.op("MatMulInteger", "codes", g.codes((96, 200), np.uint8), "zero", np.uint8(120))
    g.op("Mul", g.op("Cast", total, to=1), "scale")
    model = g.model(shapes={x: ("rows", 96)})
    compiled = tk.compile(model, dims={"rows": (1, 70)}, threads=2)
    assert "integer" in schedules_of(compiled)
    for rows in (1, 13, 70):
        feeds = {x: g.inputs[x][:rows]}
        np.testing.assert_allclose(compiled(feeds[x]), *tk.evaluate(model, feeds).values(), 1e-5)


def test_a_large_constant_that_is_added_keeps_its_size():
    g = Graph()
    g.quantized(g.op("Add", g.input((100, 96)), g.weights((100, 96))), 0.06)
    assert g.check().weight_bytes < 1.1 * 100 * 96


def test_sums_of_varying_length():
    g = Graph()
    x = g.input((5, 37))
    length = g.op("Shape", x, start=1)
    w = g.op("Slice", g.weights((37, 20), axis=1), ints(0), length)
    scores = g.op("MatMul", g.op("Transpose", x), x)
    results = g.op("MatMul", x, w), g.op("Softmax", x), g.op("ReduceSum", x, ints(1)), scores
    outputs = " ".join(
        g.quantized(*pair) for pair in zip(results, (0.3, 1 / 256, 1, 1), strict=True)
    )
    model = g.model(outputs, shapes={"x0": (5, "length")})
    compiled = tk.compile(model, dims={"length": (1, 37)})
    assert compiled.manifest.float_nodes == []
    for size in (37, 1, 18):
        feeds = {"x0": g.inputs["x0"][:, :size]}
        got = compiled.run(feeds)
        for name, want in tk.evaluate(model, feeds).items():
            assert np.abs(got[name].astype(int) - want).max() <= 1, name


@pytest.mark.parametrize("target", ["native", "portable"])
def test_integer_kernels_keep_four_bit_weights_in_four_bits(target):
    g = Graph()
    w = g.weights((64, 32, 3, 3), axis=0, dtype=ml_dtypes.int4)
    g.quantized(g.op("Conv", g.input((1, 32, 6, 6)), w), 0.05)
    assert g.check(target=target).weight_bytes <= 0.55 * 64 * 32 * 9


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("dtype", "zero", "axis", "block_size", "share"),
    [
        (np.int8, 0, 1, 0, 0.28),
        (ml_dtypes.int4, 0, 0, 32, 0.17),
        (ml_dtypes.uint4, None, 0, 32, 0.2),
    ],
)
def test_weights_stay_packed_under_float_activations(rows, dtype, zero, axis, block_size, share):
    g = Graph()
    w = g.weights((256, 192), axis, zero=zero, dtype=dtype, block_size=block_size)
    g.op("MatMul", g.real(rows, 256), w)
    assert g.check().weight_bytes <= share * 256 * 192 * 4


@pytest.mark.parametrize(("dtype", "share"), [(np.int8, 0.28), (ml_dtypes.int4, 0.15)])
def test_embeddings_and_convolutions_stay_packed(dtype, share):
    g = Graph()
    g.inputs["ids"] = ints(3, 499, 0)
    rows = g.op("Gather", g.weights((500, 97), axis=0, dtype=dtype), "ids")
    image = g.op("Conv", g.real(1, 32, 12, 12), g.weights((48, 32, 3, 3), axis=0, dtype=dtype))
    compiled = g.check(outputs=f"{rows} {image}")
    assert compiled.weight_bytes <= share * (500 * 97 + 48 * 32 * 9) * 4


def test_a_batch_normalization_between_quantizers_stays_in_integers():
    x = np.random.default_rng(0).integers(-128, 128, (1, 8, 5, 5), np.int8)
    constants = {
        "s": np.float32(0.05),
        "z": np.int8(3),
        "codes": np.arange(-4, 4, dtype=np.int8) * 9,
    }
    constants |= {
        "shift": np.linspace(-1, 1, 8, dtype=np.float32),
        "spread": np.arange(1, 9, dtype=np.float32),
    }
    nodes = [
        node("DequantizeLinear", "x s z", "a"),
        node("DequantizeLinear", "codes s", "gain"),
        node("BatchNormalization", "a gain shift shift spread", "n"),
        node("QuantizeLinear", "n s z"),
    ]
    model = model_of(nodes, {"x": x}, constants)
    compiled = tk.compile(model)
    assert not compiled.manifest.float_nodes
    assert np.abs(compiled(x).astype(int) - tk.evaluate(model, {"x": x})["y"]).max() <= 1
