"""Operators and options that ONNX Runtime writes but cannot run on a CPU, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensorkiln as tk
from graph.reference.single_node import node_model
from harness import assert_same, floats

pytestmark = pytest.mark.slow


def tensors(*shapes):
    return [torch.from_numpy(floats(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def check(op_type, inputs, *want, max_size=None, **attributes):
    model, feeds = node_model(op_type, 1, inputs, len(want), "com.microsoft", **attributes)
    wanted = {f"y{number}": each.detach().numpy() for number, each in enumerate(want)}
    assert_same(tk.evaluate(model, feeds), wanted)
    assert_same(tk.compile(model, max_size=max_size).run(feeds), wanted)


def last(image):
    return image.permute(0, 2, 3, 1)


def test_nhwc_conv():
    x, w, b = tensors((2, 4, 6, 5), (6, 2, 3, 2), (6,))
    want = last(functional.conv2d(x, w, b, stride=(2, 1), padding=1, groups=2))
    check("NhwcConv", [last(x), last(w), b], want, strides=[2, 1], pads=[1] * 4, group=2)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("per_pixel", [False, True])
def test_skip_group_norm(channels_last, per_pixel):
    x, skip, gamma, beta, bias = tensors((2, 6, 3, 4), (2, 6, 3, 4), (6,), (6,), (6,))
    laid = last if channels_last else torch.clone
    total = x + (skip if per_pixel else skip[:, :, :1, :1]) + bias[:, None, None]
    y = functional.silu(functional.group_norm(total, 3, gamma, beta))
    inputs = [laid(x), gamma, beta, laid(skip) if per_pixel else skip[:, :, 0, 0], bias]
    options = {"groups": 3, "activation": 1, "channels_last": channels_last}
    check("SkipGroupNorm", inputs, laid(y), laid(total), **options)


def test_group_norm():
    x, gamma, beta = tensors((2, 6, 3, 4), (6,), (6,))
    y = functional.group_norm(x, 2, gamma, beta, 0.1)
    check("GroupNorm", [last(x), gamma, beta], last(y), groups=2, activation=0, epsilon=0.1)


def test_biases():
    x, skip, bias, w = tensors((2, 3, 8), (2, 3, 8), (8,), (8, 8))
    left, right = (x + bias).chunk(2, -1)
    check("BiasSplitGelu", [x, bias], left * functional.gelu(right))
    check("BiasAdd", [x, bias, skip], x + bias + skip)
    check("GemmFastGelu", [x, w, bias], functional.gelu(x @ w + bias, approximate="tanh"))


@pytest.mark.parametrize("is_decoder", [False, True])
def test_relative_position_bias(is_decoder):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    layer = t5.T5Attention(t5.T5Config(num_heads=2, is_decoder=is_decoder), True, 0)
    table = layer.relative_attention_bias.weight.detach()
    inputs = [table.T.reshape(table.shape), np.int64(150), np.int64(150)]
    options = {"max_distance": 128, "is_bidirectional": int(not is_decoder)}
    check("RelativePositionBias", inputs, layer.compute_bias(150, 150), max_size=200, **options)


@pytest.mark.parametrize("form", ["silu", "swiglu", "halves"])
def test_experts_with_a_separate_gate(form):
    x, scores, gate, down, up = tensors((5, 8), (5, 4), (4, 6, 8), (4, 8, 6), (4, 6, 8))
    shares, chosen = scores.softmax(-1).topk(2)
    opening, linear = (torch.einsum("tkni,ti->tkn", w[chosen], x) for w in (gate, up))
    want = torch.einsum("tkin,tkn,tk->ti", down[chosen], functional.silu(opening) * linear, shares)
    if form == "halves":
        inputs = [x, scores, torch.cat([gate, up], 1), None, down]
        check("MoE", inputs, want, k=2, activation_type="swiglu", swiglu_fusion=2)
    else:
        check("MoE", [x, scores, gate, None, down, None, up], want, k=2, activation_type=form)
