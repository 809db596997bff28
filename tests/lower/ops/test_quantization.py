"""The quantized operators against the evaluator, whose integer sums are exact."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
import zoo
from harness import assert_same, check, floats, model_of, node, onnx_runtime
from tensorkiln.codegen.schedules import Machine
from tensorkiln.lower.ops.gguf import FORMATS
from tensorkiln.options import Options
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.verification import verify

MICROSOFT = "com.microsoft"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max, shape, endpoint=True)).astype(dtype)


def steps(size, *shape):
    return np.asarray(size * (1 + np.abs(floats(*shape))), np.float32)


def both(op, operands, varying=1, opset=25, oracle=tk.evaluate, outputs="y", **attributes):
    """The compiled results and the oracle's. The first `varying` operands are inputs."""
    names = ["_" if x is None else f"x{n}" for n, x in enumerate(operands)]
    named = [(name, x) for name, x in zip(names, operands, strict=True) if x is not None]
    inputs, constants = dict(named[:varying]), dict(named[varying:])
    nodes = [node(op, " ".join(names), outputs, **attributes)]
    model = model_of(nodes, inputs, constants, opset=opset)
    return tk.compile(model).run(inputs), oracle(model, inputs)


def assert_within_a_step(got, want):
    assert (got["y"].dtype, got["y"].shape) == (want["y"].dtype, want["y"].shape)
    difference = np.abs(got["y"].astype(int) - want["y"].astype(int))
    assert difference.max() <= 1 and difference.mean() < 0.02
    assert len(np.unique(want["y"])) > 3


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        (np.int8, (), {}),
        (np.uint16, (19,), {"axis": -1}),
        (ml_dtypes.int4, (3, 5), {"axis": 1, "block_size": 4}),
        (ml_dtypes.uint2, (2, 19), {"axis": 0, "block_size": 2}),
    ],
)
def test_quantizing_and_back(dtype, shape, attributes):
    x = floats(3, 19) * 3
    x[0, :5] = [np.nan, np.inf, -np.inf, 3e38, -0.0]
    scale, zero = steps(0.05, *shape), codes(dtype, *shape)
    assert_same(*both("QuantizeLinear", [x, scale, zero], 3, **attributes))
    assert_same(*both("DequantizeLinear", [codes(dtype, 3, 19), scale, zero], **attributes))


def test_ties_round_to_even_at_the_precision_asked_for():
    x = np.arange(-40, 40, dtype=np.float32) / 4 + np.float32(1e-4) * (np.arange(80) % 3 == 0)
    for precision in (1, 10, 16):
        assert_same(
            *both("QuantizeLinear", [x, np.float32(1)], output_dtype=3, precision=precision)
        )


def test_scales_must_fit_the_axis():
    with pytest.raises(tk.ModelError, match="sizes of the scale"):
        both("QuantizeLinear", [floats(2, 5), steps(1, 4)])


@pytest.mark.parametrize("x", [floats(3, 21), np.abs(floats(5)), np.zeros(4, "f"), floats(0, 3)])
def test_dynamic_quantization(x):
    assert_same(*both("DynamicQuantizeLinear", [x], outputs="y scale zero"))


def test_sums_of_extreme_codes_are_exact():
    a, b = np.full((3, 1001), 255, np.uint8), np.full((1001, 19), -128, np.int8)
    got, _ = both("MatMulInteger", [a, b, None, np.int8(127)])
    np.testing.assert_array_equal(got["y"], np.full((3, 19), -255 * 255 * 1001))


@pytest.mark.parametrize("varying", [1, 8])
def test_products_with_a_scale_for_each_row_and_column(varying):
    a, b = codes(np.uint8, 2, 7, 33), codes(np.int8, 33, 19)
    a_zero, b_zero = codes(np.uint8, 7), codes(np.int8, 19)
    assert_same(*both("MatMulInteger", [a, b, a_zero, b_zero], varying))
    operands = [a, steps(0.01, 7), a_zero, b, steps(0.01, 19), b_zero, steps(1), np.int8(3)]
    assert_same(*both("QLinearMatMul", operands, varying))


@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ((2, 3, 9, 8), (18, 3, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 10, 7, 7), (10, 1, 3, 3), {"group": 10, "auto_pad": "SAME_UPPER"}),
        ((1, 4, 12), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [2, 2]}),
    ],
)
def test_convolutions_pad_with_the_zero_point(shape, kernel, attributes):
    x, w, count = codes(np.uint8, *shape), codes(np.int8, *kernel), kernel[0]
    x_zero, w_zero = np.uint8(99), codes(np.int8, count)
    assert_same(*both("ConvInteger", [x, w, x_zero, w_zero], **attributes))
    bias = codes(np.int16, count).astype(np.int32)
    operands = [x, steps(0.02), x_zero, w, steps(0.01, count), w_zero, steps(0.3), x_zero, bias]
    assert_same(*both("QLinearConv", operands, **attributes))


def coded(*shape, seed=0):
    return [
        codes(np.uint8, *shape, seed=seed),
        np.float32(0.0213 + seed / 97),
        np.uint8(120 + seed),
    ]


RESULT = [np.float32(0.0371), np.uint8(101)]
FINE = [np.float32(1 / 256), np.uint8(0)]
FILTERS = [codes(np.uint8, 4, 5, 2, 2), np.float32(0.003), np.uint8(128)]
QLINEAR = [
    ("Add", [*coded(3, 40), *coded(40, seed=1), *RESULT], {}),
    ("Mul", [*coded(3, 40), *coded(3, 1, seed=1), *RESULT], {}),
    ("Sigmoid", [*coded(90), *FINE], {}),
    ("LeakyRelu", [*coded(90), *RESULT], {"alpha": 0.2}),
    ("AveragePool", [*coded(1, 3, 9, 9), *RESULT], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("GlobalAveragePool", [*coded(2, 3, 3, 20), *RESULT], {"channels_last": 1}),
    ("Concat", [*RESULT, *coded(2, 30), *coded(3, 30, seed=1)], {"axis": 0}),
    ("Where", [floats(90) > 0, *coded(90), *coded(90, seed=1), *RESULT], {}),
    ("Conv", [*coded(1, 6, 6, 5), *FILTERS, *RESULT], {"channels_last": 1}),
]


@pytest.mark.parametrize(("name", "operands", "attributes"), QLINEAR, ids=[x[0] for x in QLINEAR])
def test_the_qlinear_family_against_onnx_runtime(name, operands, attributes):
    operands = [None if x is None else np.asarray(x) for x in operands]
    options = {"opset": 21, "oracle": onnx_runtime, "domain": MICROSOFT}
    assert_within_a_step(*both(f"QLinear{name}", operands, **options, **attributes))


@pytest.mark.parametrize("version", [11, 13])
def test_qlinear_softmax_has_the_meaning_of_its_own_opset(version):
    constants = dict(zip("abcd", [*coded()[1:], *FINE], strict=True))
    inputs = {"x": codes(np.uint8, 9, 4, 5)}
    nodes = [node("QLinearSoftmax", "x a b c d", domain=MICROSOFT, axis=1, opset=version)]
    model = model_of(nodes, inputs, constants)
    assert_within_a_step(tk.compile(model).run(inputs), tk.evaluate(model, inputs))


def test_zero_points_may_be_left_out():
    operands = [codes(np.int8, 90), RESULT[0], None, RESULT[0]]
    assert_same(*both("QLinearLeakyRelu", operands, domain=MICROSOFT, alpha=0.3))


def test_products_that_give_floats():
    a, scale, zero = coded(5, 33)
    b, b_scale, b_zero = codes(np.int8, 33, 19), steps(0.001, 19), codes(np.int8, 19)
    operands = [a, b, scale, b_scale, zero, b_zero, floats(19)]
    assert_same(*both("MatMulIntegerToFloat", operands, domain=MICROSOFT))
    operands = [floats(2, 5, 33), b, b_scale, None, floats(19)]
    assert_same(*both("DynamicQuantizeMatMul", operands, domain=MICROSOFT))
    operands = [a, scale, zero, b.T, b_scale, b_zero, codes(np.int16, 19).astype(np.int32)]
    for result in ([], RESULT):
        assert_same(*both("QGemm", operands + result, domain=MICROSOFT, transB=1, alpha=0.5))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_of_a_few_bits(bits):
    sizes = {"K": 40, "N": 19, "bits": bits, "block_size": 16, "domain": MICROSOFT}
    operands = [floats(2, 3, 40), codes(np.uint8, 19, 3, 2 * bits), steps(0.1, 57)]
    groups = np.arange(40, dtype=np.int32) % 3
    rest = {
        2: [floats(19, 3), groups],
        4: [codes(np.uint8, 19 * 2), None, floats(19)],
        8: [],
    }
    assert_same(*both("MatMulNBits", operands + rest[bits], **sizes))


def test_every_block_format_is_decoded_exactly():
    inputs = {name: codes(np.uint8, 16 * size) for name, (_, size, _) in FORMATS.items()}
    nodes = [
        node(
            "DequantizePacked",
            name,
            f"y{name}",
            format=f"gguf:{name}",
            shape=[8, 2 * count],
            output_dtype=1,
        )
        for name, (count, _, _) in FORMATS.items()
    ]
    inputs["mxfp4"][:51:17] = [0, 1, 255]
    inputs["nvfp4"][:4] = [0, 127, 255, 3]
    model = model_of(nodes, inputs, outputs=" ".join(f"y{name}" for name in FORMATS), opset=29)
    got = tk.compile(model).run(inputs)
    for name, want in tk.evaluate(model, inputs).items():
        np.testing.assert_array_equal(got[name], want, name)


@pytest.mark.parametrize(
    ("radix", "attributes"),
    [(8, {"bits": 3}), (3, {"radix": 3, "group_size": 5}), (251, {"radix": 251, "group_size": 7})],
)
def test_packing_and_unpacking(radix, attributes):
    nodes = [
        node("Pack", "x", f"words{word}", axis=0, output_type=word, **attributes)
        for word in (2, 12)
    ]
    nodes += [node("Unpack", f"words{n} count", f"y{n}", axis=0, **attributes) for n in (2, 12)]
    inputs = {"x": codes(np.uint8, 37, 2) % radix, "count": np.array(37)}
    compiled = check(nodes, inputs, None, "words2 words12 y2 y12", 29, tk.evaluate)
    np.testing.assert_array_equal(compiled.run(inputs)["y12"], inputs["x"])
    for count in (-1, 3, 1000):
        with pytest.raises(tk.InputError):
            compiled(inputs["x"], np.array(count))


@pytest.mark.parametrize(
    "name",
    [
        "micro_kws_qoperator",
        *(
            pytest.param(f"{x}_int8", marks=pytest.mark.slow)
            for x in ("kws", "ad", "resnet8", "vww")
        ),
    ],
)
def test_real_models(name):
    try:
        path = zoo.local(f"{name}.onnx")()
    except zoo.UnavailableError as error:
        pytest.skip(str(error))
    subject = Subject(path, Options("net", Machine.of()))
    assert verify(subject, against="reference").passed
    assert len(subject.compiled.manifest.float_nodes) == (2 if "qoperator" in name else 0)
