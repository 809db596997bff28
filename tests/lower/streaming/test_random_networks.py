"""Seeded random networks, in blocks, against ONNX Runtime on the whole signal."""

import numpy as np
import pytest

from harness import ints
from streams import Net, check_stream


def some(net, *choices):
    return choices[net.random.integers(len(choices))]


def convolution(net, x, exact):
    taps, dilation = some(net, 1, 2, 3, 5), some(net, 1, 1, 2, 7)
    span = (taps - 1) * dilation
    before = some(net, span, span, span // 2, 0)
    pads = [before, span - before] if exact else [some(net, 0, 1, span + 2), some(net, 0, 2)]
    stride = 1 if exact else some(net, 1, 2, 3)
    if some(net, True, False, False):
        return net.conv(x, taps, pads, stride, dilation, group=net.channels[x])
    return net.conv(x, taps, pads, stride, dilation, some(net, 1, 3, 8, 16))


def transposed(net, x, exact):
    taps = some(net, 2, 3, 4, 5)
    before = some(net, 0, 1)
    pads = (before, taps - 1 - before) if exact else (before, some(net, 0, 1))
    return net.transposed(x, taps, 1 if exact else some(net, 2, 3), pads, some(net, 2, 8))


def pool(net, x, exact):
    shape = {"kernel_shape": [3], "pads": some(net, [2, 0], [1, 1], [0, 2])}
    if not exact:
        shape |= {"strides": [some(net, 2, 3)], "pads": some(net, [0, 0], [1, 1], [2, 0])}
    return net.op(some(net, "MaxPool", "AveragePool"), x, **shape)


def shift(net, x, exact):
    before, after = some(net, 0, 1, 4), some(net, 0, 2)
    y = net.op("Sigmoid", net.pad(x, before, after, some(net, "constant", "edge", "reflect"), 0.5))
    if not exact:
        return net.cut(y, some(net, 0, 3), some(net, -1, 1 << 40), some(net, 1, 2))
    start = int(net.random.integers(before + after + 1))
    return net.cut(y, start, start - before - after or 1 << 40)


def recurrent(net, x, exact):
    return net.recurrent(x, some(net, "RNN", "GRU", "LSTM"))


def running_sum(net, x, exact):
    total = net.op("CumSum", x, np.int64(some(net, 2, 2, 1)), exclusive=some(net, 0, 1))
    counts = net.op("Cast", net.op("Add", net.positions(x), np.int64(1)), to=1)
    return net.op("Div", total, counts)


def attention(net, x, exact):
    visible = net.window(x, some(net, 0, 3, 20), some(net, 0, 0, 2))
    return net.attention(net.op("Tanh", x), visible, some(net, -np.inf, -1e9))


def pointwise(net, x, exact):
    return net.op("Softmax", x, axis=1) if some(net, 0, 1) else net.op("Tanh", x)


def branches(net, x, exact):
    other = layers(net, x, some(net, 1, 2), exact=True)
    if some(net, True, False):
        return net.op("Concat", x, other, axis=1, channels=net.channels[x] + net.channels[other])
    return net.op(some(net, "Add", "Mul"), x, net.conv(other, 1, channels=net.channels[x]))


def hourglass(net, x, exact):
    """Down, up, and cut to the length of the skip."""
    stride = some(net, 2, 3, 4)
    low = layers(net, net.conv(x, stride + 1, stride=stride), 1, exact=True)
    high = net.transposed(low, 2 * stride, stride, channels=net.channels[x])
    length = net.op("Shape", x, start=2)
    return net.op("Add", x, net.op("Slice", high, ints(0), length, ints(2)))


KINDS = [convolution] * 3 + [transposed, pool, shift, recurrent, running_sum, attention]
KINDS += [pointwise, branches, branches, hourglass]


def layers(net, x, count, exact=False):
    """If `exact`, the length stays the same."""
    for _ in range(count):
        kinds = KINDS if len(net.nodes) < 30 else [convolution]
        x = some(net, *kinds)(net, x, exact or some(net, True, False))
    return x


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 120))]
)
def test_blocks_join_into_the_whole_signals_result(seed):
    net = Net(seed, channels=[1, 4, 16][seed % 3], batch=1 + (seed % 7 == 6))
    layers(net, net.x, some(net, 2, 3, 4))
    block = some(net, 1, 5, 12, 48, (1, 9), (1, 70), (8, 16))
    check_stream(net, block, lengths=[int(net.random.integers(300, 400)), 1201])
