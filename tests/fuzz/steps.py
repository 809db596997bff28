"""The steps that random graphs are made of. Each takes a draft and a value, and gives a value."""

import math

import numpy as np
from onnx import helper

from fuzz.draft import is_float, need

ROUNDING, SUMMING, WINOGRAD = 5e-7, 1e-6, 5e-6
TYPES = (np.float32, np.float64, np.int32, np.int64, np.int8, np.uint8, np.int16, np.uint32, bool)
STEPS = {}


def step(weight):
    def register(function):
        STEPS[function] = weight
        return function

    return register


def ordered(x):
    """The specification does not say where NaN sorts."""
    need(not is_float(x.array) or np.isfinite(x.array).all())
    return x


def partner(d, x):
    """Something that broadcasts with x: an earlier value for a residual, or a new operand."""
    earlier = [y for y in d.values.values() if (y.shape, y.dtype) == (x.shape, x.dtype)]
    if d.chance(0.35):
        return d.pick(*earlier)
    shape = [size if d.chance(0.6) else 1 for size in x.shape][
        d.between(0, x.ndim) * d.pick(0, 1) :
    ]
    if d.chance(0.1):
        shape = [d.size(5) if size == 1 else size for size in (1, *x.shape)]
    return d.data(shape, x.dtype)


def scalar(d, x, value):
    return d.given(np.array(value).astype(x.dtype), constant=0.75)


def indices(d, size, shape):
    need(size > 0)
    return d.given(d.arrays.integers(-size, size, shape).astype(d.pick(np.int32, np.int64)))


@step(10)
def activation(d, x):
    op = d.pick("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "LeakyRelu", "HardSwish")
    return d.apply(op, x, error=ROUNDING * (op != "Relu"), approximate=d.pick("none", "tanh"))


@step(5)
def function(d, x):
    names = """Exp Log Sqrt Reciprocal Sin Cos Atan Asinh Softplus Softsign Elu Selu Celu Mish
        HardSigmoid ThresholdedRelu Shrink Swish"""
    op = d.pick(*names.split())
    if op in ("Log", "Sqrt") and d.chance(0.7):
        x = d.apply("Add", d.apply("Abs", x), scalar(d, x, 0.5), error=ROUNDING)
    need(is_float(x.array))
    x = ordered(x) if op in ("ThresholdedRelu", "Shrink") else x
    return d.apply(op, x, error=ROUNDING, alpha=d.pick(None, 0.3, 1.5), bias=d.pick(None, 0.25))


@step(3)
def exact_function(d, x):
    names = "Abs Neg Floor Ceil Round Sign Not BitwiseNot IsNaN IsInf Identity"
    op = d.pick(*names.split())
    return d.apply(op, ordered(x) if op == "Sign" else x)


@step(12)
def arithmetic(d, x):
    operands = [x, partner(d, x)]
    d.random.shuffle(operands)
    op = d.pick("Add", "Add", "Add", "Mul", "Mul", "Sub", "Div", "Min", "Max", "Sum", "Mean")
    if op in ("Min", "Max", "Sum", "Mean") and d.chance(0.3):
        operands.append(partner(d, x))
    need(op != "Div" or operands[1].array.all())
    return d.apply(op, *operands, error=ROUNDING * (op not in ("Min", "Max")))


@step(2)
def integer_arithmetic(d, x):
    need(not is_float(x.array))
    y = partner(d, x)
    op = d.pick("Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", "And", "Or", "Xor")
    need(op != "Mod" or y.array.all())
    need(op != "BitShift" or ((y.array >= 0) & (y.array < 8 * x.itemsize)).all())
    return d.apply(op, x, y, fmod=d.pick(0, 1), direction=d.pick("LEFT", "RIGHT"))


@step(3)
def selection(d, x):
    op = d.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    mask = d.apply(op, x, partner(d, x)) if d.chance(0.7) else d.data(x.shape[-2:], bool)
    return d.apply("Where", mask, x, partner(d, x)) if d.chance(0.8) else mask


@step(3)
def parametrised(d, x):
    if d.chance(0.6):
        lo, hi = (scalar(d, x, end) if d.chance(0.8) else None for end in (0, d.pick(1, 6)))
        return d.apply("Clip", x, min=lo, max=hi)
    need(is_float(x.array))
    if d.chance(0.5):
        return d.apply("Pow", x, scalar(d, x, d.pick(2, 2, 3, 0.5, -1, 0)), error=ROUNDING)
    return d.apply("PRelu", x, d.data([d.pick(1, n) for n in x.shape], x.dtype), error=ROUNDING)


@step(3)
def cast(d, x):
    to = np.dtype(d.pick(*TYPES, *[np.float32] * 5))
    if is_float(x.array) and to.kind in "iu":
        limits = np.iinfo(to)
        need(((x.array >= limits.min) & (x.array <= limits.max)).all())
    return d.apply("Cast", x, to=helper.np_dtype_to_tensor_dtype(to), error=ROUNDING)


@step(6)
def transpose(d, x):
    order = d.random.sample(range(x.ndim), x.ndim)
    return d.apply("Transpose", x, perm=order if d.chance(0.9) else None)


def factors(d, count, rank):
    sizes = []
    for _ in range(rank - 1):
        sizes.append(d.pick(*(k for k in range(1, min(count, 70) + 1) if count % k == 0)))
        count //= sizes[-1]
    return d.random.sample([*sizes, count], rank)


@step(7)
def reshape(d, x):
    """Regroup some neighbouring dimensions, in each of the ways that exporters say so."""
    need(x.size > 0)
    first = d.between(0, x.ndim)
    last = d.between(first, x.ndim)
    middle = factors(d, math.prod(x.shape[first:last]), d.between(1, 3))
    rest = [*middle, *x.shape[last:]]
    if d.chance(0.5):
        rest[d.between(0, len(rest) - 1)] = -1
    if first and d.chance(0.3):
        leading = d.apply("Slice", d.apply("Shape", x), starts=[0], ends=[first])
        return d.apply("Reshape", x, d.apply("Concat", leading, d.given(rest, 1), axis=0))
    shape = [*(d.pick(size, 0) for size in x.shape[:first]), *rest]
    return d.apply("Reshape", x, d.given(shape, 0.8 if len(shape) < 3 and x.size < 300 else 1))


@step(3)
def unit_axes(d, x):
    units = [d.signed(axis, x.ndim) for axis, size in enumerate(x.shape) if size == 1]
    if units and d.chance(0.5):
        return d.apply("Squeeze", x, axes=d.random.sample(units, d.between(1, len(units))))
    if d.chance(0.5):
        return d.apply("Flatten", x, axis=d.between(-x.ndim, x.ndim))
    return d.apply("Unsqueeze", x, axes=[d.between(-x.ndim - 1, x.ndim)])


@step(5)
def concatenate(d, x):
    axis = d.axis(x)

    def piece():
        shape = list(x.shape)
        shape[axis] = d.pick(0, 1, d.size(17), d.size(17))
        others = [y for y in d.values.values() if (y.shape, y.dtype) == (x.shape, x.dtype)]
        chosen = d.pick(*others) if d.chance(0.5) else d.data(shape, x.dtype, constant=0.3)
        return d.apply("Abs", chosen) if d.chance(0.3) else chosen

    pieces = [x, *(piece() for _ in range(d.between(0, 3)))]
    return d.apply("Concat", *d.random.sample(pieces, len(pieces)), axis=axis)


@step(2)
def split(d, x):
    axis = d.axis(x)
    cuts = sorted(d.between(0, x.shape[axis]) for _ in range(d.between(1, 2)))
    sizes = np.diff([0, *cuts, x.shape[axis]]).tolist()
    parts = d.apply("Split", x, axis=axis, split=sizes, outputs=len(sizes))
    return max(parts, key=lambda part: part.size)


@step(5)
def slice_(d, x):
    axes, rows = d.axes(x.ndim)[:2], []
    for axis in axes:
        size, stride = x.shape[axis], d.pick(1, 1, 1, 2, 3, -1, -2)
        ends = sorted((d.between(0, size), d.between(0, size + 2)), reverse=stride < 0)
        start, end = (k - size if k < size and d.chance(0.3) else k for k in ends)
        rows.append((start, d.pick(end, 2**63 - 1 if stride > 0 else -(2**63) + 1), stride))
    starts, ends, strides = map(list, zip(*rows, strict=True))
    return d.apply("Slice", x, d.given(starts, 0.85), d.given(ends, 0.85), axes=axes, steps=strides)


@step(4)
def pad(d, x):
    need(x.size > 0 and x.ndim > 0)
    mode = d.pick("constant", "constant", "edge", "reflect", "wrap" if d.opset >= 19 else "edge")
    most = [3 if mode in ("constant", "edge") else min(size - 1, 3) for size in x.shape]
    least = [-(size > 2 and mode == "constant") for size in x.shape]
    pads = [d.between(lo, hi) * d.pick(0, 1) for lo, hi in zip(least * 2, most * 2, strict=True)]
    fill = scalar(d, x, d.pick(0, 1)) if d.chance(0.5) else None
    return d.apply("Pad", x, pads=pads, constant_value=fill, mode=mode)


@step(2)
def repeat(d, x):
    if d.chance(0.5):
        return d.apply("Tile", x, repeats=[d.pick(1, 1, 2, 3) for _ in x.shape])
    shape = [d.size(9) if size == 1 else d.pick(1, size) for size in (1, *x.shape)]
    return d.apply("Expand", x, shape=shape[d.pick(0, 1) :])


@step(4)
def gather(d, x):
    axis = d.axis(x)
    if d.chance(0.6):
        return d.apply(
            "Gather", x, indices(d, x.shape[axis], d.shape(d.between(0, 2), 20)), axis=axis
        )
    if d.chance(0.6):
        shape = [d.between(1, size) for size in x.shape]
        return d.apply("GatherElements", x, indices(d, x.shape[axis], shape), axis=axis)
    need(x.size > 0)
    sizes = np.array(x.shape[: d.between(1, x.ndim)])
    return d.apply(
        "GatherND", x, d.given(d.arrays.integers(-sizes, sizes, (d.size(9), len(sizes))))
    )


@step(2)
def scatter(d, x):
    need(ordered(x).size > 0)
    axis, reduction = d.axis(x), d.pick("none", "add", "mul", *["max", "min"] * (d.opset >= 18))
    distinct = np.argsort(d.arrays.random(x.shape), axis)
    places = np.take(distinct, range(d.between(1, x.shape[axis])), axis)
    operands = x, d.given(places), d.data(places.shape, x.dtype)
    return d.apply("ScatterElements", *operands, axis=axis, reduction=reduction, error=ROUNDING)


@step(2)
def rearrange(d, x):
    if x.ndim == 4 and d.chance(0.7):
        op = d.pick("DepthToSpace", "SpaceToDepth")
        return d.apply(op, x, blocksize=d.pick(2, 2, 3), mode=d.pick("DCR", "CRD"))
    need(x.ndim >= 2)
    return d.apply("Trilu", x, d.given(d.between(-3, 3)), upper=d.pick(0, 1))


@step(1)
def sized_by_data(d, x):
    need(0 < ordered(x).size <= 600)
    axis = d.axis(x)
    if d.chance(0.7):
        return d.apply("Compress", x, d.data([x.shape[axis]], bool, constant=0.1), axis=axis)
    return d.apply("NonZero", x)


@step(7)
def reduce(d, x):
    names = "Sum Sum Mean Mean Max Min Prod L1 L2 SumSquare LogSumExp"
    op = d.pick(*names.split())
    need(op in ("Sum", "Max", "Min", "L1", "SumSquare") or is_float(x.array))
    need(op in ("Sum", "L1", "L2", "SumSquare") or x.size > 0)
    x = x if op in ("Sum", "Mean") else ordered(x)
    axes = d.axes(x.ndim)[: d.pick(1, 1, 2, 3)] if d.chance(0.9) else None
    error = SUMMING * (op not in ("Max", "Min"))
    y = d.apply(f"Reduce{op}", x, axes=axes, keepdims=d.pick(0, 1, 1), error=error)
    centred = y.ndim == x.ndim and d.chance(0.4)
    return d.apply(d.pick("Sub", "Mul"), x, y, error=ROUNDING) if centred else y


@step(3)
def along_axis(d, x):
    need(ordered(x).size > 0)
    axis, op = d.axis(x), d.pick("ArgMax", "ArgMin", "Hardmax", "TopK", "CumSum")
    flags = ("keepdims", "select_last_index", "largest", "exclusive", "reverse")
    attributes = {flag: d.pick(0, 1) for flag in flags}
    if op == "TopK":
        count = d.given([d.between(1, x.shape[axis])], constant=0.8)
        return d.pick(*d.apply(op, x, count, axis=axis, outputs=2, **attributes))
    return d.apply(op, x, axis=axis, error=SUMMING * (op == "CumSum"), **attributes)


@step(5)
def softmax(d, x):
    need(is_float(x.array) and not np.isposinf(x.array).any())
    axis = d.pick(d.axis(x), -1)
    return d.apply(d.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=axis, error=ROUNDING)


@step(7)
def normalize(d, x):
    need(x.ndim >= 2 and x.size > 0 and is_float(x.array))
    op = d.pick("Layer", "Layer", "RMS", "Batch", "Batch", "Instance", "Group", "Lp")
    axis = d.pick(-1, -1, d.axis(x))
    shape = x.shape[axis:] if op in ("Layer", "RMS") else x.shape[1:2]
    count = {"Lp": 0, "RMS": 1, "Layer": d.pick(1, 2), "Batch": 3}.get(op, 2)
    operands = [d.data(shape, x.dtype, constant=0.9) for _ in range(count)]
    if op == "Batch":
        operands.append(d.given(d.arrays.uniform(0.5, 2, shape).astype(x.dtype), constant=0.9))
    need(op not in ("Instance", "Group") or x.ndim >= 3)
    x = ordered(x) if op != "Batch" else x
    attributes = {"epsilon": d.pick(None, 1e-2), "num_groups": factors(d, x.shape[1], 2)[0]}
    return d.apply(f"{op}Normalization", x, *operands, axis=axis, error=SUMMING, **attributes)


def weights(d, x, shape, terms, constant=0.8):
    return d.data(shape, x.dtype, constant, scale=max(terms, 1) ** -0.5)


@step(12)
def matmul(d, x):
    need(x.ndim >= 1)
    batch = [d.pick(size, 1) for size in x.shape[:-2]] if d.chance(0.3) else []
    if x.ndim >= 2 and d.chance(0.2):
        left = weights(d, x, [*batch, d.size(), x.shape[-2]], x.shape[-2])
        return d.apply("MatMul", left, x, error=SUMMING)
    shape = [*batch, x.shape[-1], d.size()] if d.chance(0.93) else [x.shape[-1]]
    y = d.apply("MatMul", x, weights(d, x, shape, x.shape[-1], constant=0.65), error=SUMMING)
    return (
        d.apply("Add", y, d.data(y.shape[-1:], x.dtype, 0.9), error=ROUNDING)
        if d.chance(0.4)
        else y
    )


@step(4)
def gemm(d, x):
    need(x.ndim == 2 and is_float(x.array))
    left, right, columns = d.pick(0, 1), d.pick(0, 1), d.size()
    rows, terms = x.shape[:: -1 if left else 1]
    w = weights(d, x, [terms, columns][:: -1 if right else 1], terms)
    bias = d.data(d.pick([], [columns], [rows, 1], [rows, columns]), x.dtype)
    scales = {"alpha": d.pick(None, 0.5), "beta": d.pick(None, -2.0)}
    return d.apply(
        "Gemm", x, w, d.pick(bias, None), transA=left, transB=right, error=SUMMING, **scales
    )


@step(2)
def einsum(d, x):
    need(1 <= x.ndim <= 4 and is_float(x.array))
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": d.size(17)}
    right, result = (d.random.sample(list(sizes), d.between(1, len(sizes))) for _ in range(2))
    result = [letter for letter in result if letter != "z" or "z" in right]
    equation = f"{'abcd'[: x.ndim]},{''.join(right)}->{''.join(result)}"
    other = d.data([sizes[letter] for letter in right], x.dtype)
    return d.apply("Einsum", x, other, equation=equation, error=SUMMING)


@step(4)
def attention(d, x):
    need(2 <= x.ndim <= 4 and ordered(x).size > 0 and is_float(x.array))
    *batch, queries, width = x.shape
    keys = d.pick(queries, d.size(), d.between(60, 140))
    k, v = (d.data([*batch, keys, size], x.dtype, 0.1) for size in (width, d.pick(width, d.size())))
    mask = d.data([queries, keys], x.dtype) if d.chance(0.4) else None
    if x.ndim == 4 and d.opset >= 23 and d.chance(0.6):
        causal = d.pick(0, 1) if mask is None else 0
        return d.apply("Attention", x, k, v, mask, is_causal=causal, error=SUMMING)
    flipped = d.apply("Transpose", k, perm=[*range(len(batch)), x.ndim - 1, x.ndim - 2])
    scores = d.apply("MatMul", x, flipped, error=SUMMING)
    scores = d.apply("Mul", scores, scalar(d, x, width**-0.5), error=ROUNDING)
    scores = scores if mask is None else d.apply("Add", scores, mask, error=ROUNDING)
    return d.apply("MatMul", d.apply("Softmax", scores, axis=-1, error=ROUNDING), v, error=SUMMING)


def window(d, x):
    """Half of them are what networks use: square, with the padding that keeps the size."""
    need(3 <= x.ndim <= 5 and x.size > 0)
    rank = x.ndim - 2
    if d.chance(0.55):
        size = d.pick(1, 3, 3, 3, 5 if rank < 3 else 1)
        kernel, pads = [size] * rank, [size // 2 * d.pick(0, 1, 1, 1)] * 2 * rank
        strides, dilations = [d.pick(1, 1, 1, 2)] * rank, [1] * rank
    else:
        kernel = [d.between(1, 4 if rank < 3 else 2) for _ in range(rank)]
        pads = [d.between(0, size - 1) for size in kernel * 2]
        strides, dilations = ([d.pick(1, 1, 2, 3) for _ in kernel] for _ in range(2))
    need(
        all(
            n + pads[i] + pads[i + rank] > (kernel[i] - 1) * dilations[i]
            for i, n in enumerate(x.shape[2:])
        )
    )
    attributes = {"kernel_shape": kernel, "strides": strides}
    if set(dilations) == {1} and d.chance(0.15):
        return attributes | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER")}
    return attributes | {"pads": pads, "dilations": dilations}


@step(22)
def convolve(d, x):
    attributes, channels = window(d, x), x.shape[1]
    groups = d.pick(1, 1, 1, channels, factors(d, channels, 2)[0])
    filters = groups * (d.pick(1, 1, 2) if groups == channels > 1 else d.size(40 // groups))
    kernel = attributes["kernel_shape"]
    terms = channels // groups * math.prod(kernel)
    bias = d.data([filters], x.dtype, constant=0.9) if d.chance(0.7) else None
    if d.chance(0.15) and "pads" in attributes:
        w = weights(d, x, [channels, filters // groups, *kernel], terms, constant=0.9)
        extra = [d.between(0, stride - 1) for stride in attributes["strides"]]
        attributes |= {"output_padding": extra, "group": groups}
        return d.apply("ConvTranspose", ordered(x), w, bias, error=SUMMING, **attributes)
    w = weights(d, x, [filters, channels // groups, *kernel], terms, constant=0.9)
    return d.apply("Conv", x, w, bias, group=groups, error=WINOGRAD, **attributes)


@step(8)
def pool(d, x):
    op = d.pick("Max", "Max", "Average", "Average", "Lp", "GlobalAverage", "GlobalMax")
    attributes = window(d, ordered(x))
    flags = {
        "ceil_mode": d.pick(0, 0, 1) * ("pads" in attributes),
        "count_include_pad": d.pick(0, 1),
    }
    # Opsets before 22 do not say whether a window may start in the padding.
    flags["ceil_mode"] *= d.opset >= 22 or set(attributes["strides"]) == {1}
    y = d.apply(f"{op}Pool", x, error=SUMMING * ("Max" not in op), **attributes, **flags)
    return ordered(y)


@step(2)
def resize(d, x):
    need(3 <= x.ndim <= 4 and ordered(x).size > 0 and is_float(x.array) and d.opset >= 13)
    scales = np.array([1, 1, *(d.pick(0.5, 1, 2, 2, 4) for _ in x.shape[2:])], np.float32)
    need((scales * x.shape >= 2)[2:].all())
    mode = d.pick("nearest", "linear", "cubic")
    mapping = d.pick(
        "half_pixel", "asymmetric", "asymmetric" if mode == "nearest" else "align_corners"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": mapping}
    return d.apply("Resize", x, scales=scales, error=SUMMING, **attributes)


@step(2)
def quantize(d, x):
    need(ordered(x).dtype == np.float32)
    dtype, axis = d.pick(np.int8, np.uint8), d.axis(x)
    shape = [x.shape[axis]] if d.opset >= 13 and d.chance(0.3) else []
    scale = d.given(np.asarray(d.arrays.uniform(0.01, 0.1, shape), np.float32), constant=0.9)
    zero = d.data(shape, dtype, constant=0.9)
    y = d.apply("QuantizeLinear", x, scale, zero, axis=axis)
    return (
        d.apply("DequantizeLinear", y, scale, zero, axis=axis, error=ROUNDING)
        if d.chance(0.6)
        else y
    )


@step(8)
def integer_product(d, x):
    need(x.dtype in (np.int8, np.uint8) and x.ndim >= 2)
    dtype = d.pick(np.int8, np.uint8)
    zeros = d.data([], x.dtype, constant=0.8), d.data([], dtype, constant=0.8)
    if d.chance(0.5):
        return d.apply("MatMulInteger", x, d.data([x.shape[-1], d.size()], dtype, 0.8), *zeros)
    attributes = window(d, x)
    w = d.data([d.size(33), x.shape[1], *attributes["kernel_shape"]], dtype, constant=0.8)
    return d.apply("ConvInteger", x, w, *zeros, **attributes)


@step(2)
def recur(d, x):
    need(x.ndim == 3 and ordered(x).size > 0 and is_float(x.array))
    op, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, hidden = d.pick("forward", "reverse", "bidirectional"), d.size(17)
    rows = [1 + (direction == "bidirectional"), gates * hidden]
    w, r = (weights(d, x, [*rows, size], 4 * size, constant=0.9) for size in (x.shape[2], hidden))
    bias = d.data([rows[0], 2 * rows[1]], x.dtype, constant=0.9)
    attributes = {
        "direction": direction,
        "hidden_size": hidden,
        "linear_before_reset": d.pick(0, 1),
    }
    return d.pick(*d.apply(op, x, w, r, d.pick(bias, None), outputs=2, error=SUMMING, **attributes))
