"""Operators at the points that OpInfo's float32 samples miss, and where exporters go wrong."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tensorkiln as tk
from exports import Function, assert_same, check, eager, in_c, in_onnxruntime, inputs_of, operators

torch.manual_seed(0)
T, R = torch.tensor, torch.randn
NEWEST = onnx.defs.onnx_opset_version()
INTEGERS, DIVISORS = T([7, -7, 7, -7, 6, 0]), T([2, 2, -2, -2, -3, 5])
SPECIAL = T([0.0, -0.0, 1.0, -1.0, 2.5, -2.5, math.inf, -math.inf, math.nan])


def divisions(a, b):
    return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a / b, 5 % b


CASES = {
    "integer division": (divisions, INTEGERS, DIVISORS),
    "float division": (divisions, T([7.5, -7.5, 7.5, -7.5, 6]), T([2.0, 2, -2, -2, -3])),
    "alpha": (lambda a, b: (a.add(b, alpha=3), a.sub(2, alpha=-0.5), 2 - a), R(4), R(4)),
    "promotion": (
        lambda i, x, d: (i * 0.5, i + x, x * d, i > 0.5, i.sum(), i.sin(), torch.cat([i, x]), 2**x),
        *(T([0, 1, 3], dtype=torch.int32), R(3), T(2.0, dtype=torch.float64)),
    ),
    "booleans": (
        lambda a, b: (a + b, a * b, a < b, a.sum(), a.cumsum(0), torch.where(a, b, ~b), a.amax()),
        *(T([True, True, False]), T([True, False, False])),
    ),
    "narrow integers": (
        lambda x: (x + 200, x * x, ~x, x.max(), x.clamp(3, 99), x >> 2, x << 3, x.relu()),
        T([1, 100, 255], dtype=torch.uint8),
    ),
    "shifts": (lambda a, b: (a >> b, a << b), INTEGERS, T([1, 1, 62, 63, 64, 3])),
    "a number beyond half precision": (lambda x: (x * 1e5).float(), T([0.25, -0.5]).half()),
    "softplus": (lambda x: F.softplus(x, 2, 1), T([-90, 0.2, 0.6, 90])),
    "special values": (
        lambda x: (x.sign(), x.clamp(min=0), x.log1p(), x.expm1(), x.isfinite(), x.trunc(), x >= 1),
        SPECIAL,
    ),
    "descending sort with ties": (
        lambda x: x.sort(dim=0, descending=True, stable=True),
        T([[1.0, 2], [3, 2], [1, 5], [3, 2]]),
    ),
    "indivisible adaptive pools": (
        lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (5, 2), True)),
        R(2, 2, 7, 5),
    ),
    "ceil mode": (
        lambda x: (F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True)),
        R(1, 2, 5, 6),
    ),
    "negative indices": (
        lambda x, i: (x[i], x[i, :, i], x[:, i[:, None], i], x.take(i), x[-1, ::2]),
        *(R(3, 4, 5), T([-1, 0, -3])),
    ),
    "writing at indices": (
        lambda x, i, v: x.index_put((i, i), v),
        *(R(3, 4, 5), T([-1, 0]), R(5)),
    ),
    "pads": (
        lambda x: [F.pad(x, (2, -1, 1, 0), mode) for mode in ("constant", "reflect", "circular")],
        R(1, 2, 4, 5),
    ),
    "resizing": (
        lambda x: [
            F.interpolate(x, scale_factor=factor, mode=mode)
            for factor in (2, 1.7, 1.1)
            for mode in ("nearest", "nearest-exact", "bilinear")
        ],
        R(1, 2, 5, 7),
    ),
    "aligned corners": (
        lambda x: F.interpolate(x, (1, 11), mode="bilinear", align_corners=True),
        R(1, 2, 5, 7),
    ),
    "norms": (
        lambda x: (F.layer_norm(x, [4]), F.rms_norm(x, [4]), F.group_norm(x, 2), x.softmax(1)),
        R(2, 6, 4),
    ),
    "activations": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.hardswish(x)), R(9)),
    "attention with a row that sees nothing": (
        F.scaled_dot_product_attention,
        *(R(1, 2, 3, 4), R(1, 2, 3, 4), R(1, 2, 3, 4), torch.ones(3, 3).tril(-1) > 0),
    ),
    "grouped causal attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        *(R(2, 4, 3, 4), R(2, 2, 5, 4)),
    ),
    "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), R(2, 5, 8)),
    "GRU": (nn.GRU(3, 4, 2, bidirectional=True), R(5, 2, 3), R(4, 2, 4)),
    "RNN": (nn.RNN(3, 4, nonlinearity="relu", bias=False), R(5, 3)),
    "projected LSTM": (nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True), R(5, 2, 3)),
    "LSTM cell": (nn.LSTMCell(3, 4), R(2, 3)),
    "GRU cell": (nn.GRUCell(3, 4), R(2, 3)),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), R(1, 2, 6)),
    "einsum": (lambda a, b: torch.einsum("b...ij,bjk->bki...", a, b), R(2, 3, 4, 5), R(2, 5, 6)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("opset", [9, 21])
def test_matches_pytorch(name, opset):
    check(*CASES[name], opset=opset, as_c=opset == 21)


@pytest.mark.slow
@pytest.mark.parametrize("opset", range(10, NEWEST + 1))
def test_every_opset(opset):
    """The evaluator stands in for ONNX Runtime, which lacks the newest opsets."""
    for subject, *args in CASES.values():
        module = subject.eval() if isinstance(subject, nn.Module) else Function(subject)
        model = tk.export(module, args, opset=opset)
        onnx.checker.check_model(model, full_check=True)
        feeds = {x.name: y for x, y in zip(model.graph.input, inputs_of(args), strict=True)}
        assert_same(list(tk.evaluate(model, feeds).values()), eager(module, args))


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1, F.logsigmoid])
def test_small_results_keep_their_digits(function):
    x = T([1e-30, -1e-12, 1e-8, -3e-7, 1e-4, 0.3, 20, 60, -0.999])
    model = tk.export(Function(function), (x,))
    for (got,) in (in_onnxruntime(model, [x.numpy()]), in_c(tk.compile(model), [x.numpy()])):
        np.testing.assert_allclose(got, function(x).numpy(), rtol=2e-6)


def test_floor_division_is_not_the_floor_of_a_rounded_quotient():
    check(torch.floor_divide, T([1.0, 6.0]), T([0.1, 0.2]), as_c=True)


def test_a_dilated_window_that_begins_in_the_padding_is_dropped():
    check(lambda x: F.max_pool2d(x, 2, 2, 1, (2, 1), ceil_mode=True), R(1, 2, 6, 5), as_c=True)


def test_duplicate_indices_add_up():
    def function(x, i, v):
        return x.index_add(0, i, v, alpha=2), x.index_put((i,), v, accumulate=True)

    check(function, R(3, 2), T([1, 1, 0, 1]), R(4, 2), as_c=True)


def test_an_old_opset_names_what_it_cannot_express():
    module = Function(lambda x, i: (x.index_add(0, i, x), i & 3))
    with pytest.raises(tk.UnsupportedError) as raised:
        tk.export(module, (R(2), T([0, 0])), opset=13)
    message = str(raised.value)
    assert "index_add.default: it needs ScatterElements with `reduction`" in message
    assert "BitwiseAnd, which opset 13 lacks; opset 18 has it" in message


def test_attention_and_norms_are_single_nodes_where_the_opset_has_them():
    def function(x, mask):
        return F.rms_norm(F.scaled_dot_product_attention(x, x, x, mask), [4])

    model = check(function, R(2, 2, 3, 4), R(2, 1, 1, 3), opset=23, as_c=True)
    assert {"Attention", "RMSNormalization"} <= {*operators(model)}


def rotary(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.reshape(2, 3, -1, 2)) * turns[None]).flatten(
        2
    )


def denoised(x):
    window = torch.hann_window(12)
    spectrum = torch.stft(x, 16, 5, 12, window, return_complex=True)
    size = spectrum.abs()
    kept = torch.cat([spectrum[:, :4] / (size[:, :4] + 1), spectrum[:, 4:].conj() * 0.5j], 1)
    return (
        size,
        torch.istft(kept, 16, 5, 12, window),
        torch.istft(kept[0], 16, 5, 12, window, length=50),
    )


def filtered(x):
    spectrum = torch.fft.rfft2(x, norm="ortho")
    return torch.fft.irfft2(spectrum * spectrum / (spectrum - 9), x.shape), torch.fft.ifft(
        x, 4
    ).real


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize(
    "case", [(rotary, R(2, 3, 4), R(3, 2)), (denoised, R(2, 60)), (filtered, R(6, 5))]
)
def test_complex_numbers_inside_a_model(case, opset):
    check(*case, opset=opset, as_c=opset == 21)


VARYING = {
    "pools": lambda x: (
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_max_pool2d(x, 3),
        F.max_pool2d(x, 3, 2, 1),
    ),
    "resizing": lambda x: (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, size=(x.shape[2] + 3, 4)),
        F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    ),
    "movement": lambda x: (x.roll(2, 2), x.flatten(2), x.unfold(3, 2, 2), x.repeat(1, 1, 2, 1)),
    "moments": lambda x: (x.var((2, 3)), F.group_norm(x, 2), x.cumsum(2), x.sort(2)[0], x.tril()),
    "shrinking": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "decomposed": lambda x: (F.cosine_similarity(x, x + 1, 2), F.normalize(x, dim=3)),
    "arithmetic on sizes": lambda x: (
        x * x.shape[2] ** -0.5 + (3 - x.shape[3]) // 2 + (-x.shape[2]) % 4,
        F.pad(x, (0, -x.shape[3] % 4)),
    ),
}


@pytest.mark.parametrize("name", VARYING)
def test_varying_sizes(name):
    shapes = [({2: Dim.DYNAMIC(min=4, max=16), 3: Dim.DYNAMIC(min=4, max=16)},)]
    others = [(R(1, 2, 4, 13),), (R(1, 2, 16, 5),)]
    check(VARYING[name], R(1, 2, 7, 6), dynamic_shapes=shapes, others=others, as_c=True)


def test_a_recurrent_layer_survives_a_second_tracing():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LSTM(3, 3)

        def forward(self, x):
            y = self.layer(x)[0]
            y[0] = 1
            return y

    assert "LSTM" in operators(check(Network(), R(4, 2, 3)))


@pytest.mark.parametrize("ends", [(0, 255), (-127, 127), (-8, 7), (0, 63), (-32768, 32767)])
def test_fake_quantization_is_a_pair_of_nodes(ends):
    def function(x):
        scales, zeros = T([0.011, 0.3]), T([0, 2], dtype=torch.int32)
        whole = torch.fake_quantize_per_tensor_affine(x, 0.013, 1, *ends)
        return whole, torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, *ends)

    assert operators(check(function, R(9, 2) * 2, as_c=True)).count("QuantizeLinear") == 2


def test_random_numbers_follow_their_distributions():
    def function(x, weights):
        drawn = [torch.multinomial(weights, 1, again) for again in (True, False)]
        dropped = F.dropout(x, 0.3), F.alpha_dropout(torch.randn_like(x), 0.3, True)
        return (
            *drawn,
            *dropped,
            torch.rand_like(x),
            torch.bernoulli(x / 4),
            torch.randint(9, x.shape),
        )

    args = torch.ones(20000), T([1.0, 0, 3]).repeat(20000, 1)
    got = in_onnxruntime(tk.export(Function(function), args), inputs_of(args))
    for ours, theirs in zip(got, eager(Function(function), args), strict=True):
        moments = [[x.mean(), x.std()] for x in (ours, theirs)]
        np.testing.assert_allclose(*moments, atol=0.07 * theirs.std())


@pytest.mark.parametrize(("function", "base"), [(torch.log2, 2), (torch.log10, 10)])
def test_a_logarithm_is_exact_on_powers(function, base):
    exponents = range(-149, 128) if base == 2 else range(-37, 39)
    x = torch.tensor([float(base) ** k for k in exponents])
    assert tk.compile(Function(function), args=(x,))(x.numpy()).tolist() == list(exponents)


def test_powers_of_two_are_exact():
    x = torch.arange(-149.0, 128)
    assert tk.compile(Function(torch.exp2), args=(x,))(x.numpy()).tolist() == x.exp2().tolist()


def test_a_median_keeps_a_nan():
    x = torch.tensor([[1, torch.nan, 3, 2, 5], [1, 4, 3, 2, 5]])
    check(lambda x: (x.median(), *x.median(1)), x, as_c=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: torch.nn.functional.embedding(index, x[:, None]),
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, index),
        lambda x, index: x.index_add(0, index, x[:1]),
    ],
)
def test_an_index_counts_from_the_end_only_where_it_does_in_pytorch(function):
    x = torch.randn(3)
    compiled = tk.compile(Function(function), args=(x, torch.tensor([1])))
    with pytest.raises((IndexError, RuntimeError)):
        function(x, torch.tensor([-1]))
    with pytest.raises(tk.InputError):
        compiled(x.numpy(), torch.tensor([-1]).numpy())


def test_a_conjugate_is_not_tied_to_its_original():
    module = Function(lambda x: torch.view_as_real(x * module.a + 2 * x * module.b))
    module.register_buffer("a", torch.tensor([1 + 2j]))
    module.register_buffer("b", module.a.conj())
    check(module, torch.randn(3))
