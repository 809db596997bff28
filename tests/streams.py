"""Networks over a time dimension `t`, and streaming them beside ONNX Runtime on whole signals."""

import numpy as np

import tensorkiln as tk
from harness import assert_same, ints, onnx_runtime
from quantized import Graph
from tensorkiln.runtime.streams import block_sizes

END = 1 << 62


class Net(Graph):
    """Its signals are [batch, channels, time], and `channels` counts those of each."""

    def __init__(self, seed=0, channels=4, batch=1):
        super().__init__(seed)
        self.random, self.shapes, self.channels = self._random, {}, {}
        self.x = self.signal(batch, channels, "t")

    def signal(self, *shape, dtype=np.float32):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.shapes[name] = np.zeros(1, dtype), shape
        self.channels[name] = shape[1]
        return name

    def op(self, op, *inputs, channels=None, **attributes):
        name = super().op(op, *inputs, **attributes)
        first = inputs[0] if isinstance(inputs[0], str) else None
        self.channels[name] = channels or self.channels.get(first)
        return name

    def normal(self, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 4
        return (self.random.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)

    def conv(self, x, taps=3, pads=None, stride=1, dilation=1, channels=None, group=1, **more):
        """It is causal, unless `pads` or `auto_pad` is given."""
        channels = channels or self.channels[x]
        w = self.normal(channels, self.channels[x] // group, taps)
        if "auto_pad" not in more:
            more["pads"] = pads or [(taps - 1) * dilation, 0]
        more |= {"strides": [stride], "dilations": [dilation], "group": group}
        return self.op("Conv", x, w, self.normal(channels), channels=channels, **more)

    def transposed(self, x, taps, stride, pads=(0, 0), channels=None, **more):
        channels = channels or self.channels[x]
        w, bias = self.normal(self.channels[x], channels, taps), self.normal(channels)
        more |= {"strides": [stride], "pads": pads}
        return self.op("ConvTranspose", x, w, bias, channels=channels, **more)

    def pad(self, x, before, after, mode="constant", value=0):
        return self.op("Pad", x, ints(before, after), np.float32(value), ints(2), mode=mode)

    def cut(self, x, start, end=END, step=1):
        return self.op("Slice", x, ints(start), ints(end), ints(2), ints(step))

    def recurrent(self, x, kind="GRU", size=5, **attributes):
        width = size * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
        shapes = (width, self.channels[x]), (width, size), (2 * width,)
        weights = (self.normal(*shape)[None] for shape in shapes)
        steps = self.op("Transpose", x, perm=(2, 0, 1))
        y = self.op(
            "Squeeze", self.op(kind, steps, *weights, hidden_size=size, **attributes), ints(1)
        )
        return self.op("Transpose", y, perm=(1, 2, 0), channels=size)

    def positions(self, x, axis=2):
        length = self.op("Gather", self.op("Shape", x), np.int64(axis))
        return self.op("Range", np.int64(0), length, np.int64(1))

    def distances(self, x):
        """[queries, keys]: how far each key lies before its query."""
        steps = self.positions(x)
        return self.op("Sub", self.op("Unsqueeze", steps, ints(1)), steps)

    def window(self, x, past, future=0):
        distance = self.distances(x)
        near = self.op("LessOrEqual", distance, np.int64(past))
        return self.op("And", near, self.op("GreaterOrEqual", distance, np.int64(-future)))

    def attention(self, x, visible, hidden=-np.inf):
        q, k, v = (self.conv(x, 1) for _ in range(3))
        scores = self.op("MatMul", self.op("Transpose", q, perm=(0, 2, 1)), k)
        mask = self.op("Where", visible, np.float32(0), np.float32(hidden))
        weights = self.op("Softmax", self.op("Add", scores, mask), axis=-1)
        return self.op("MatMul", v, self.op("Transpose", weights, perm=(0, 2, 1)))

    def model(self, outputs=None, **options):
        return super().model(outputs, shapes=self.shapes, **options)

    def draw(self, length):
        def array(name):
            shape = [length if size == "t" else size for size in self.shapes[name]]
            dtype = self.inputs[name].dtype
            if dtype.kind == "f":
                return self.random.standard_normal(shape).astype(dtype)
            return (
                self.codes(shape, dtype)
                if dtype.itemsize == 1
                else self.random.integers(0, 5, shape)
            )

        return {name: array(name) for name in self.inputs}


def in_blocks(compiled, signals, random):
    """The outputs of all calls and of the flush, joined, and without their delay."""
    stream, sizes = compiled.manifest.stream, block_sizes(compiled.manifest)
    length = next(signals[name].shape[axis] for name, axis in stream.inputs.items())

    def part(start, end):
        steps = np.arange(start, end)
        return [
            x.take(steps, stream.inputs[n]) if n in stream.inputs else x for n, x in signals.items()
        ]

    blocks, start = [], 0
    while start + (size := random.choice([sizes[0], sizes[-1], random.choice(sizes)])) <= length:
        blocks.append(compiled(*part(start, start + size)))
        start += size
    blocks.append(compiled.flush(*part(start, length)))
    results = {}
    for number, port in enumerate(compiled.manifest.outputs):
        each = [block[number] if isinstance(block, tuple) else block for block in blocks]
        results[port.name] = each[-1]
        if output := stream.outputs.get(port.name):
            lead, results[port.name] = np.split(
                np.concatenate(each, output.axis), [output.delay], output.axis
            )
            assert not lead.any()
    return results


def check_stream(
    net, block, lengths=(101, 256), outputs=None, opset=21, oracle=onnx_runtime, **options
):
    model = net.model(outputs, opset=opset)
    compiled = tk.compile(model, stream={"t": block}, name="net", **options)
    stream = compiled.manifest.stream
    for length in lengths:
        signals = net.draw(length + (stream.remainder - length) % stream.multiple)
        assert_same(in_blocks(compiled, signals, net.random), oracle(model, signals))
    return compiled
