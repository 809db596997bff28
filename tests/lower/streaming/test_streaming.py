"""Streams of particular layers: their results, delays, work and memory, and what is refused."""

import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from harness import (
    SANITIZERS,
    assert_same,
    floats,
    ints,
    model_of,
    node,
    onnx_runtime,
    program_with,
)
from streams import END, Net, check_stream, in_blocks

slow = pytest.mark.slow


def causal(net):
    return net.conv(net.op("Tanh", net.conv(net.x, dilation=40)))


def centred(net):
    return net.op("Add", net.x, net.conv(net.conv(net.x, pads=[4, 4], dilation=4), 5, [2, 2]))


def unpadded(net):
    return net.op("Add", net.conv(net.x, 4, [0, 0]), net.cut(net.x, 3))


def padded_once(net):
    """The first steps come of the padding and the biases alone."""
    x = net.op("Tanh", net.conv(net.pad(net.x, 72, 0), 3, [0, 0], dilation=5))
    return net.conv(net.recurrent(x), 3, [0, 0], dilation=31)


def chomped(net):
    return net.cut(net.conv(net.x, 3, [8, 8], dilation=4), 0, -8)


def shortened(net):
    """A step may be given only once three more have shown that it is not among the last."""
    return net.cut(net.op("Tanh", net.x), 0, -3)


def codec(net):
    low = net.conv(net.conv(net.x, 8, [4, 0], stride=4), 4, [2, 0], stride=2)
    return net.transposed(net.transposed(low, 4, 2, (0, 2)), 8, 4, (0, 4))


def repeated(net):
    low = net.op("MaxPool", net.x, kernel_shape=[2], strides=[2])
    scales = np.float32([1, 1, 4])
    return net.conv(net.op("Resize", low, "_", scales, mode="nearest"))


def spectrum(net):
    sound = net.op("Transpose", net.conv(net.x, 1, channels=1), perm=(0, 2, 1))
    return net.op("STFT", sound, np.int64(16), np.hanning(64).astype(np.float32))


def frames(net):
    """Each four steps become one, by a reshape."""
    steps = net.op("Transpose", net.x, perm=(0, 2, 1))
    joined = net.op(
        "Transpose", net.op("Reshape", steps, ints(1, -1, 16)), perm=(0, 2, 1), channels=16
    )
    return net.conv(joined)


def image(net):
    """Time and frequency, as in a model that removes noise."""
    x = net.op(
        "Transpose",
        net.op("Unsqueeze", net.conv(net.x, 1, channels=12), ints(1)),
        perm=(0, 1, 3, 2),
    )
    x = net.op("Relu", net.op("Conv", x, net.normal(8, 1, 2, 3), pads=[1, 1, 0, 1]))
    return net.op("Conv", x, net.normal(8, 8, 3, 3), pads=[2, 1, 0, 1], strides=[1, 2])


def across_channels(net):
    """A recurrence along frequency, with time as its batch."""
    steps = net.op("Transpose", net.conv(net.x), perm=(1, 2, 0))
    weights = net.normal(2, 9, 1), net.normal(2, 9, 3)
    return net.op("GRU", steps, *weights, hidden_size=3, direction="bidirectional")


def positional(net):
    angles = net.op("Mul", net.op("Cast", net.positions(net.x), to=1), np.float32(0.01))
    return net.op("Add", net.conv(net.x, pads=[1, 1]), net.op("Sin", angles))


def windowed(net):
    return net.attention(net.x, net.window(net.x, 30))


def chunked(net):
    chunk = net.op("Div", net.positions(net.x), np.int64(4))
    behind = net.op("Sub", net.op("Unsqueeze", chunk, ints(1)), chunk)
    near = net.op(
        "And", net.op("Less", behind, np.int64(3)), net.op("Greater", behind, np.int64(-1))
    )
    return net.attention(net.x, near, np.finfo(np.float32).min)


def shuffled(net):
    """Channels become steps."""
    pairs = net.op("Reshape", net.conv(net.x), ints(1, 2, 2, -1))
    steps = net.op("Transpose", pairs, perm=(0, 1, 3, 2))
    return net.conv(net.op("Reshape", steps, ints(1, 2, -1), channels=2))


def rounded_up(net):
    return net.op("AveragePool", net.x, kernel_shape=[3], strides=[3], ceil_mode=1)


def gathered(net):
    """Frames, as PyTorch writes them."""
    starts = net.op("Mul", net.positions(net.conv(net.x, 6, [0, 0], stride=3)), np.int64(3))
    places = net.op("Add", net.op("Unsqueeze", starts, ints(1)), np.arange(6))
    return net.op("Gather", net.x, places, axis=2)


def running_sum(net):
    return net.op("CumSum", net.conv(net.x, pads=[0, 2]), np.int64(2))


@pytest.mark.parametrize(
    ("build", "block", "delay"),
    [
        (centred, (1, 20), 6),
        (padded_once, 16, 0),
        (codec, 32, 0),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (causal, 16, 0),
                (causal, (1, 512), 0),
                (unpadded, 7, 3),
                (padded_once, (1, 9), 0),
                (chomped, 16, 0),
                (shortened, (1, 4), 3),
                (codec, (1, 32), 7),
                (codec, 3, 7),
                (repeated, 8, 0),
                (spectrum, 32, 3),
                (spectrum, (1, 50), 3),
                (gathered, 6, 1),
                (shuffled, (1, 5), 0),
                (rounded_up, 6, 0),
                (frames, (1, 10), 0),
                (image, 4, 0),
                (image, 1, 0),
                (across_channels, (1, 6), 0),
                (positional, 5, 1),
                (windowed, 1, 0),
                (windowed, 8, 0),
                (chunked, 4, 3),
                (running_sum, (1, 40), 2),
            ]
        ),
    ],
)
def test_blocks_join_into_the_whole_signal_after_the_least_delay(build, block, delay):
    build(net := Net())
    compiled = check_stream(net, block, lengths=(64, 101, 1000))
    assert compiled.manifest.stream.delay == delay


def test_nothing_is_computed_twice_and_only_the_reach_is_kept():
    causal(net := Net(channels=16))
    stream = tk.compile(net.model(), stream={"t": 32}).manifest
    one_block = tk.compile(net.model(), dims={"t": 32}, exact=True).manifest
    products = 2 * (2 * 32 * 16 * 16 * 3)
    assert products <= stream.operations < 1.05 * max(products, one_block.operations)
    assert [x.shape for x in stream.states if x.shape] == [[2 * 80 + 32, 1, 16], [34, 1, 16]]
    assert not stream.dims


def test_a_long_history_is_moved_only_when_it_has_slid_its_own_length():
    net = Net()
    net.conv(net.x, dilation=50)
    compiled, offsets = tk.compile(net.model(), stream={"t": (1, 30)}), []
    for _ in range(8):
        compiled.run(net.draw(30))
        offsets.append(int(compiled.state["stream_offset"]))
    assert offsets == [30, 60, 90, 0, 30, 60, 90, 0]


def test_a_position_is_right_long_after_the_clock_has_stopped():
    net = Net()
    net.op("Add", net.positions(net.conv(net.x, 2, stride=2)), np.int64(0))
    compiled = tk.compile(net.model(), stream={"t": 64})
    for _ in range(20):
        compiled.run(net.draw(64))
    state, later = compiled.state, 1 << 40
    state["stream_position"] += 2 * later
    state["stream_skipped"] += later
    compiled.reset(state)
    assert compiled(net.draw(64)["x0"]).tolist() == [*range(later + 640, later + 672)]


@pytest.mark.parametrize("target", ["native", pytest.param("portable", marks=slow)])
def test_a_quantized_stream_has_the_bits_of_the_whole_model(target):
    net = Net(channels=8)
    x = net.requantized(net.x, 0.03, 11)
    for pads, stride in (([4, 0], 1), ([2, 2], 2)):
        w, bias = net.weights((8, 8, 3), axis=0, scale=0.004), net.bias(8, 0.1)
        x = net.op("Conv", x, w, bias, pads=pads, dilations=[2], strides=[stride])
        x = net.requantized(net.op("Relu", x), 0.02, -100)
    net.quantized(net.op("MaxPool", x, kernel_shape=[3], pads=[2, 0]), 0.02, -100)
    whole = tk.compile(net.model(), dims={"t": 203}, target=target)
    compiled = check_stream(net, (1, 16), [203], oracle=lambda _, x: whole.run(x), target=target)
    assert {x.dtype for x in compiled.manifest.states if x.shape} == {"int8"}
    assert compiled.manifest.float_nodes == whole.manifest.float_nodes


@slow
def test_several_inputs_and_outputs():
    net = Net()
    other, knob = net.signal(1, 4, "t"), net.signal(1, 4, 1)
    gain = net.op("Sigmoid", knob)
    mixed = net.op("Add", net.op("Mul", net.x, gain), net.conv(other))
    outputs = [mixed, net.conv(mixed, pads=[1, 1]), net.conv(mixed, 9, [0, 0], stride=4), gain]
    compiled = check_stream(net, 8, outputs=" ".join(outputs))
    assert [x.delay for x in compiled.manifest.stream.outputs.values()] == [1, 1, 2]
    with pytest.raises(tk.InputError, match="'x2' is needed until"):
        compiled.flush()
    with pytest.raises(tk.InputError, match="equally long"):
        compiled.flush(net.draw(3)["x0"], *[*net.draw(4).values()][1:])


def test_a_call_that_fails_its_check_leaves_the_stream_as_it_was():
    net = Net()
    del net.inputs[net.x]
    tokens = net.signal(1, "t", dtype=np.int64)
    rows = net.op(
        "Transpose", net.op("Gather", net.normal(5, 4), tokens), perm=(0, 2, 1), channels=4
    )
    net.recurrent(net.conv(rows, dilation=3))
    compiled, signal = tk.compile(net.model(), stream={"t": 4}), net.draw(24)[tokens]
    blocks = []
    for block in np.split(signal, 6, axis=1):
        with pytest.raises(tk.InputError, match="Gather"):
            compiled(block + ints(0, 0, 1000, 0))
        blocks.append(compiled(block))
    (want,) = onnx_runtime(net.model(), {tokens: signal}).values()
    assert_same({"y": np.concatenate(blocks, 2)}, {"y": want})


def same_padding(net):
    return net.conv(
        net.conv(net.x, stride=2, auto_pad="SAME_UPPER"), stride=2, auto_pad="SAME_UPPER"
    )


def skip(net):
    return net.op("Add", net.x, net.transposed(net.conv(net.x, 4, [0, 0], stride=4), 4, 4))


@pytest.mark.parametrize("build", [same_padding, pytest.param(skip, marks=slow)])
def test_a_model_may_take_only_multiples_of_its_stride(build):
    build(net := Net())
    compiled = check_stream(net, (1, 6))
    assert (compiled.manifest.stream.multiple, compiled.manifest.stream.remainder) == (4, 0)
    with pytest.raises(tk.InputError, match="Add 3 steps"):
        compiled.flush(net.draw(9)["x0"])


PROGRAM = """
    static net_state state;
    static float x[NET_X0_CAPACITY], y[NET_Y_CAPACITY];
    assert(net_stream_end(&state, -1) == NET_ERROR_DIMS);
    int64_t total = 0, given = -NET_STREAM_DELAY, ended = 0;
    while (!ended || given < net_stream_length_y(total)) {
        const size_t count = fread(x, sizeof *x, 12, stdin);
        total += count;
        if (count < 12 && !ended++) assert(net_stream_end(&state, count) == 0);
        assert(net_run(arena, &state, x, y) == 0);
        for (int i = 0; i < NET_Y_CAPACITY; i++, given++)
            if (given >= 0 && given < net_stream_length_y(total))
                fwrite(y + i, sizeof *y, 1, stdout);
    }
"""


@pytest.mark.parametrize("flags", [["-O0"], pytest.param(SANITIZERS, marks=slow)])
def test_a_c_program_ends_a_stream_and_stays_in_bounds(flags, tmp_path):
    net = Net(channels=1)
    x = net.conv(net.pad(net.conv(net.x, 1, channels=8), 3, 3, "reflect"), 7, [0, 0], stride=2)
    x = net.attention(net.recurrent(x), net.window(x, 9, 2))
    net.transposed(x, 5, 3, (1, 0), channels=1)
    net.nodes[-1].output[0] = "y"
    compiled = tk.compile(net.model(), stream={"t": 12}, name="net")
    program = program_with(compiled, PROGRAM, tmp_path, flags=flags, linking=flags)
    for length in (5, 12, 301):
        signal = net.draw(length)
        done = subprocess.run(
            [program],
            input=signal["x0"].tobytes(),
            capture_output=True,
            check=True,
            env={"ASAN_OPTIONS": "detect_leaks=0"},
        )
        got = np.frombuffer(done.stdout, np.float32)[None, None]
        assert_same({"y": got}, onnx_runtime(net.model(), signal))


@slow
@pytest.mark.parametrize(
    "options", [{"threads": 2}, {"optimize_for": "ram"}, {"target": "portable"}, {"exact": True}]
)
@pytest.mark.parametrize("build", [centred, padded_once, codec, image])
def test_a_stream_takes_the_other_options(build, options):
    build(net := Net(channels=16))
    check_stream(net, 64, **options)


def test_the_attention_operators_own_window():
    net = Net(channels=8)
    x = net.op("Transpose", net.x, perm=(0, 2, 1))
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    net.op("Attention", x, x, x, is_causal=1, left_window_size=9, **heads)
    check_stream(net, 4, opset=25, oracle=tk.evaluate)


@slow
def test_entries_stream_apart_and_a_saved_stream_opens(tmp_path):
    centred(first := Net(1))
    causal(second := Net(2))
    tk.compile({"a": first.model(), "b": second.model()}, stream={"t": 8}).save(tmp_path)
    build = tk.load(tmp_path)
    signal = second.draw(16)
    start = build["b"](signal["x0"][..., :8])
    other = first.draw(50)
    assert_same(in_blocks(build["a"], other, first.random), onnx_runtime(first.model(), other))
    joined = np.concatenate([start, build["b"].flush(signal["x0"][..., 8:])], 2)
    assert_same({second.nodes[-1].output[0]: joined}, onnx_runtime(second.model(), signal))


def table(net):
    rows = net.op("Slice", net.normal(4, 5000), ints(0), net.op("Shape", net.x, start=2), ints(1))
    return net.op("Add", net.x, rows)


def scanned(net):
    step = [node("Add", "sum row", "next"), node("Identity", "next", "shown")]
    body = model_of(step, {"sum": floats(1, 4), "row": floats(1, 4)}, outputs="next shown").graph
    axes = {"num_scan_inputs": 1, "scan_input_axes": [2], "scan_output_axes": [2]}
    net.nodes.append(node("Scan", f"{net.constant(floats(1, 4))} x0", "last y", body=body, **axes))
    return net.op("Tanh", "y")


def by_length(net):
    return net.op("Div", net.x, net.op("Cast", net.op("Shape", net.x, start=2), to=1))


@pytest.mark.parametrize(
    ("build", "operator", "reason"),
    [
        (
            lambda n: n.op("Sub", n.x, n.op("ReduceMean", n.x, ints(2))),
            "ReduceMean",
            "whole signal",
        ),
        (lambda n: n.op("Tanh", n.op("GlobalMaxPool", n.x)), "GlobalMaxPool", "whole signal"),
        (lambda n: n.op("Softmax", n.x, axis=2), "Softmax", "whole signal"),
        (lambda n: n.op("Tanh", n.cut(n.x, -1)), "Slice", "whole signal"),
        (lambda n: n.op("Tanh", n.cut(n.x, -1, -END, -1)), "Tanh", "whole signal"),
        (lambda n: n.op("Sub", n.x, n.cut(n.x, 0, 1)), "Sub", "further into the past"),
        (lambda n: n.recurrent(n.x, direction="reverse"), "GRU", "whole signal"),
        (lambda n: n.op("CumSum", n.x, np.int64(2), reverse=1), "CumSum", "whole signal"),
        (lambda n: n.op("Concat", n.x, n.x, axis=2), "Concat", "whole signal"),
        (lambda n: n.conv(n.pad(n.x, 2, 0, "wrap")), "Pad", "length"),
        (
            lambda n: n.op("MatMul", n.op("Transpose", n.x, perm=(0, 2, 1)), n.x),
            "MatMul",
            "pair of",
        ),
        (
            lambda n: n.attention(n.x, n.op("Greater", n.distances(n.x), np.int64(-1))),
            "(MatMul|Attention)",
            "all the earlier steps",
        ),
        (scanned, "Scan", "formula for each step"),
        (lambda n: n.op("Cast", n.op("NonZero", n.x), to=1), r"\w+", "even steps"),
        (by_length, "Div", "whole signal"),
        (table, "Add", "without a table"),
    ],
)
def test_what_needs_the_whole_signal_is_refused_by_node(build, operator, reason):
    build(net := Net())
    with pytest.raises(tk.UnsupportedError, match=f"^{operator} node .*{reason}") as refusal:
        tk.compile(net.model(), stream={"t": 8})
    assert refusal.value.node


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": {"time": 8}}, "no dimension 'time'"),
        ({"stream": {"t": (0, 8)}}, "at least 1 step"),
        ({"stream": {"t": "many"}}, "whole number or a pair"),
        ({"stream": {"t": 8, "n": 1}}, "one time dimension"),
        ({"stream": "t"}, "one time dimension"),
        ({"stream": {"t": 8}, "dims": {"t": 8}}, "cannot be given a size"),
        ({"stream": {"t": 8}, "dims": {"n": (1, 2)}}, "only the time dimension"),
    ],
)
def test_bad_options(options, message):
    causal(net := Net(batch="n"))
    with pytest.raises(tk.Error, match=message):
        tk.compile(net.model(), **options)


def test_a_dimension_without_a_name_goes_by_its_place():
    causal(net := Net())
    net.shapes["x0"] = (1, 4, None)
    compiled = tk.compile(net.model(), stream={"x0_dim2": 8})
    assert compiled.manifest.inputs[0].shape == [1, 4, 8]


def test_a_mask_that_is_an_input_is_refused():
    net = Net()
    net.attention(net.x, net.signal("t", "t", dtype=bool))
    with pytest.raises(tk.UnsupportedError, match="'x1' has t twice"):
        tk.compile(net.model(), stream={"t": 8})
