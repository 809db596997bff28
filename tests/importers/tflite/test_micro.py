"""Quantized operators with random scales give exactly what TensorFlow Lite Micro gives."""

import contextlib

import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import require
from lite_files import SAME, TANH, Op, T, blank, constant, file_of, i32, micro, samples
from tensorkiln.codegen.targets import TARGETS
from tensorkiln.importers import load_model
from tensorkiln.importers.tflite import KERNELS
from zoo import MODELS

I8, I16 = np.int8, np.int16
CASES = {}


class Draw:
    """Tensors of one type, with random codes and encodings. Round scales make many ties."""

    def __init__(self, dtype, seed):
        self.dtype, self.random, self.is_round = dtype, np.random.default_rng(seed), seed % 3 == 2

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def near(self, value, size=None):
        exponent = np.log2(value) + self.random.uniform(-1.5, 1.5, size)
        return np.float32(2 ** (np.rint(exponent) if self.is_round else exponent))

    def codes(self, shape, dtype=None):
        limits = np.iinfo(dtype or self.dtype)
        return self.random.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)

    def encoding(self, span, dtype=None):
        limits = np.iinfo(dtype or self.dtype)
        zero_point = self.pick(-128, int(self.random.integers(-60, 60))) if limits.bits == 8 else 0
        return {"scale": self.near(span / 2**limits.bits), "zero_point": zero_point}

    def x(self, *shape, span=8):
        return T(self.codes(shape), **self.encoding(span))

    def y(self, *shape, span=8):
        return blank(*shape, dtype=self.dtype, **self.encoding(span))

    def like(self, x, *shape):
        return blank(*shape, dtype=self.dtype, scale=x.scale, zero_point=x.zero_point)

    def weights(self, *shape, axis=None, dtype=I8):
        scale = self.near(1 / np.iinfo(dtype).max, None if axis is None else shape[axis])
        if axis is not None and self.pick(False, True):
            scale[:2] *= np.float32([1e-7, 300])
        codes = np.maximum(self.codes(shape, dtype), -np.iinfo(dtype).max)
        return constant(codes, scale=scale, axis=axis or 0)

    def bias(self, x, w, count, dtype=None):
        dtype = dtype or (np.int32 if self.dtype is I8 else np.int64)
        reach = 30 * np.iinfo(self.dtype).max
        return constant(self.random.integers(-reach, reach, count), dtype, scale=x.scale * w.scale)

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def window(self, height, width):
        return {"padding": SAME, "strideH": height, "strideW": width, **self.activation()}


def case(*kinds, types=(I8, I16)):
    def register(function):
        for kind in kinds:
            for dtype in types:
                CASES[f"{kind}-{function.__name__}-{dtype.__name__}"] = kind, function, dtype
        return function

    return register


@case("CONV_2D")
def layer(d, kind):
    x, w = d.x(1, 9, 7, 5), d.weights(19, 3, 2, 5, axis=d.pick(0, 0, None))
    bias = d.bias(x, w, 19, d.pick(None, np.int32))
    fields = d.window(2, 1) | {"dilationWFactor": d.pick(1, 2)}
    return Op(kind, [x, w, bias], [d.y(1, 5, 7, 19, span=60)], "Conv2D", fields)


@case("DEPTHWISE_CONV_2D")
def depthwise(d, kind):
    x, w = d.x(1, 7, 8, 9), d.weights(1, 3, 3, 18, axis=3)
    fields = d.window(1, 2) | {"depthMultiplier": 2}
    y = d.y(1, 7, 4, 18, span=30)
    return Op(kind, [x, w, d.bias(x, w, 18)], [y], "DepthwiseConv2D", fields)


@case("TRANSPOSE_CONV")
def transposed(d, kind):
    x, w = d.x(1, 4, 5, 6), d.weights(9, 3, 3, 6, axis=0)
    inputs = [i32(1, 8, 10, 9), w, x, d.bias(x, w, 9)]
    return Op(kind, inputs, [d.y(1, 8, 10, 9, span=40)], "TransposeConv", d.window(2, 2))


@case("FULLY_CONNECTED")
def dense(d, kind):
    x, w = d.x(30, 21), d.weights(17, 21, axis=d.pick(0, None))
    bias = d.pick(None, d.bias(x, w, 17), d.bias(x, w, 17, np.int32))
    return Op(kind, [x, w, bias], [d.y(30, 17, span=50)], "FullyConnected", d.activation())


@case("FULLY_CONNECTED", types=[I16])
def beyond_32_bits(d, kind):
    x, w = d.x(4, 3000), d.weights(5, 3000)
    x.array[0] = np.sign(w.array[0]) * np.int16(32767)
    return Op(kind, [x, w, d.bias(x, w, 5)], [d.y(4, 5, span=9000)], "FullyConnected")


@case("BATCH_MATMUL")
def matrices(d, kind):
    inputs = [d.x(2, 9, 11), d.x(2, 13, 11)]
    return Op(kind, inputs, [d.y(2, 9, 13, span=200)], "BatchMatMul", {"adjY": True})


@case("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(d, kind):
    x, (height, width) = d.x(1, 14, 15, 9), d.pick((2, 2), (3, 2), (1, 2), (14, 13))
    fields = d.window(2, 1) | {"filterHeight": height, "filterWidth": width}
    return Op(kind, [x], [d.like(x, 1, 7, 15, 9)], "Pool2D", fields)


@case("RESIZE_BILINEAR", types=[I8])
def resize(d, kind):
    x, size = d.x(1, 5, 7, 3), d.pick((10, 14), (13, 4), (1, 9))
    fields = d.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    return Op(kind, [x, i32(*size)], [d.like(x, 1, *size, 3)], "ResizeBilinear", fields)


@case("ADD", "SUB", "MUL")
def binary(d, kind):
    inputs = [d.x(200, 1), d.x(1, 250)]
    return Op(kind, inputs, [d.y(200, 250, span=16)], kind.title(), d.activation())


@case("DIV", types=[I8])
def quotient(d, kind):
    a, b = d.x(90, 1), d.x(1, 90)
    # TensorFlow Lite Micro shifts a tiny quotient by more than 31, which C++ leaves undefined.
    a.array[abs(a.array.astype(int) - a.zero_point) < 32] = 127
    b.array[b.array == b.zero_point] += 1
    return Op(kind, [a, b], [d.y(90, 90)], "Div", d.activation())


@case("SQUARED_DIFFERENCE")
def distance(d, kind):
    return Op(kind, [d.x(50, 1), d.x(1, 50)], [d.y(50, 50, span=60)])


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", types=[I8])
def comparison(d, kind):
    return Op(kind, [d.x(99, 1, span=0.5), d.x(1, 99, span=0.5)], [blank(99, 99, dtype=bool)])


@case("ADD_N", types=[I8])
def terms(d, kind):
    x = d.x(300)
    others = [T(d.codes(300), scale=x.scale, zero_point=x.zero_point) for _ in range(2)]
    return Op(kind, [x, *others], [d.y(300, span=40)])


@case("CUMSUM", types=[I8])
def running(d, kind):
    fields = {"exclusive": d.pick(False, True), "reverse": d.pick(False, True)}
    return Op(kind, [d.x(40, 6), constant(1, np.int32)], [d.y(40, 6, span=60)], "Cumsum", fields)


@case("MEAN", "SUM")
def reduction(d, kind):
    y = d.y(2, 70, span=8 if kind == "MEAN" else 100)
    return Op(kind, [d.x(2, 3, d.pick(4, 5), 70), i32(1, 2)], [y], "Reducer")


@case("PRELU")
def sloped(d, kind):
    slope = constant(d.codes((1, 1, 9), I8), **d.encoding(1, I8))
    return Op(kind, [d.x(1, 20, 20, 9), slope], [d.y(1, 20, 20, 9)])


@case("LEAKY_RELU")
def leaky(d, kind):
    return Op(kind, [d.x(999)], [d.y(999)], "LeakyRelu", {"alpha": d.pick(0.1, 0.25, -0.7, 0.0)})


@case("RELU", "ABS")
@case("ELU", "HARD_SWISH", types=[I8])
def unary(d, kind):
    return Op(kind, [d.x(1500, span=d.pick(2, 8, 30))], [d.y(1500)])


@case("RELU6")
def clamp(d, kind):
    return Op(kind, [x := d.x(999, span=16)], [d.like(x, 999)])


@case("RSQRT", types=[I8])
def root(d, kind):
    x = d.x(999)
    x.array = np.maximum(x.array, x.zero_point)
    return Op(kind, [x], [d.y(999, span=4)])


def fixed(d, *shape, scale, zero_point):
    encoding = {"scale": scale, "zero_point": zero_point} if d.dtype is I8 else {"scale": 2**-15}
    return blank(*shape, dtype=d.dtype, **encoding)


@case("LOGISTIC", "TANH")
def sigmoid(d, kind):
    scale, zero_point = (1 / 128, 0) if kind == "TANH" else (1 / 256, -128)
    x = d.x(5000, span=d.pick(4, 16, 60))
    return Op(kind, [x], [fixed(d, 5000, scale=scale, zero_point=zero_point)])


@case("SOFTMAX")
def rows(d, kind):
    shape = 200, d.pick(2, 12, 35)
    y = fixed(d, *shape, scale=1 / 256, zero_point=-128)
    y = d.pick(y, blank(*shape, dtype=I16, scale=2**-16, zero_point=-32768)) if d.dtype is I8 else y
    return Op(kind, [d.x(*shape, span=d.pick(3, 12, 60))], [y], "Softmax", {"beta": d.pick(1, 0.7)})


@case("LOG_SOFTMAX", "L2_NORMALIZATION", types=[I8])
def normalized(d, kind):
    shape, is_norm = (200, d.pick(1, 2, 12, 35)), kind == "L2_NORMALIZATION"
    y = fixed(d, *shape, scale=1 / 128 if is_norm else 1 / 16, zero_point=0 if is_norm else 127)
    return Op(kind, [d.x(*shape, span=d.pick(3, 12, 60))], [y], "L2Norm" * is_norm)


@case("QUANTIZE")
def from_floats(d, kind):
    y = d.y(999)
    halves = np.float32(d.random.integers(-600, 600, 999) / 2) * y.scale
    return Op(
        kind, [T(np.nextafter(halves, halves * d.random.integers(0, 3, 999), dtype="f"))], [y]
    )


@case("QUANTIZE")
def between_types(d, kind):
    dtype = d.pick(I8, I16, np.int32, np.uint8 if d.dtype is I8 else I8)
    encoding = d.encoding(8, I16 if dtype is np.int32 else dtype)
    encoding["zero_point"] += 128 * (dtype is np.uint8)
    return Op(kind, [d.x(999)], [blank(999, dtype=dtype, **encoding)])


@case("SVDF", types=[I8])
def filters(d, kind):
    dtype = d.pick(I8, I16)
    state = blank(2, 48, dtype=dtype, role="state", scale=d.near(40 / np.iinfo(dtype).max))
    state.zero_point = d.pick(0, -9) * (dtype is I8)
    ages = d.weights(12, 4, dtype=dtype)
    inputs = [d.x(2, 7), d.weights(12, 7), ages, d.bias(state, ages, 6), state]
    return Op(kind, inputs, [d.y(2, 6, span=80)], "SVDF", {"rank": 2, **d.activation()})


@case("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(d, kind):
    by_time = d.pick(False, True)
    shape = (6, 2) if by_time else (2, 6)
    x, y = d.x(*shape, 5), d.y(*shape, 9, span=2)
    weights = [d.weights(9, depth) for depth in (5, 9) for _ in range(4)]
    hidden = blank(2, 9, dtype=d.dtype, role="state", scale=y.scale, zero_point=y.zero_point)
    cell = blank(2, 9, dtype=I16, role="state", scale=2.0 ** d.pick(-15, -13, -12, -11, -9))
    biases = [d.bias(x, w, 9) for w in weights[:4]]
    inputs = [x, *weights, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    fields = {"fusedActivationFunction": TANH, "cellClip": d.pick(0, 0.7, 10), "timeMajor": by_time}
    return Op(kind, inputs, [y], "UnidirectionalSequenceLSTM", fields)


def drawn(name, seed):
    kind, function, dtype = CASES[name]
    return function(Draw(dtype, seed), kind)


def assert_same_bits(operators, calls=1, **options):
    content, arrays = file_of(operators), samples(operators)
    model, oracle = tk.compile(content, **options), micro(content)
    assert len(model.manifest.float_nodes) == sum(x.dtype.kind == "f" for x in arrays)
    for call in range(calls):
        inputs = [np.roll(array, call) for array in arrays]
        got = model.run(dict(zip((x.name for x in model.manifest.inputs), inputs, strict=True)))
        for ours, theirs in zip(got.values(), oracle(*inputs), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seeds", [[2], pytest.param(range(3, 15), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_the_translation(name, seeds):
    for seed in seeds:
        operators = [drawn(name, seed)]
        content, arrays = file_of(operators), samples(operators)
        names = (value.name for value in load_model(content).graph.inputs)
        got = tk.evaluate(content, dict(zip(names, arrays, strict=False)))
        (want,) = micro(content)(*arrays)
        np.testing.assert_array_equal(next(iter(got.values())), want, f"seed {seed}", strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_code(name):
    assert_same_bits([drawn(name, seed) for seed in range(3)], calls=3)


@pytest.mark.parametrize("target", ["native", pytest.param("portable", marks=pytest.mark.slow)])
def test_a_sample_of_the_compiled_code(target):
    names = ["CONV_2D-layer-int8", "FULLY_CONNECTED-dense-int16", "SOFTMAX-rows-int8"]
    assert_same_bits([drawn(name, 2) for name in names], target=target)


@pytest.mark.slow
@pytest.mark.parametrize("target", [x for x in TARGETS if x != "portable"])
def test_every_target(target):
    require(target)
    names = [f"{x}-int8" for x in ("CONV_2D-layer", "DEPTHWISE_CONV_2D-depthwise", "ADD-binary")]
    names += ["TANH-sigmoid-int16", "AVERAGE_POOL_2D-pool-int8", "SOFTMAX-rows-int8"]
    assert_same_bits([drawn(name, seed) for name in names for seed in (0, 2)], target=target)


@pytest.mark.slow
def test_a_keyword_spotter_on_real_clips():
    path = MODELS / "kws_int8.tflite"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    model, oracle = tk.compile(path), micro(path.read_bytes())
    for clip in np.load(MODELS / "kws_1000.npz")["x"].reshape(-1, 1, 49, 10, 1):
        np.testing.assert_array_equal(model(clip), *oracle(clip))


def test_a_softmax_too_long_for_micro():
    x = T(np.zeros((1, 8192), I8), scale=0.1)
    y = blank(1, 8192, dtype=I16, scale=2**-16, zero_point=-32768)
    content = file_of([Op("SOFTMAX", [x], [y], "Softmax", {"beta": 1})])
    assert (tk.evaluate(content, {"t0": x.array})["t1"] == 8 - 32768).all()


def test_slopes_of_16_bits_mean_what_the_file_says():
    """TensorFlow Lite Micro refuses them, and LiteRT reads their bytes as int8."""
    operator = drawn("PRELU-sloped-int16", 0)
    x, (y,), codes = operator.inputs[0], operator.outputs, Draw(I16, 0).codes(9)
    operator.inputs[1] = constant(codes, scale=2**-15)
    real = x.array * np.where(x.array < 0, codes / 2**15, 1) * x.scale
    got = tk.evaluate(file_of([operator]), {"t0": x.array})["t2"]
    np.testing.assert_allclose(got, np.clip(real / y.scale, -32768, 32767), rtol=0, atol=1)


def test_a_mean_follows_its_size():
    operator = drawn("MEAN-reduction-int8", 0)
    model = tk.compile(file_of([operator]), shapes={"t0": (2, 3, (1, 9), 70)})
    for width in (1, 7):
        operator.inputs[0].array = Draw(I8, width).codes((2, 3, width, 70))
        arrays = samples([operator])
        np.testing.assert_array_equal(model(*arrays), *micro(file_of([operator]))(*arrays))


@pytest.fixture
def two_layers(tmp_path):
    d = Draw(I8, 2)
    first = layer(d, "CONV_2D")
    second = Op("LOGISTIC", first.outputs, [fixed(d, 1, 5, 7, 19, scale=2**-8, zero_point=-128)])
    (path := tmp_path / "net.tflite").write_bytes(file_of([first, second]))
    return path


@pytest.mark.parametrize(
    "oracle", [None, "tflm", "litert", pytest.param("onnxruntime", marks=pytest.mark.slow)]
)
def test_verify(two_layers, oracle):
    pytest.importorskip("tflite_micro")
    verdict = tk.verify(two_layers, against=oracle)
    assert verdict
    if oracle in (None, "tflm"):
        assert {x.rule for trial in verdict.trials for x in trial.outputs} == {"exact"}


@pytest.mark.slow
def test_damage_never_ends_in_a_traceback():
    random = np.random.default_rng(0)
    for name in CASES:
        content = file_of([drawn(name, 0)])
        for _ in range(12):
            damaged = np.frombuffer(content, np.uint8).copy()
            damaged[random.integers(8, len(content), 3)] = random.integers(0, 256, 3)
            with contextlib.suppress(tk.Error):
                load_model(damaged.tobytes())


def test_every_kernel_is_tested():
    assert {kind for kind, _, _ in CASES.values()} == set(KERNELS)
