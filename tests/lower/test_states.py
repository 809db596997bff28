import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, ints, onnx_runtime, run_testbench
from texts import parsed

RECURRENT = """(float[b, 8] x, float[b, 8] h, float[b, 8] g) => (old, next_h, next_g) {
    old = Neg(h)
    sum = Add(g, x)
    next_h = Tanh(sum)
    next_g = Identity(h)
}"""
SWAPPED = {"next_h": "h", "next_g": "g"}

CACHED = """(float[1, 2, new, 16] x, float[1, 2, past, 16] keys) => (y, present, seen) {
    k = Tanh(x)
    present = Concat <axis = 2> (keys, k)
    turned = Transpose <perm = [0, 1, 3, 2]> (present)
    scores = MatMul(x, turned)
    weights = Softmax(scores)
    y = MatMul(weights, present)
    seen = ReduceSum <axes = [3]> (keys)
}"""
CACHE = {"states": {"present": "keys"}, "dims": {"new": (1, 3), "past": (0, 400)}}


def stream(source, model, states, calls, oracle=onnx_runtime):
    """The model keeps by itself what the oracle is handed back."""
    kept = model.state | states[1]
    for inputs in calls:
        want = oracle(source, inputs | kept)
        kept = {name: want.pop(output) for output, name in states[0].items()}
        assert_same(model.run(inputs), want)
        assert_same(model.state, {name: kept[name] for name in model.state})


def test_states_pass_from_call_to_call_until_they_are_reset(tmp_path):
    source = parsed(RECURRENT)
    tk.compile(source, states=SWAPPED, dims={"b": (1, 4)}).save(tmp_path)
    model = tk.load(tmp_path)
    for batch in (3, 2):
        zeros = dict.fromkeys("hg", np.zeros((batch, 8), np.float32))
        calls = [{"x": floats(batch, 8, seed=seed)} for seed in range(4)]
        stream(source, model, (SWAPPED, zeros), calls)
        with pytest.raises(tk.InputError, match=r"Call reset\(\)"):
            model(floats(4, 8))
        model.reset()
    model.reset({"h": floats(2, 8)})
    np.testing.assert_array_equal(model(floats(2, 8)), -floats(2, 8))
    with pytest.raises(tk.InputError, match="no state 'x'"):
        model.reset({"x": floats(2, 8)})


def test_a_cache_grows_in_place(tmp_path):
    source = parsed(CACHED, opset=12)
    model = tk.compile(source, **CACHE)
    model.reset({"keys": floats(1, 2, 1, 16)})
    calls = [{"x": floats(1, 2, new, 16, seed=n)} for n, new in enumerate([3, 1, 1, 2])]
    stream(source, model, (CACHE["states"], {}), calls, tk.evaluate)
    assert not any(
        "Concat" in "".join(x.nodes) and len(x.nodes) == 1 for x in model.manifest.kernels
    )

    inputs = {"x": floats(1, 2, 3, 16), "keys": floats(1, 2, 397, 16)}
    limits = dict.fromkeys(["y", "present", "seen"], 1e-4)
    run_testbench(model, inputs, tk.evaluate(source, inputs), tmp_path, limits)


def test_appending_needs_no_memory_for_the_cache_and_stops_when_it_is_full():
    text = """(float[2, 1, 16] x, float[2, past, 16] keys) => (present, top) {
        present = Concat <axis = 1> (keys, x)
        top = ReduceMax <keepdims = 0> (present)
    }"""
    model = tk.compile(parsed(text), states={"present": "keys"}, dims={"past": (0, 50)})
    assert model.arena_bytes <= 128
    whole = floats(2, 50, 16)
    for step in range(50):
        assert model(whole[:, step : step + 1]) == whole[:, : step + 1].max()
    with pytest.raises(tk.InputError, match="at most 50"):
        model(floats(2, 1, 16))
    np.testing.assert_array_equal(model.state["keys"], whole)


def test_a_cache_of_fixed_size_is_written_in_place():
    text = """(float[2, 100, 8] cache, float[2, 1, 8] x, int64[2] at) => (next, y) {
        next = TensorScatter(cache, x, at)
        y = ReduceSum(next)
    }"""
    source, states = parsed(text, opset=24), {"next": "cache"}
    model = tk.compile(source, states=states)
    assert model.arena_bytes <= 128
    calls = [{"x": floats(2, 1, 8, seed=at), "at": ints(at, 99 - at)} for at in range(3)]
    stream(source, model, (states, {}), calls, tk.evaluate)


def test_a_sliding_window_and_a_failed_call():
    text = """(float[k] x, float[w] window, int64 i) => (next, y)
        <int64[1] start = {-5}, int64[1] end = {99}> {
        all = Concat <axis = 0> (window, x)
        next = Slice(all, start, end)
        y = Gather(x, i)
    }"""
    source, states = parsed(text), {"next": "window"}
    model = tk.compile(source, states=states, dims={"k": (1, 4), "w": (0, 5)})
    calls = [{"x": floats(k), "i": np.array(0)} for k in (2, 1, 4, 3)]
    stream(source, model, (states, {}), calls)
    before = model.state
    with pytest.raises(tk.InputError):
        model(floats(2), 2)
    assert_same(model.state, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": {"nothing": "keys"}}, "no output 'nothing'"),
        ({"states": {"present": "nothing"}}, "no input 'nothing'"),
        ({"states": {"present": "keys", "y": "keys"}}, "two outputs"),
        ({"dims": {"new": 1, "past": 4}}, "give a range"),
        ({"consts": {"keys": floats(1, 2, 1, 16)}}, "both a state and a constant"),
        ({"states": ["present"]}, "must be a dict"),
    ],
)
def test_states_that_make_no_sense_are_refused(options, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(parsed(CACHED, opset=12), **CACHE | options)


def test_the_next_value_may_read_all_of_the_old_one():
    text = """(float[32, 32] x, float[32, 32] s) => (next) {
        top = ReduceMax <axes = [1]> (x)
        turned = Transpose(s)
        centred = Sub(x, top)
        scaled = Div(centred, top)
        next = Add(scaled, turned)
    }"""
    source, states = parsed(text, opset=13), {"next": "s"}
    calls = [{"x": floats(32, 32, seed=seed)} for seed in range(3)]
    stream(source, tk.compile(source, states=states), (states, {}), calls)
