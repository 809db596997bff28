"""Standard operators against ONNX Runtime, at random opsets, shapes and attributes."""

import os

import numpy as np
import pytest

from graph.reference.single_node import Draw, assert_agrees, node_model

TRIALS = int(os.environ.get("TENSORKILN_TRIALS", 25))
CASES = []


def case(*op_types):
    def add(make):
        CASES.extend(pytest.param(make, op_type, id=op_type) for op_type in op_types)
        return make

    return add


def tensor(draw, lowest_rank=1, smallest=0):
    return draw.floats(*draw.ints(smallest, 4, draw.int(lowest_rank, 4)))


def some_axis(draw, x, opset=11):
    return draw.int(-x.ndim if opset >= 11 else 0, x.ndim - 1)


def some_axes(draw, rank, opset=11):
    axes = draw.generator.permutation(rank)[: draw.int(1, rank)].tolist()
    return [axis - draw.pick(0, rank if opset >= 11 else 0) for axis in axes]


@case("Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt")
@case("Reciprocal", "Floor", "Ceil", "Round", "Erf", "IsNaN")
@case("IsInf", "Elu", "Selu", "Celu", "LeakyRelu", "Softplus", "HardSigmoid", "Gelu")
@case("Mish", "Sin", "Atan")
def unary(draw, op_type):
    x = np.asarray(tensor(draw, 0) * 3)
    x.flat[:1] = draw.pick(0.0, np.nan, 2.5, -30.0, 30.0)
    return node_model(op_type, 20, [x])


@case("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Less", "Equal")
def binary(draw, op_type):
    dtype = draw.pick(np.int32, np.int64, np.float32, np.float64)
    shape = draw.ints(0, 3, draw.int(0, 3))
    a = draw.integers(-9, 9, *shape, dtype=dtype)
    b = draw.integers(1, 4, *(draw.pick(1, size) for size in shape[1:]), dtype=dtype)
    b = b if op_type == "Pow" else b * dtype(draw.pick(1, -1))
    fmod = draw.pick(1, int(a.dtype.kind == "f")) if op_type == "Mod" else None
    return node_model(op_type, 14, [a, b], fmod=fmod)


@case("Softmax", "LogSoftmax", "Hardmax", "Flatten")
def over_an_axis(draw, op_type):
    x, opset = tensor(draw, 2), draw.pick(7, 11, 13)
    return node_model(op_type, opset, [x], axis=draw.maybe(some_axis(draw, x, opset)))


@case("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@case("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def reduction(draw, op_type):
    x, opset = np.abs(tensor(draw, smallest=1)), draw.pick(7, 11, 13, 18)
    if "Log" not in op_type and draw.int(0, 1):
        x = draw.integers(-2, 2, *x.shape[:2], dtype=np.int32)
    axes, keepdims = draw.maybe(some_axes(draw, x.ndim, opset)), draw.int(0, 1)
    if opset < (13 if op_type == "ReduceSum" else 18):
        return node_model(op_type, opset, [x], axes=axes, keepdims=keepdims)
    noop = draw.int(0, 1)
    return node_model(op_type, opset, [x, axes], keepdims=keepdims, noop_with_empty_axes=noop)


@case("ArgMax", "ArgMin")
def extreme_position(draw, op_type):
    x = tensor(draw, smallest=1).round()
    options = {"keepdims": draw.int(0, 1), "select_last_index": draw.int(0, 1)}
    return node_model(op_type, 13, [x], axis=some_axis(draw, x), **options)


@case("CumSum")
def running_total(draw, op_type):
    x = tensor(draw)
    options = {"exclusive": draw.int(0, 1), "reverse": draw.int(0, 1)}
    return node_model(op_type, 14, [x, some_axis(draw, x)], **options)


@case("TopK")
def top_k(draw, op_type):
    x = tensor(draw, smallest=1).round()
    axis = some_axis(draw, x)
    k = [draw.int(0, x.shape[axis])]
    return node_model(op_type, 11, [x, k], 2, axis=axis, largest=draw.int(0, 1))


@case("Squeeze", "Unsqueeze")
def unit_axes(draw, op_type):
    opset = draw.pick(7, 11, 13)
    axes = some_axes(draw, 4, opset)
    x = draw.floats(*draw.ints(0, 3, 4 - len(axes)))
    x = np.expand_dims(x, axes) if op_type == "Squeeze" else x
    return (
        node_model(op_type, 13, [x, axes])
        if opset == 13
        else node_model(op_type, opset, [x], axes=axes)
    )


@case("Slice")
def slices(draw, op_type):
    x = tensor(draw, smallest=1)
    axes = some_axes(draw, x.ndim)
    starts, ends = draw.ints(-6, 6, len(axes)), draw.ints(-6, 6, len(axes))
    if draw.int(0, 3) == 0:
        return node_model(
            op_type, 9, [x], starts=starts, ends=ends, axes=[a % x.ndim for a in axes]
        )
    return node_model(op_type, 13, [x, starts, ends, axes, [draw.pick(-2, -1, 1, 3) for _ in axes]])


@case("Pad")
def pad(draw, op_type):
    x, mode = (
        draw.floats(*draw.ints(4, 5, draw.int(1, 3))),
        draw.pick("constant", "edge", "reflect", "wrap"),
    )
    pads = draw.ints(-1, 2, 2 * x.ndim)
    if mode != "wrap" and draw.int(0, 1):
        return node_model(op_type, 7, [x], pads=pads, mode=mode, value=1.5)
    return node_model(op_type, 19, [x, pads, draw.maybe(draw.floats())], mode=mode)


@case("Split")
def split(draw, op_type):
    sizes, opset = draw.ints(0, 3, 3), draw.pick(7, 13, 18)
    x = draw.floats(2, sum(sizes))
    if opset == 18:
        return node_model(op_type, 18, [draw.floats(2, draw.int(7, 12))], 3, axis=-1, num_outputs=3)
    if opset == 13:
        return node_model(op_type, 13, [x, sizes], 3, axis=-1)
    return node_model(op_type, 7, [x], 3, axis=1, split=sizes)


@case("Gather", "GatherElements", "Scatter", "ScatterElements")
def picking(draw, op_type):
    x = tensor(draw, smallest=1)
    axis = some_axis(draw, x)
    shape = [draw.int(1, size) for size in x.shape]
    indices = draw.integers(-x.shape[axis], x.shape[axis] - 1, *shape)
    if op_type == "Scatter":
        return node_model(
            op_type, 9, [x, indices % x.shape[axis], draw.floats(*shape)], axis=axis % x.ndim
        )
    if op_type == "ScatterElements":
        reduction = draw.pick("add", "mul", "max", "min")
        return node_model(
            op_type, 18, [x, indices, draw.floats(*shape)], axis=axis, reduction=reduction
        )
    return node_model(op_type, 13, [x, indices], axis=axis)


@case("GatherND")
def gather_nd(draw, op_type):
    batch_dims = draw.int(0, 1)
    indices = draw.integers(-3, 2, 3, *draw.ints(0, 2, draw.int(0, 2)), draw.int(1, 2))
    return node_model(op_type, 13, [draw.floats(3, 3, 4), indices], batch_dims=batch_dims)


@case("OneHot")
def one_hot(draw, op_type):
    inputs = [draw.integers(-6, 6, 2, 3), 4, draw.floats(2)]
    return node_model(op_type, 11, inputs, axis=draw.int(-3, 2))


@case("ReverseSequence")
def reverse_sequence(draw, op_type):
    time = draw.int(0, 1)
    inputs = [draw.floats(4, 4, 2), draw.integers(0, 4, 4)]
    return node_model(op_type, 10, inputs, time_axis=time, batch_axis=1 - time)


@case("Range")
def ranges(draw, op_type):
    dtype = draw.pick(np.int32, np.int64, np.float32)
    return node_model(
        op_type, 11, [dtype(each) for each in (*draw.ints(-9, 9, 2), draw.pick(-3, 1, 2.5))]
    )


@case("Cast")
def cast(draw, op_type):
    x = draw.pick(draw.positive(5) * 100, draw.integers(-300, 300, 5), draw.floats(5) > 0)
    return node_model(op_type, draw.pick(9, 21), [x], to=draw.pick(1, 2, 3, 6, 7, 8, 9, 10, 11))


@case("Gemm")
def gemm(draw, op_type):
    (m, k, n), (ta, tb) = draw.ints(1, 4, 3), draw.ints(0, 1, 2)
    a, b = draw.floats(m, k), draw.floats(k, n)
    c = draw.floats(*draw.pick((), (n,), (m, 1), (m, n)))
    inputs = [a.T.copy() if ta else a, b.T.copy() if tb else b, c]
    return node_model(
        op_type, draw.pick(7, 13), inputs, transA=ta, transB=tb, alpha=0.5, beta=draw.pick(0.0, 2.0)
    )


def geometry(draw, rank, dilates=True):
    auto_pad = draw.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    explicit = auto_pad == "NOTSET"
    return {
        "auto_pad": auto_pad,
        "kernel_shape": draw.ints(2, 3, rank),
        "strides": draw.ints(1, 3 if explicit else 2, rank),
        "pads": draw.ints(0, 1, 2 * rank) if explicit else None,
        "dilations": draw.ints(1, 2, rank) if explicit and dilates else None,
    }


@case("Conv", "ConvTranspose")
def convolution(draw, op_type):
    rank, group, inner, outer = draw.ints(1, 3, 4)
    options = geometry(draw, rank)
    x = draw.floats(draw.int(1, 2), group * inner, *draw.ints(5, 7, rank))
    channels = (group * outer, inner) if op_type == "Conv" else (group * inner, outer)
    if op_type == "ConvTranspose" and options["pads"]:
        options["output_padding"] = [draw.int(0, stride - 1) for stride in options["strides"]]
    inputs = [
        x,
        draw.floats(*channels, *options["kernel_shape"]),
        draw.maybe(draw.floats(group * outer)),
    ]
    return node_model(op_type, draw.pick(7, 11, 22), inputs, group=group, **options)


@case("MaxPool", "AveragePool", "LpPool")
def pool(draw, op_type):
    rank, opset = draw.int(1, 3), draw.pick(8, 19, 22)
    options = geometry(draw, rank, dilates=opset > 8)
    if opset > 8:
        options["ceil_mode"] = draw.int(0, 1)
    name = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op_type]
    options[name] = draw.int(1, 3) if name == "p" else draw.int(0, 1)
    x = draw.floats(2, 2, *draw.ints(5, 8, rank)).round(1)
    return node_model(op_type, opset, [x], 2 if op_type == "MaxPool" else 1, **options)


@case("BatchNormalization")
def batch_normalization(draw, op_type):
    x, opset = tensor(draw, 2, 1), draw.pick(7, 9, 15)
    spatial = draw.int(0, 1) if opset == 7 else None
    shape = x.shape[1:] if spatial == 0 else x.shape[1:2]
    inputs = [x, *(draw.positive(*shape) for _ in range(4))]
    if opset == 15 and draw.int(0, 1):
        return node_model(op_type, 15, inputs, 3, training_mode=1, momentum=0.7)
    return node_model(op_type, opset, inputs, spatial=spatial, momentum=draw.maybe(0.5))


@case("LayerNormalization", "SimplifiedLayerNormalization")
def layer_normalization(draw, op_type):
    x = tensor(draw, smallest=2)
    axis = some_axis(draw, x)
    outputs = 3 if op_type == "LayerNormalization" else 2
    return node_model(
        op_type, draw.pick(12, 17), [x, draw.floats(*x.shape[axis:])], outputs, axis=axis
    )


@case("GroupNormalization")
def group_normalization(draw, op_type):
    inputs = [draw.floats(2, 6, *draw.ints(2, 3, draw.int(1, 3))), draw.floats(6), draw.floats(6)]
    return node_model(op_type, 21, inputs, num_groups=draw.pick(1, 2, 3))


@case("Upsample")
def upsample(draw, op_type):
    x, mode, opset = draw.floats(1, 2, 4, 5), draw.pick("nearest", "linear"), draw.pick(7, 9, 10)
    scales = [1.0, 1.0, draw.pick(1.0, 1.5, 3.0), draw.pick(1.2, 2.0, 0.7 if opset == 10 else 2.5)]
    if opset == 7:
        return node_model(op_type, 7, [x], scales=scales, mode=mode)
    return node_model(
        "Resize" if opset == 10 else op_type, opset, [x, np.float32(scales)], mode=mode
    )


@case("Resize")
def resize(draw, op_type):
    x, mode = draw.floats(1, 2, *draw.ints(2, 7, 2)), draw.pick("nearest", "linear", "cubic")
    scales = np.float32([1, 1, draw.pick(0.5, 0.7, 1.5, 2), draw.pick(0.6, 1.7, 3)])
    target = draw.pick([scales], [None, [1, 2, *draw.ints(1, 9, 2)]])
    transformation = draw.pick(
        *["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
    )
    return node_model(
        op_type,
        19,
        [x, None, *target],
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        exclude_outside=draw.int(0, 1) if mode == "cubic" else 0,
    )


@case("GridSample")
def grid_sample(draw, op_type):
    rank = draw.int(2, 3)
    return node_model(
        op_type,
        20,
        [draw.floats(2, 2, *draw.ints(2, 5, rank)), draw.floats(2, *[3] * rank, rank)],
        mode=draw.pick("nearest", "linear", "cubic" if rank == 2 else "linear"),
        padding_mode=draw.pick("zeros", "border", "reflection"),
        align_corners=draw.int(0, 1),
    )


@case("RoiAlign", "MaxRoiPool")
def regions(draw, op_type):
    x, items = draw.floats(2, 2, 7, 8), draw.integers(0, 1, 3)
    boxes = (draw.positive(3, 2, 2).cumsum(1) * 7 - 2).reshape(3, 4)
    scale = draw.pick(0.5, 1.0)
    if op_type == "MaxRoiPool":
        rois = np.column_stack([items, boxes]).astype(np.float32)
        return node_model(op_type, 7, [x, rois], pooled_shape=[2, 3], spatial_scale=scale)
    options = {
        "mode": draw.pick("avg", "max"),
        "sampling_ratio": draw.int(0, 2),
        "spatial_scale": scale,
    }
    return node_model(
        op_type, draw.pick(10, 16), [x, boxes, items], output_height=2, output_width=3, **options
    )


@case("NonMaxSuppression")
def suppression(draw, op_type):
    inputs = [draw.positive(2, 20, 4), draw.positive(2, 2, 20), [draw.int(0, 9)], draw.positive(1)]
    inputs.append(draw.maybe(draw.positive(1)))
    return node_model(op_type, 11, inputs, center_point_box=draw.int(0, 1))


@case("RNN", "GRU", "LSTM")
def recurrent(draw, op_type):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op_type]
    direction = draw.pick("forward", "reverse", "bidirectional")
    ways, rows = 2 if direction == "bidirectional" else 1, gates * 5
    inputs = [draw.floats(4, 3, 2), draw.floats(ways, rows, 2), draw.floats(ways, rows, 5) / 2]
    optional = [
        draw.floats(ways, 2 * rows),
        draw.integers(0, 4, 3, dtype=np.int32),
        draw.floats(ways, 3, 5),
    ]
    options = {"direction": direction, "hidden_size": 5, "clip": draw.maybe(0.8)}
    if op_type == "LSTM":
        optional += [draw.floats(ways, 3, 5), draw.floats(ways, 15)]
        options["input_forget"] = draw.int(0, 1)
    if op_type == "GRU":
        options["linear_before_reset"] = draw.int(0, 1)
    if draw.int(0, 1):
        options["activations"] = ["HardSigmoid", "Softsign", "Tanh"][:functions] * ways
        options |= {"activation_alpha": [0.3, 0.1][:ways], "activation_beta": [0.4, 0.6][:ways]}
    outputs = 3 if op_type == "LSTM" else 2
    return node_model(
        op_type, draw.pick(7, 14), inputs + list(map(draw.maybe, optional)), outputs, **options
    )


@case("QuantizeLinear", "DequantizeLinear")
def quantization(draw, op_type):
    opset, dtype = draw.pick(10, 13, 21), draw.pick(np.int8, np.uint8)
    shape, axis = draw.pick(((), None), ((3,), -2)) if opset > 10 else ((), None)
    x = draw.floats(3, 3, 3) * draw.pick(50, 1e12)
    x = x if op_type == "QuantizeLinear" else draw.integers(0, 127, 3, 3, 3, dtype=dtype)
    zero = draw.maybe(draw.integers(0, 99, *shape, dtype=dtype))
    return node_model(op_type, opset, [x, draw.positive(*shape), zero], axis=axis)


@case("DynamicQuantizeLinear")
def dynamic_quantization(draw, op_type):
    return node_model(op_type, 11, [tensor(draw, smallest=1) * draw.pick(0, 1, 9)], 3)


@case("MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv")
def integer_product(draw, op_type):
    def octets(*shape):
        return draw.integers(0, 255, *shape, dtype=np.uint8)

    is_conv = "Conv" in op_type
    a, b = (octets(1, 4, 6, 6), octets(4, 2, 3, 3)) if is_conv else (octets(2, 3, 7), octets(7, 4))
    options = {"group": 2, "pads": draw.ints(0, 2, 4)} if is_conv else {}
    channels = () if op_type == "ConvInteger" else draw.pick((), (4,))
    b_zero = np.full(channels, octets())
    if "Integer" in op_type:
        return node_model(op_type, 10, [a, b, octets(), b_zero], **options)
    inputs = [
        a,
        draw.positive(),
        octets(),
        b,
        draw.positive(*channels),
        b_zero,
        np.float32(200),
        octets(),
    ]
    bias = [draw.integers(-999, 999, 4, dtype=np.int32)] if is_conv else []
    return node_model(op_type, 10, inputs + bias, **options)


@case("STFT")
def stft(draw, op_type):
    window = draw.maybe(draw.floats(8))
    signal = draw.pick(draw.floats(2, 30, 1), draw.floats(2, 30))
    return node_model(op_type, 17, [signal, draw.int(1, 5), window, 8], onesided=draw.int(0, 1))


@case("Unique")
def unique(draw, op_type):
    x = draw.integers(0, 1, 4, 3).astype(np.float32)
    return node_model(op_type, 11, [x], 4, axis=draw.pick(None, 0, -1), sorted=draw.int(0, 1))


@case(
    "Concat",
    "Expand",
    "Tile",
    "Transpose",
    "NonZero",
    "Trilu",
    "Compress",
    "Where",
    "Sum",
    "Dropout",
)
def on_empty_tensors(draw, op_type):
    x = tensor(draw, 2).round()
    others = {
        "Concat": [x],
        "Compress": [draw.floats(x.size) > 0],
        "Expand": [[2, *[1] * x.ndim]],
        "Sum": [x, draw.floats()],
        "Tile": [draw.ints(0, 2, x.ndim)],
        "Trilu": [draw.int(-3, 3)],
    }
    inputs = [x > 0, x, draw.floats()] if op_type == "Where" else [x, *others.get(op_type, [])]
    return node_model(op_type, 14, inputs, axis=-1 if op_type == "Concat" else None)


@pytest.mark.parametrize(("make", "op_type"), CASES)
def test_agrees_with_onnxruntime(make, op_type):
    for seed in range(TRIALS):
        assert_agrees(*make(Draw(seed), op_type))
