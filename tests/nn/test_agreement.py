"""`simulate` and `quantize` round the same tensors to the same grids, for each standard layer."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

import tensorkiln as tk
from tensorkiln.tools.quantize.running import evaluated

# The shapes of sequences, images and volumes, and of vectors and tokens.
L, HW, DHW, V, T = (4, 8), (4, 6, 6), (4, 4, 4, 4), (8,), (5, 8)


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def first_result(layer, count=1):
    return Calling(lambda x, layer: layer(*[x] * count)[0], layer)


def residual_in_place(x, conv):
    y = conv(x)
    y += x
    return y.relu_()


def swept(shape, text, **others):
    """Layers of `torch.nn` as they are spelled in Python, separated by semicolons."""
    named = {x.strip(): lambda x=x: eval(x.strip(), vars(nn)) for x in text.split(";")}
    return {name: (shape, make) for name, make in (named | others).items()}


LAYERS = {
    **swept(
        HW,
        """ReLU(); ReLU(True); ReLU6(); LeakyReLU(); PReLU(); RReLU(); ELU(); CELU(); SELU();
        GELU(); GELU('tanh'); SiLU(); SiLU(True); Mish(); Sigmoid(); LogSigmoid(); Tanh();
        Tanhshrink(); Hardtanh(); Hardsigmoid(); Hardswish(); Hardshrink(); Softshrink();
        Softplus(); Softsign();
        Threshold(0.1, 0.5); GLU(1); Softmax(1); Softmin(1); Softmax2d(); LogSoftmax(1); Identity();
        Dropout(); Dropout2d(); AlphaDropout(); BatchNorm2d(4); InstanceNorm2d(4); GroupNorm(2, 4);
        Sequential(ReLU(), BatchNorm2d(4)); LayerNorm(6); RMSNorm(6); LocalResponseNorm(2);
        ZeroPad2d(1); ConstantPad2d(1, 0.5); ReflectionPad2d(1); ReplicationPad2d(1);
        CircularPad2d(1); MaxPool2d(2); MaxPool2d(3, 2, 1, ceil_mode=True); AvgPool2d(2);
        AvgPool2d(2, divisor_override=3); LPPool2d(2, 2); AdaptiveAvgPool2d(1);
        AdaptiveAvgPool2d(3); AdaptiveAvgPool2d(4); AdaptiveMaxPool2d(1); AdaptiveMaxPool2d(4);
        Upsample(scale_factor=2); UpsamplingBilinear2d(scale_factor=2); PixelShuffle(2);
        PixelUnshuffle(2); ChannelShuffle(2); Flatten(); Unfold(2);
        Sequential(Unfold(2), Fold(6, 2)); Conv2d(4, 4, 3, groups=4);
        Conv2d(4, 4, 2, padding='same');
        Conv2d(4, 4, 3, padding=1, padding_mode='reflect'); ConvTranspose2d(4, 6, 2, 2, groups=2);
        Linear(6, 6)""",
        scaled=lambda: Calling(lambda x: (1 - x) * 0.5),
        layer_scale=lambda: Calling(lambda x, p: x * p.weight[:, None, None], nn.PReLU(4)),
        gated=lambda: Calling(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        joined=lambda: Calling(lambda x: torch.cat([x, F.relu(x)], 1)),
        residual_in_place=lambda: Calling(residual_in_place, nn.Conv2d(4, 4, 1)),
        weight_norm=lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    ),
    **swept(
        L,
        """Conv1d(4, 4, 3); ConvTranspose1d(4, 4, 3); BatchNorm1d(4); MaxPool1d(2); AvgPool1d(2);
        AdaptiveAvgPool1d(1); AdaptiveMaxPool1d(2); ReflectionPad1d(2); Dropout1d()""",
    ),
    **swept(DHW, "Conv3d(4, 4, 2); BatchNorm3d(4); MaxPool3d(2); AvgPool3d(2); ZeroPad3d(1)"),
    **swept(
        V,
        "Linear(8, 8, False); BatchNorm1d(8); Unflatten(1, (2, 4)); RNNCell(8, 8); GRUCell(8, 8)",
        LSTMCell=lambda: first_result(nn.LSTMCell(8, 8)),
        twice=lambda: Calling(lambda x, layer: layer(layer(x).relu()), nn.Linear(8, 8)),
        registered_twice=lambda: nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.GELU())] * 2),
        square=lambda: Calling(lambda x, layer: x @ layer.weight, nn.Linear(8, 8)),
        repeated=lambda: Calling(lambda x: x.tanh() * x.tanh().sigmoid()),
    ),
    **swept(
        T,
        """TransformerEncoderLayer(8, 2, 16, batch_first=True);
        TransformerEncoderLayer(8, 2, 16, activation='gelu', norm_first=True)""",
        MultiheadAttention=lambda: first_result(nn.MultiheadAttention(8, 2, batch_first=True), 3),
        LSTM=lambda: first_result(nn.LSTM(8, 8)),
        GRU=lambda: first_result(nn.GRU(8, 8)),
    ),
}
QUICK = {"ReflectionPad2d(1)", "GLU(1)", "Sequential(ReLU(), BatchNorm2d(4))", "Softshrink()"}
QUICK |= {"RMSNorm(6)", "MultiheadAttention", "residual_in_place", "layer_scale"}


def product_for(shape):
    if len(shape) == 1 or shape == T:
        return nn.Linear(shape[-1], shape[-1])
    return getattr(nn, f"Conv{len(shape) - 1}d")(shape[0], shape[0], 1)


def grids(model):
    """The scales of the activations, and the magnitudes of the weights' codes."""
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    nodes = model.graph.node
    scales = {constants[x.input[1]].item() for x in nodes if x.op_type == "QuantizeLinear"}
    stored = [constants.get(x.input[0]) for x in nodes if x.op_type == "DequantizeLinear"]
    weights = [x for x in stored if x is not None and x.ndim > 1]
    return sorted(scales), np.sort(np.concatenate([np.abs(x.astype(int)).ravel() for x in weights]))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in LAYERS]
)
@pytest.mark.filterwarnings("error:`quantize` rounds a tensor")
def test_between_two_products(name, monkeypatch):
    monkeypatch.setattr(
        "tensorkiln.tools.quantize.running.Runner.compiled",
        lambda self, model, samples, keep=None: evaluated(model, keep),
    )
    shape, make = LAYERS[name]
    x, network = torch.randn(6, *shape), nn.Sequential(product_for(shape), make())
    with torch.no_grad():
        network.append(product_for(tuple(network(x).shape[1:]))).eval()
    simulated = tk.nn.simulate(network, [x], calibration="minmax")
    ours = tk.export(simulated, (x,))
    theirs = tk.quantize(
        tk.export(network, (x,)), x.numpy(), calibration="minmax", correct_bias=False
    )
    (scales, codes), (their_scales, their_codes) = grids(ours), grids(theirs)
    np.testing.assert_allclose(scales, their_scales, rtol=1e-4)
    np.testing.assert_array_equal(codes, their_codes)
    trained = simulated(x).detach().numpy()
    lost = np.linalg.norm(trained - network(x).detach().numpy())
    for model in (ours, theirs):
        (got,) = tk.evaluate(model, {"input": x.numpy()}).values()
        assert np.linalg.norm(got - trained) < lost / 4
