"""Each operator, as a float and where LiteRT has one as an integer kernel, against LiteRT."""

import dataclasses

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats
from lite_files import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    Op,
    T,
    blank,
    constant,
    file_of,
    i32,
    interpreter_of,
    invoke,
    litert,
    samples,
    schema,
)


def x(*shape, seed=0):
    return T(floats(*shape, seed=seed))


def w(*shape):
    return constant(floats(*shape, seed=9) / 2)


def positive(*shape):
    return T(np.abs(floats(*shape)) + 0.5)


def whole(*values):
    return T(np.array(values, np.int32))


def flags(*shape, seed=0):
    return T(floats(*shape, seed=seed) > 0)


def scalar(value, dtype=np.int32):
    return constant(value, dtype)


def case(kind, inputs, options=None, *, to=(np.float32,), **fields):
    return Op(kind, inputs, [blank(dtype=dtype) for dtype in to], options, fields)


def slide(padding, height=1, width=1, **more):
    return {"padding": padding, "strideH": height, "strideW": width, **more}


def pool(kind, height, width, **fields):
    return case(kind, [x(1, 7, 8, 3)], "Pool2D", filterHeight=height, filterWidth=width, **fields)


def strided(begin, end, strides, **masks):
    inputs = [x(3, 4, 5), i32(*begin), i32(*end), i32(*strides)]
    return case("STRIDED_SLICE", inputs, "StridedSlice", **masks)


def transposed(height, width, kernel, **fields):
    inputs = [i32(1, height, width, 4), w(4, kernel, kernel, 3), x(1, 4, 3, 3), w(4)]
    return case("TRANSPOSE_CONV", inputs, "TransposeConv", **fields)


BOOL, INT = {"to": [bool]}, {"to": [np.int32]}
DILATED = {"dilationHFactor": 2, "dilationWFactor": 3}
PADS = constant([[0, 0], [1, 2], [2, 0], [0, 1]], np.int32)
MARGINS = constant([[1, 0], [2, 1]], np.int32)
CORNERS = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]

# These are also tried with int8 tensors.
QUANTIZABLE = [
    case("CONV_2D", [x(2, 7, 8, 3), w(4, 3, 2, 3), w(4)], "Conv2D", **slide(SAME, 2, 1)),
    case("CONV_2D", [x(1, 7, 8, 3), w(4, 1, 1, 3), w(4)], "Conv2D", **slide(SAME, 2, 2)),
    case("CONV_2D", [x(1, 9, 8, 3), w(4, 2, 2, 3), w(4)], "Conv2D", **slide(SAME, 4, 3)),
    case("CONV_2D", [x(1, 7, 8, 3), w(4, 3, 2, 3), w(4)], "Conv2D", **slide(SAME, 2, **DILATED)),
    case(
        "CONV_2D",
        [x(1, 7, 8, 4), w(6, 3, 3, 2), w(6)],
        "Conv2D",
        **slide(VALID, fusedActivationFunction=RELU6),
    ),
    case(
        "DEPTHWISE_CONV_2D",
        [x(1, 7, 8, 3), w(1, 3, 3, 6), w(6)],
        "DepthwiseConv2D",
        **slide(SAME, 2, 2, depthMultiplier=2, fusedActivationFunction=RELU),
    ),
    transposed(8, 6, 3, **slide(SAME, 2, 2)),
    transposed(7, 5, 4, **slide(SAME, 2, 2)),
    transposed(10, 7, 3, **slide(VALID, 2, 2, fusedActivationFunction=RELU)),
    case("FULLY_CONNECTED", [x(2, 3, 4), w(5, 12), w(5)], "FullyConnected"),
    case("FULLY_CONNECTED", [x(2, 3, 4), w(5, 4), None], "FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", [x(2, 4, 3), x(1, 5, 4)], "BatchMatMul", adjX=True, adjY=True),
    *(
        case(kind, [x(2, 3, 4), x(3, 1)], kind.title(), fusedActivationFunction=RELU_N1_TO_1)
        for kind in ("ADD", "SUB", "MUL")
    ),
    case("SQUARED_DIFFERENCE", [x(3, 4), x(4)]),
    case("PRELU", [x(1, 3, 4, 2), w(1, 1, 2)]),
    case("LEAKY_RELU", [x(3, 9)], "LeakyRelu", alpha=0.3),
    *(case(kind, [x(3, 9)]) for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ABS")),
    *(case(kind, [x(3, 9)]) for kind in ("HARD_SWISH", "ELU", "LOGISTIC", "TANH")),
    case("SOFTMAX", [x(2, 3, 7)], "Softmax", beta=0.7),
    case("LOG_SOFTMAX", [x(3, 7)]),
    case("L2_NORMALIZATION", [x(3, 7)], "L2Norm"),
    case("MEAN", [x(2, 4, 5, 3), i32(1, 2)], "Reducer"),
    case("SUM", [x(2, 4, 5), i32(-1, 2)], "Reducer", keepDims=True),
    case("CONCATENATION", [x(2, 3), x(2, 3, seed=1)], "Concatenation", axis=-1),
]
# Likewise, and their results are quantized just as their inputs are.
MOVING = [
    pool("AVERAGE_POOL_2D", 3, 2, **slide(SAME, 2, 2)),
    pool("MAX_POOL_2D", 3, 3, **slide(SAME, 2, 1, fusedActivationFunction=RELU)),
    pool("MAX_POOL_2D", 2, 2, **slide(VALID, 3, 2)),
    *(case(kind, [x(3, 4), x(4)]) for kind in ("MAXIMUM", "MINIMUM")),
    *(case(kind, [x(3, 4, 2), scalar(1)], "Reducer") for kind in ("REDUCE_MAX", "REDUCE_MIN")),
    case("RESHAPE", [x(2, 3, 4), i32(4, -1)]),
    case("RESHAPE", [x(2, 3, 4)], "Reshape", newShape=[6, 4]),
    case("SQUEEZE", [x(1, 3, 1, 2)], "Squeeze", squeezeDims=[-2]),
    case("SQUEEZE", [x(1, 3, 1, 2)], "Squeeze"),
    case("EXPAND_DIMS", [x(3, 2), scalar(-1)]),
    case("TRANSPOSE", [x(2, 3, 4), i32(2, 0, 1)]),
    case("PACK", [x(2, 3), x(2, 3, seed=1)], "Pack", valuesCount=2, axis=-1),
    case("UNPACK", [x(3, 2, 4)], "Unpack", num=2, axis=1, to=[np.float32] * 2),
    case("SPLIT", [scalar(-1), x(3, 6)], "Split", numSplits=3, to=[np.float32] * 3),
    case("SPLIT_V", [x(6, 2), i32(-1, 2), scalar(0)], "SplitV", numSplits=2, to=[np.float32] * 2),
    case("SLICE", [x(3, 4, 5), i32(1, 0, 2), i32(2, -1, 2)]),
    strided([0, -1, 1], [2, 0, 5], [1, -2, 3]),
    strided([1, -1, 1], [2, 0, 3], [1, 1, -1], beginMask=5, endMask=4, shrinkAxisMask=2),
    strided([0, 1, 0, 2], [0, 2, 0, 4], [1] * 4, newAxisMask=1, shrinkAxisMask=2, ellipsisMask=4),
    strided([0, 1, 0, 2], [0, 3, 0, 3], [1] * 4, ellipsisMask=1, newAxisMask=4, shrinkAxisMask=8),
    strided([1, 1, 1], [1, 2, 3], [1, 1, 1], offset=True),
    case("REVERSE_V2", [x(3, 4), i32(1)]),
    case("PAD", [x(1, 3, 4, 2), PADS]),
    case("PADV2", [x(1, 3, 4, 2), PADS, constant([0.5], np.float32)]),
    *(case("MIRROR_PAD", [x(1, 3, 4, 2), PADS], "MirrorPad", mode=mode) for mode in (0, 1)),
    case("GATHER", [x(3, 4, 2), whole([3, 0], [1, 1])], "Gather", axis=1),
    case("GATHER", [x(2, 4, 3), whole([3, 0], [1, 1])], "Gather", axis=1, batchDims=1),
    case("GATHER_ND", [x(3, 4, 2), whole([2, 0], [1, 3])]),
    case("TILE", [x(2, 3), i32(2, 3)]),
    case("BROADCAST_TO", [x(3, 1), i32(2, 3, 4)]),
    case("SPACE_TO_DEPTH", [x(1, 4, 6, 3)], "SpaceToDepth", blockSize=2),
    case("DEPTH_TO_SPACE", [x(1, 2, 3, 8)], "DepthToSpace", blockSize=2),
    case("SPACE_TO_BATCH_ND", [x(2, 5, 6, 2), i32(2, 3), MARGINS]),
    case("BATCH_TO_SPACE_ND", [x(12, 3, 3, 2), i32(2, 3), MARGINS]),
    *(
        case(kind, [x(1, 4, 5, 2), i32(8, 3)], options, **corners)
        for kind, options in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for corners in CORNERS
    ),
    case("SELECT", [flags(3), x(3, 4), x(3, 4, seed=1)]),
    case("SELECT_V2", [flags(4), x(3, 4), x(3, 1)]),
    case("ARG_MAX", [x(3, 9), scalar(1)], "ArgMax", outputType=2, **INT),
    case("ARG_MIN", [x(3, 9), i32(0)], "ArgMin", outputType=4, to=[np.int64]),
    *(case(kind, [x(3, 4), x(4)], **BOOL) for kind in ("LESS", "GREATER")),
    case("SHAPE", [x(3, 4)], "Shape", outType=2, **INT),
]
OTHERS = [
    pool("L2_POOL_2D", 3, 2, **slide(SAME, 2, 2)),
    case("CONV_3D", [x(1, 4, 5, 6, 2), w(2, 3, 1, 2, 3), w(3)], "Conv3D", **slide(SAME, strideD=2)),
    case("CONV_2D", [x(1, 5, 5, 3), x(4, 3, 3, 3), x(4)], "Conv2D", **slide(VALID)),
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [x(1, 2, 3, 7)],
        "LocalResponseNormalization",
        radius=2,
        bias=1.5,
        alpha=0.3,
        beta=0.6,
    ),
    *(case(kind, [x(3, 9)]) for kind in ("CEIL", "FLOOR", "ROUND", "SIGN", "NEG", "SQUARE")),
    *(case(kind, [x(3, 9)]) for kind in ("COS", "SIN", "EXP", "ZEROS_LIKE")),
    *(case(kind, [positive(3, 9)]) for kind in ("LOG", "SQRT", "RSQRT")),
    *(case("GELU", [x(3, 9)], "Gelu", approximate=each) for each in (False, True)),
    case("POW", [positive(3, 4), x(4)]),
    case("DIV", [x(3, 4), x(4)], "Div"),
    case("ADD", [whole(1, 9, -4), whole(2)], "Add", fusedActivationFunction=RELU6, **INT),
    case("ADD_N", [x(3, 4, seed=seed) for seed in range(3)]),
    *(case(kind, [x(3, 9), x(9)]) for kind in ("FLOOR_DIV", "FLOOR_MOD")),
    *(
        case(kind, [whole(7, -7, 7, -7, 6), whole(2, 2, -2, -2, -3)], **INT)
        for kind in ("FLOOR_DIV", "FLOOR_MOD")
    ),
    *(
        case(kind, [whole(1, 2, 3), whole(2)], **BOOL)
        for kind in ("EQUAL", "NOT_EQUAL", "LESS_EQUAL", "GREATER_EQUAL")
    ),
    *(case(kind, [flags(3, 4), flags(4)], **BOOL) for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", [flags(5)], **BOOL),
    *(case(x, [flags(9, 2), i32(1)], "Reducer", **BOOL) for x in ("REDUCE_ANY", "REDUCE_ALL")),
    case("REDUCE_PROD", [x(3, 4), i32(0)], "Reducer"),
    case("CUMSUM", [x(3, 4), scalar(1)], "Cumsum", exclusive=True, reverse=True),
    case("TOPK_V2", [x(3, 9), scalar(4)], to=[np.float32, np.int32]),
    case("CAST", [T(floats(9) * 9)], **INT),
    case("EMBEDDING_LOOKUP", [whole(4, 0, 4), w(5, 3)]),
    case("FILL", [i32(2, 3), x()]),
    case("RANK", [x(2, 3)], **INT),
    case("RANGE", [scalar(9), scalar(1), scalar(-3)], **INT),
    case("BROADCAST_ARGS", [i32(3, 1), i32(2, 1, 4)], **INT),
    case("ONE_HOT", [whole([0, -1], [2, 5]), scalar(3), x(), x(seed=1)], "OneHot", axis=1),
]
# The steps that LiteRT's kernels insist on: scale and zero point.
FIXED_RANGES = {
    "SOFTMAX": (1 / 256, -128),
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
}
# The positions of the data and the weights, and the weights' axis of output channels.
WEIGHTED = {
    "CONV_2D": (0, 1, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 3),
    "TRANSPOSE_CONV": (2, 1, 0),
    "FULLY_CONNECTED": (0, 1, 0),
}


def with_shapes(operator):
    """The operator with the shapes of its results, as a converter would have written it."""
    results = invoke(interpreter_of(file_of([operator])), samples([operator]))
    return dataclasses.replace(operator, outputs=[T(array, "result") for array in results])


def in_steps(tensor, scale, zero_point=0, dtype=np.int8, axis=0):
    if tensor is None or tensor.array.dtype != np.float32:
        return tensor
    steps = np.reshape(scale, [-1 if n == axis else 1 for n in range(tensor.array.ndim)])
    limits = np.iinfo(dtype)
    array = np.clip(np.rint(tensor.array / steps) + zero_point, limits.min, limits.max)
    return T(array.astype(dtype), tensor.role, np.float32(scale), zero_point, axis)


def quantized(operator, dtype=np.int8):
    scale, zero_point = {np.int8: (0.025, -9), np.uint8: (0.025, 119), np.int16: (2**-13, 0)}[dtype]
    inputs = [in_steps(each, scale, zero_point, dtype) for each in operator.inputs]
    if operator.kind in WEIGHTED:
        _, position, axis = WEIGHTED[operator.kind]
        weights = operator.inputs[position]
        if dtype is np.uint8:
            scales, inputs[position] = 0.02, in_steps(weights, 0.02, 131, dtype)
        else:
            scales = np.linspace(0.015, 0.03, weights.array.shape[axis])
            inputs[position] = in_steps(weights, scales, axis=axis)
        wide = np.int64 if dtype is np.int16 else np.int32
        inputs[-1] = in_steps(operator.inputs[-1], scales * scale, dtype=wide)
    if not any(operator.kind == each.kind for each in MOVING) and operator.kind != "CONCATENATION":
        peak = np.abs(operator.outputs[0].array).max()
        own = (peak / 110, zero_point + 14) if dtype is not np.int16 else (peak / 3e4, 0)
        scale, zero_point = FIXED_RANGES.get(operator.kind, own)
    outputs = [in_steps(each, scale, zero_point, dtype) for each in operator.outputs]
    return dataclasses.replace(operator, inputs=inputs, outputs=outputs)


def compare(operators, execute):
    content, arrays = file_of(operators), samples(operators)
    # This one reference kernel leaves the last channel out of its window.
    reference = operators[0].kind != "LOCAL_RESPONSE_NORMALIZATION"
    wanted = invoke(interpreter_of(content, reference), arrays)
    names = [each.name for each in tk.optimize(content, patterns=[]).graph.input]
    got = execute(content, dict(zip(names, arrays, strict=True)))
    for (name, array), want in zip(got.items(), wanted, strict=True):
        if operators[-1].outputs[0].scale is None:
            assert_same({name: array}, {name: want})
        else:
            assert (array.dtype, array.shape) == (want.dtype, want.shape)
            assert np.abs(array.astype(int) - want).max() <= 1


def compiled(content, inputs):
    return tk.compile(content).run(inputs)


def each_of(operators):
    return pytest.mark.parametrize("operator", operators, ids=lambda each: each.kind)


BOTH_WAYS = pytest.mark.parametrize(
    "execute", [tk.evaluate, pytest.param(compiled, marks=pytest.mark.slow)]
)


@BOTH_WAYS
@each_of(QUANTIZABLE + MOVING + OTHERS)
def test_float(operator, execute):
    compare([with_shapes(operator)], execute)


@BOTH_WAYS
@each_of(QUANTIZABLE + MOVING)
def test_int8(operator, execute):
    compare([quantized(with_shapes(operator))], execute)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@each_of([QUANTIZABLE[0], QUANTIZABLE[5], QUANTIZABLE[9], MOVING[0], MOVING[1]])
def test_other_integer_types(operator, dtype):
    compare([quantized(with_shapes(operator), dtype)], tk.evaluate)


def test_weights_of_four_bits():
    operator = quantized(with_shapes(QUANTIZABLE[9]))
    weights = operator.inputs[1]
    operator.inputs[1] = dataclasses.replace(weights, array=weights.array // 16, kind="INT4")
    compare([operator], compiled)


@pytest.mark.parametrize("stored", [np.float16, np.int8])
def test_weights_that_are_widened(stored):
    weights, wide = w(4, 3, 3, 2), blank(4, 3, 3, 2)
    narrow = in_steps(weights, 0.02, 3) if stored is np.int8 else constant(weights.array, stored)
    convolution = Op("CONV_2D", [x(1, 5, 5, 2), wide, w(4)], [blank(1, 5, 5, 4)], "Conv2D")
    convolution.fields = slide(SAME)
    compare([Op("DEQUANTIZE", [narrow], [wide]), convolution], compiled)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_conversions(dtype):
    first = (
        blank(40, dtype=np.int8, scale=0.02, zero_point=-3)
        if dtype is np.uint8
        else blank(40, dtype=np.int16, scale=0.001)
    )
    second = blank(40, dtype=dtype, scale=0.03, zero_point=0 if dtype is np.int16 else 7)
    compare([Op("QUANTIZE", [x(40)], [first]), Op("QUANTIZE", [first], [second])], tk.evaluate)
    compare([Op("DEQUANTIZE", [in_steps(x(40), 0.03, 7)], [blank(40)])], tk.evaluate)


def test_images_keep_their_channels_first_between_convolutions():
    a, b, c, d = (blank(1, 6, 5, 4) for _ in range(4))
    joined, padded = blank(1, 6, 5, 8), blank(1, 9, 7, 9)
    left, right = blank(1, 3, 7, 9), blank(1, 6, 7, 9)
    operators = [
        Op("CONV_2D", [x(1, 6, 5, 3), w(4, 3, 3, 3), w(4)], [a], "Conv2D", slide(SAME)),
        Op("MUL", [a, w(4)], [b], "Mul"),
        Op("PRELU", [b, w(5, 1)], [c]),
        Op("ADD", [x(1, 6, 5, 4), c], [d], "Add"),
        Op("CONCATENATION", [a, d], [joined], "Concatenation", {"axis": 3}),
        Op("PAD", [joined, PADS], [padded]),
        Op("SPLIT_V", [padded, i32(3, -1), scalar(1)], [left, right], "SplitV", {"numSplits": 2}),
    ]
    compare(operators, compiled)
    kinds = [each.op_type for each in tk.optimize(file_of(operators), patterns=[]).graph.node]
    # One for each input and each output.
    assert kinds.count("Transpose") == 4


def test_a_dequantized_constant_is_moved_as_real_numbers():
    table, real = in_steps(w(4, 3), 0.02, 3), blank(4, 3)
    rows = Op("GATHER", [real, whole(2, 0)], [blank(2, 3)], "Gather")
    compare([Op("DEQUANTIZE", [table], [real]), rows], compiled)


@pytest.mark.parametrize("corners", CORNERS)
def test_nearest_neighbours_are_those_of_litert(corners):
    sizes = [(56, 64), (14, 2), (224, 96), (26, 22), (2, 83), (5, 1), (4, 12)]
    ramps = [T(np.arange(old, dtype=np.float32).reshape(1, 1, -1, 1)) for old, _ in sizes]
    kind = "RESIZE_NEAREST_NEIGHBOR"
    resizes = [
        Op(kind, [ramp, i32(1, new)], [blank(1, 1, new, 1)], "ResizeNearestNeighbor", corners)
        for ramp, (_, new) in zip(ramps, sizes, strict=True)
    ]
    compare(resizes, compiled)


@pytest.mark.parametrize(
    ("height", "width", "kernel", "padding"),
    [(8, 5, 1, SAME), (7, 6, 4, SAME), (8, 5, 3, SAME), (10, 7, 3, VALID)],
)
def test_a_transposed_convolution_follows_its_computed_shape(height, width, kernel, padding):
    operator = with_shapes(transposed(height, width, kernel, **slide(padding, 2, 2)))
    operator.inputs[0] = whole(1, height, width, 4)
    compare([operator], compiled)


@pytest.mark.parametrize(("kernel", "padding", "size"), [(2, 1, 8), (3, 1, 8), (3, 2, 9)])
def test_mediapipes_transposed_convolution(kernel, padding, size):
    inputs, options = [x(1, 4, 4, 3), w(5, kernel, kernel, 3), w(5)], np.int32([padding, 2, 2])
    kind, y = "Convolution2DTransposeBias", blank(1, size, size, 5)
    content = file_of([Op(kind, inputs, [y], custom=options.tobytes())])
    interpreter = litert.Interpreter(model_content=content)
    (want,) = invoke(interpreter, [inputs[0].array])
    assert_same(tk.evaluate(content, {"t0": inputs[0].array}), {"t3": want})


def level(size=0, segments=None, indices=None):
    if segments is None:
        return schema.DimensionMetadataT(denseSize=size)
    vectors = schema.Uint8VectorT(segments), schema.Uint16VectorT(indices)
    return schema.DimensionMetadataT(1, 0, 3, vectors[0], 2, vectors[1])


@pytest.mark.parametrize(
    ("order", "blocked", "levels", "count"),
    [
        ([0, 1], None, [level(4), level(0, [0, 2, 2, 3, 5], [0, 5, 1, 2, 3])], 5),
        ([1, 0], None, [level(0, [0, 2], [1, 4]), level(0, [0, 1, 3], [2, 0, 3])], 3),
        ([0, 1, 2], [1], [level(4), level(0, [0, 1, 1, 3, 4], [1, 0, 1, 0]), level(3)], 12),
        ([0, 1, 2, 3], [0, 1], [level(2), level(0, [0, 2, 3], [0, 2, 1]), level(2), level(2)], 12),
    ],
)
def test_sparse_weights(order, blocked, levels, count):
    sparsity, dense = schema.SparsityParametersT(order, blocked, levels), blank(4, 6)
    sparse = constant(floats(count), sparse=((4, 6), sparsity))
    densify = Op("DENSIFY", [sparse], [dense])
    compare([densify, Op("ADD", [x(4, 6), dense], [blank(4, 6)], "Add")], tk.evaluate)


@pytest.mark.parametrize(
    ("block", "details"),
    [
        ((1, 3), schema.BlockwiseQuantizationT(1, 2, 3)),
        ((2, 3), schema.BlockwiseQuantizationT(1, 2, 0, [2, 3])),
        ((3, 1), schema.BlockwiseQuantizationT(1, 2, 0, [3, 1])),
        ((1, 1), schema.MultiAxisQuantizationT(1, 2, 0, [0, 1])),
        ((1, 2), schema.MultiAxisQuantizationT(1, 2, 2, [0])),
    ],
)
def test_blocks(block, details):
    codes, grid = np.arange(24, dtype=np.int8).reshape(4, 6), -(-np.array([4, 6]) // block)
    scales, zeros = floats(*grid), (floats(*grid, seed=1) * 3).astype(np.int8)
    table, real = constant(codes, details=details), blank(4, 6)
    # The unknown operator only gives the numbers their places among the tensors.
    numbers = Op("Unused", [table, constant(scales), constant(zeros)], [blank(1)])
    content = file_of(([], [numbers, Op("DEQUANTIZE", [table], [real])], [real]))
    scale, zero = (np.kron(each, np.ones(block, each.dtype))[:4, :6] for each in (scales, zeros))
    assert_same(tk.evaluate(content, {}), {"t4": (codes - zero) * scale})


def test_a_product_to_int32_takes_the_codes():
    a, b = in_steps(x(2, 3), 0.02, 5), in_steps(x(4, 3), 0.03)
    y = blank(2, 4, dtype=np.int32)
    compare([Op("BATCH_MATMUL", [a, b], [y], "BatchMatMul", {"adjY": True})], compiled)


def test_a_backward_slice_from_before_the_start_is_empty():
    compare([strided([-7], [-9], [-1])], tk.evaluate)


@pytest.mark.parametrize(
    "reader",
    [
        lambda made: case("RANK", [made], **INT),
        lambda made: case("SUM", [made, i32(-1)], "Reducer"),
        lambda made: case("SELECT", [flags(3), made, x(3, 3)]),
        lambda made: case("CONCATENATION", [made, x(3, 3)], "Concatenation", axis=1),
    ],
)
def test_tensors_whose_rank_the_file_does_not_give(reader):
    made = blank()
    compare([Op("RESHAPE", [x(9), i32(3, 3)], [made]), reader(made)], compiled)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_negative_index_is_an_error(dtype):
    model = tk.compile(file_of([case("GATHER", [w(4, 3), T(np.zeros(1, dtype))], "Gather")]))
    np.testing.assert_array_equal(model(np.array([3], dtype)), w(4, 3).array[3:])
    with pytest.raises(tk.InputError):
        model(np.array([-1], dtype))


def test_every_translation_is_tested():
    from tensorkiln.importers.tflite import TRANSLATIONS

    elsewhere = {"QUANTIZE", "DEQUANTIZE", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM", "IF", "WHILE"}
    elsewhere |= {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "DENSIFY"}
    elsewhere |= {x for x in TRANSLATIONS if x.startswith(("Signal", "Convolution2D"))}
    assert {each.kind for each in QUANTIZABLE + MOVING + OTHERS} | elsewhere == set(TRANSLATIONS)
