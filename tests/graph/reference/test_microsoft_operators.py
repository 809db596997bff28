"""The operators of `com.microsoft` against ONNX Runtime, which defines them."""

import ml_dtypes
import numpy as np
import pytest

from graph.reference.single_node import Draw, assert_agrees, node_model

CASES = []


def case(*op_types):
    def add(make):
        CASES.extend(pytest.param(make, op_type, id=op_type) for op_type in op_types)
        return make

    return add


def quantized(draw, *shape, dtype=np.uint8):
    """A tensor with its scale and zero point."""
    info = np.iinfo(dtype)
    steps, zero = (draw.integers(info.min, info.max, *each, dtype=dtype) for each in (shape, ()))
    return [steps, draw.positive() / 20, zero]


@case("Gelu", "QuickGelu", "BiasGelu", "FastGelu")
def gelu(draw, op_type):
    bias = [draw.floats(4)] if op_type in ("BiasGelu", "FastGelu") else []
    return [draw.floats(2, 3, 4) * 3, *bias], {}


@case("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_normalization(draw, op_type):
    vectors = [draw.maybe(draw.floats(8)) for _ in range(1 if "Simplified" in op_type else 2)]
    inputs = [draw.floats(2, 3, 8), draw.floats(draw.int(1, 2), 3, 8), draw.floats(8), *vectors]
    return inputs, {"outputs": ["y", "", "", "sum"], "epsilon": 1e-3}


@case("EmbedLayerNormalization")
def embedding(draw, op_type):
    def ids(count):
        return draw.integers(0, count - 1, 2, 5, dtype=np.int32)

    segment_ids, segments = draw.pick((ids(2), draw.floats(2, 8)), (None, None))
    mask = (np.arange(5) < draw.integers(1, 5, 2, 1)).astype(np.int32)
    tables = [draw.floats(9, 8), draw.floats(6, 8), segments, draw.floats(8), draw.floats(8)]
    return [ids(9), segment_ids, *tables, draw.maybe(mask), draw.maybe(ids(6))], {"outputs": 3}


@case("FusedConv")
def fused_conv(draw, op_type):
    name, parameters = draw.pick(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    )
    inputs = [
        draw.floats(1, 2, 5, 5),
        draw.floats(3, 2, 3, 3),
        draw.floats(3),
        draw.maybe(draw.floats(1, 3, 3, 3)),
    ]
    return inputs, {"activation": name, "activation_params": parameters}


@case("FusedGemm")
def fused_gemm(draw, op_type):
    options = draw.pick(
        {"activation": "Relu"},
        {"activation": "Softplus"},
        {"activation": "Elu", "activation_alpha": 0.3},
        {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 2.0},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.1},
    )
    return [draw.floats(3, 4), draw.floats(5, 4), draw.floats(5)], {"transB": 1, **options}


@case("FusedMatMul")
def fused_matmul(draw, op_type):
    flags = {name: draw.int(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return [draw.floats(3, 3, 3, 3), draw.floats(3, 3, 3, 3)], {"alpha": 0.5, **flags}


def key_mask(draw, queries, keys):
    flags = draw.integers(0, 1, 2, queries, keys, dtype=np.int32)
    flags[..., 0] = 1
    lengths = draw.integers(2, keys, 2, dtype=np.int32)
    return draw.pick(None, lengths, flags[:, 0].copy(), flags)


@case("Attention")
def attention(draw, op_type):
    past = draw.maybe(draw.floats(2, 2, 2, 3, 4))
    keys = 4 if past is None else 7
    sizes = draw.maybe([8, 8, 12]) if past is None else None
    width = sum(sizes or [24])
    bias = draw.maybe(draw.floats(draw.int(1, 2), 2, 4, keys)) if past is None else None
    inputs = [
        draw.floats(2, 4, 6),
        draw.floats(6, width) / 2,
        draw.floats(width),
        key_mask(draw, 4, keys),
        past,
        bias,
    ]
    options = {
        "unidirectional": draw.int(0, 1),
        "scale": draw.maybe(0.3),
        "qkv_hidden_sizes": sizes,
    }
    return inputs, {"num_heads": 2, "outputs": 1 if past is None else 2, **options}


@case("QAttention")
def quantized_attention(draw, op_type):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = quantized(draw, 2, 4, 8), quantized(draw, 8, 24)
    mask = draw.maybe(draw.integers(1, 4, 2, dtype=np.int32))
    inputs = [x, w, draw.floats(24), x_scale / 4, w_scale / 4, mask, x_zero, w_zero]
    return inputs, {"num_heads": 2, "unidirectional": draw.int(0, 1)}


@case("MultiHeadAttention")
def multi_head_attention(draw, op_type):
    past = draw.pick([], [draw.floats(2, 2, 3, 4), draw.floats(2, 2, 3, 4)])
    keys = 7 if past else 4
    pair = [draw.floats(2, 4, 8), draw.floats(2, 4, 8)]
    if not past and draw.int(0, 1):
        pair = [draw.floats(2, 2, 4, 4), draw.floats(2, 2, 4, 4)]
    extras = [
        draw.maybe(draw.floats(24)),
        key_mask(draw, 4, keys),
        draw.maybe(draw.floats(1, 2, 4, keys)),
    ]
    options = {"num_heads": 2, "unidirectional": draw.int(0, 1), "outputs": 3 if past else 1}
    return [draw.floats(2, 4, 8), *pair, *extras, *past], options


@case("GroupQueryAttention")
def group_query_attention(draw, op_type):
    batch, fresh, old = draw.pick((2, 4, 0), (2, 1, 5), (1, 3, 4))
    total = fresh + old
    qkv = [draw.floats(batch, fresh, heads * 16) for heads in (4, 2, 2)]
    qkv = draw.pick(qkv, [np.concatenate(qkv, 2), None, None])
    past = [draw.floats(batch, 2, old, 16) if old else None for _ in range(2)]
    last = np.int32([total - 1, total - 1 - 2 * (fresh == 1)][:batch])
    rotary = draw.pick([None, None], [draw.floats(12, 8), draw.floats(12, 8)])
    extras = [None, draw.maybe(draw.floats(batch, 1, fresh, total)), draw.maybe(draw.floats(4))]
    return [*qkv, *past, last, np.int32(total), *rotary, *extras], {
        "outputs": 3,
        "num_heads": 4,
        "kv_num_heads": 2,
        "do_rotary": int(rotary[0] is not None),
        "rotary_interleaved": draw.int(0, 1),
        "local_window_size": draw.pick(-1, 2),
        "softcap": draw.maybe(2.0),
        "smooth_softmax": draw.maybe(1),
    }


@case("RotaryEmbedding")
def rotary_embedding(draw, op_type):
    x, half = draw.pick(draw.floats(2, 3, 16), draw.floats(2, 2, 3, 8)), draw.pick(2, 4)
    positions = draw.pick(draw.integers(0, 5, 1), draw.integers(0, 8, 2, 3))
    options = {"num_heads": 2, "rotary_embedding_dim": 4} if half == 2 else {}
    return [x, positions, draw.floats(9, half), draw.floats(9, half)], {
        "interleaved": draw.int(0, 1),
        **options,
    }


@case("MRotaryEmbedding")
def multimodal_rotary(draw, op_type):
    x, half = draw.pick(draw.floats(2, 3, 24), draw.floats(2, 2, 3, 12)), draw.pick(4, 6)
    options = {"num_heads": 2, "rotary_embedding_dim": 8 if half == 4 else None}
    options |= {"interleaved": draw.int(0, 1), "mrope_layout": draw.int(0, 1)}
    options |= {"mrope_section": [half - 3, 2, 1], "scale": draw.pick(None, 0.5)}
    return [x, draw.integers(0, 8, 3, 2, 3), draw.floats(9, half), draw.floats(9, half)], options


@case("MoE", "QMoE")
def experts(draw, op_type):
    name = draw.pick("swiglu", "swiglu", "relu", "gelu", "silu", "identity")
    name = "swiglu" if op_type == "QMoE" else name
    options = {"k": draw.int(1, 3), "normalize_routing_weights": draw.int(0, 1)}
    options["activation_type"] = name
    if name == "swiglu":
        options |= {"swiglu_fusion": 1, "swiglu_limit": draw.pick(None, 2.0)}
        options |= {
            "activation_alpha": draw.pick(None, 1.7),
            "activation_beta": draw.pick(0.0, 1.0),
        }
    inputs, zeros = [draw.floats(2, 3, 32), draw.floats(6, 4)], []
    bits, block, has_zeros = draw.pick(4, 8), draw.pick(16, None), draw.int(0, 1)
    for columns, depth in ((128 if name == "swiglu" else 64, 32), (32, 64)):
        if op_type == "MoE":
            inputs.append(draw.floats(4, columns, depth) / 4)
        else:
            *outer, count = (4, columns, depth // block) if block else (4, columns)
            codes = draw.integers(0, 255, 4, columns, depth * bits // 8, dtype=np.uint8)
            inputs += [codes, draw.positive(*outer, count) / 2**bits]
            zeros.append(draw.integers(0, 255, *outer, count * bits // 8, dtype=np.uint8))
        inputs.append(draw.maybe(draw.floats(4, columns)))
    if op_type == "QMoE":
        options |= {"expert_weight_bits": bits, "block_size": block}
        # ONNX Runtime's CPU kernel normalizes whatever the attribute says.
        options["normalize_routing_weights"] = 1
        inputs += [None, None, None, *zeros] * has_zeros
    return inputs, options


@case("CausalConvWithState")
def causal_conv(draw, op_type):
    taps, dilation = draw.int(2, 4), draw.int(1, 2)
    past = draw.maybe(draw.floats(2, 5, (taps - 1) * dilation))
    inputs = [
        draw.floats(2, 5, draw.int(1, 6)),
        draw.floats(5, 1, taps),
        draw.maybe(draw.floats(5)),
    ]
    options = {"dilation": dilation, "activation": draw.pick("silu", "none"), "outputs": 2}
    return [*inputs, past], options


@case("LinearAttention")
def linear_attention(draw, op_type):
    queries, keys, heads = draw.pick((2, 2, 4), (2, 4, 4), (4, 2, 2), (2, 2, 2))
    rule = draw.pick("gated_delta", "gated_delta", "linear", "gated", "delta")
    inputs = [draw.floats(2, 3, count) for count in (4 * queries, 4 * keys, 5 * heads)]
    decay = -draw.positive(2, 3, heads * draw.pick(1, 4)) if "gated" in rule else None
    beta = draw.positive(2, 3, draw.pick(1, heads)) if "delta" in rule else None
    options = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule, "outputs": 2}
    return [*inputs, draw.maybe(draw.floats(2, heads, 4, 5)), decay, beta], options


@case("LinearAttentionGate", "GatedRMSNorm", "GatedAdd")
def gate(draw, op_type):
    x, y, vector = draw.floats(2, 3, 8), draw.floats(2, 3, 8), draw.floats(8)
    activation = draw.pick(None, "sigmoid")
    return {
        "LinearAttentionGate": ([x, vector, -draw.positive(8), y], {"outputs": 2}),
        "GatedRMSNorm": ([x / 100, vector[:4], y], {"activation": activation}),
        "GatedAdd": ([x, y, draw.floats(2, 3, 1)], {}),
    }[op_type]


@case("NhwcMaxPool")
def nhwc_max_pool(draw, op_type):
    x = draw.integers(0, 99, 2, 6, 7, 3, dtype=draw.pick(np.uint8, np.int8))
    return [x], {"kernel_shape": [3, 2], "strides": draw.ints(1, 2, 2), "pads": [1, 0, 1, 1]}


@case("MatMulBnb4")
def matmul_bnb4(draw, op_type):
    depth = draw.pick(32, 21)
    codes = draw.integers(0, 255, -(-5 * depth // 2), dtype=np.uint8)
    inputs = [draw.floats(2, 3, depth), codes, draw.positive(-(-5 * depth // 16))]
    return inputs, {"K": depth, "N": 5, "quant_type": draw.int(0, 1), "block_size": 16}


@case("QEmbedLayerNormalization")
def quantized_embedding(draw, op_type):
    (ids, segment_ids, *floats, mask, _), _ = embedding(draw, op_type)
    dtype = draw.pick(np.uint8, np.int8)
    coded = [[None] * 3 if x is None else quantized(draw, *x.shape, dtype=dtype) for x in floats]
    tables, scales, zeros = zip(*coded, strict=True)
    return [ids, segment_ids, *tables, mask, *scales, *zeros], {"outputs": 2}


@case("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(draw, op_type):
    direction = draw.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    channels = (ways, 16)[: draw.int(1, 2)]
    w, r = (draw.integers(0, 255, ways, depth, 16, dtype=np.uint8) for depth in (6, 4))
    states = [draw.maybe(draw.floats(ways, 2, 4)) for _ in range(2)]
    inputs = [draw.floats(3, 2, 6), w, r, draw.maybe(draw.floats(ways, 32)), None, *states, None]
    for _ in range(2):
        inputs += [draw.positive(*channels) / 100, np.full(channels, draw.int(99, 150), np.uint8)]
    return inputs, {"hidden_size": 4, "direction": direction, "outputs": 3}


@case("MatMulNBits")
def matmul_n_bits(draw, op_type):
    bits, depth = draw.pick(2, 4, 8), draw.pick(40, 48)
    weights = draw.integers(0, 255, 5, 3, 2 * bits, dtype=np.uint8)
    zeros = draw.maybe(draw.integers(0, 255, 5, -(-3 * bits // 8), dtype=np.uint8))
    zeros = draw.pick(zeros, draw.floats(5, 3)) if bits == 4 else zeros
    inputs = [
        draw.floats(2, 3, depth),
        weights,
        draw.positive(5, 3),
        zeros,
        None,
        draw.maybe(draw.floats(5)),
    ]
    return inputs, {"K": depth, "N": 5, "bits": bits, "block_size": 16}


@case("GatherBlockQuantized")
def gather_block_quantized(draw, op_type):
    dtype = draw.pick(np.uint8, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn)
    indices, options = draw.integers(-7, 7, 2, 3), {"block_size": 16}
    if dtype is np.uint8:
        options["bits"] = bits = draw.pick(2, 4, 8)
        data = draw.integers(0, 255, 5, 6 * bits, dtype=dtype)
        zeros = draw.maybe(draw.integers(0, 255, 5, -(-3 * bits // 8), dtype=dtype))
    else:
        options["gather_axis"] = draw.pick(0, -2, 1)
        data, zeros = draw.integers(0, 7, 5, 40).astype(dtype), None
        if dtype is not ml_dtypes.float8_e4m3fn:
            zeros = draw.maybe(draw.integers(0, 7, 5, 3).astype(dtype))
    return [data, indices, draw.positive(5, 3), zeros], options


@case("QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def integer_product(draw, op_type):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = quantized(draw, 4, 4), quantized(draw, 4, 4)
    if draw.int(0, 1):
        b_scale, b_zero = draw.positive(4) / 20, draw.integers(0, 255, 4, dtype=np.uint8)
    bias = draw.maybe(draw.floats(4))
    if op_type == "DynamicQuantizeMatMul":
        return [draw.floats(2, 3, 4), b, b_scale, b_zero, bias], {}
    if op_type == "MatMulIntegerToFloat":
        return [a, b, a_scale, b_scale, a_zero, b_zero, bias], {}
    result = draw.pick([], [np.float32(0.3), np.uint8(120)])
    inputs = [
        a,
        a_scale,
        a_zero,
        b,
        b_scale,
        b_zero,
        draw.integers(-999, 999, 4, dtype=np.int32),
        *result,
    ]
    return inputs, {"alpha": 0.5, "transA": draw.int(0, 1), "transB": draw.int(0, 1)}


@case("QuantizeLinear", "DequantizeLinear")
def quantization(draw, op_type):
    x, *grid = quantized(draw, 3, 4, dtype=draw.pick(np.uint8, np.int16, np.uint16))
    return [draw.floats(3, 4) if op_type == "QuantizeLinear" else x, *grid], {}


@case("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
@case("QLinearConcat", "QLinearWhere", "QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear(draw, op_type):
    dtype = draw.pick(np.uint8, np.int8)
    a, b, (_, *grid) = (quantized(draw, 2, 4, 5, 4, dtype=dtype) for _ in range(3))
    pooling = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": draw.int(0, 1)}
    softmax_grid = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
    return {
        "Add": ([*a, *b, *grid], {}),
        "Mul": ([*a, *b, *grid], {}),
        "Sigmoid": ([*a, *grid], {}),
        "LeakyRelu": ([*a, *grid], {"alpha": 0.3}),
        "Softmax": ([*a, *softmax_grid], {"axis": draw.pick(1, -1), "opset": draw.pick(11, 13)}),
        "Concat": ([*grid, *a, *b], {"axis": -2}),
        "Where": ([draw.floats(5, 4) > 0, *a, *b, *grid], {}),
        "AveragePool": ([*a, *grid], {"channels_last": draw.int(0, 1), **pooling}),
        "GlobalAveragePool": ([*a, *grid], {"channels_last": draw.int(0, 1)}),
    }[op_type.removeprefix("QLinear")]


@pytest.mark.parametrize(("make", "op_type"), CASES)
def test_agrees_with_onnxruntime(make, op_type):
    for seed in range(25):
        inputs, options = make(Draw(seed), op_type)
        model, feeds = node_model(op_type, 1, inputs, domain="com.microsoft", **options)
        assert_agrees(model, feeds, steps=int(op_type.startswith(("QLinear", "QGemm"))))
