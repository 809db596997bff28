import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from elsewhere import require
from harness import assert_same, floats, ints, onnx_runtime, program_with, run_testbench
from tensorkiln.importers.states import OwnState, as_metadata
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
        ({"states": {"present*": "past*"}}, "matches no output"),
        ({"states": {"pre*": "keys"}}, "equally many"),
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


PATTERN = {"next_*": "*"}
STARTS = {"h": floats(8, seed=5), "g": np.float32(0.5)}


def with_own_states(first=STARTS):
    source = parsed(RECURRENT.replace("b, 8", "2, 8"))
    own = {name: OwnState(f"next_{name}", np.asarray(value)) for name, value in first.items()}
    onnx.helper.set_model_props(source, as_metadata(own))
    return source


@pytest.mark.parametrize("states", [{}, {"next_h": "h"}, SWAPPED, PATTERN], ids=str)
@pytest.mark.parametrize("target", ["native", "cortex-m4"])
def test_a_models_own_states_start_at_its_first_values(states, target, tmp_path):
    require(target)
    source = with_own_states()
    first = {name: np.broadcast_to(value, (2, 8)).copy() for name, value in STARTS.items()}
    tk.compile(source, states=states, target=target).save(tmp_path)
    model = tk.load(tmp_path)
    calls = [{"x": floats(2, 8, seed=seed)} for seed in range(3)]
    for given in ({}, {}, {"g": floats(2, 8)}, {"h": floats(2, 8)}):
        if given:
            model.reset(given)
        assert_same(model.state, first | given)
        stream(source, model, (SWAPPED, first | given), calls)
        model.reset()


@pytest.mark.parametrize("given", [{}, {"h": floats(2, 8)}, {"g": floats(2, 8)}], ids=list)
def test_a_testbench_starts_from_the_first_values_or_the_given_ones(given, tmp_path):
    source, inputs = with_own_states(), {"x": floats(2, 8)} | given
    first = {name: np.broadcast_to(value, (2, 8)).copy() for name, value in STARTS.items()}
    want = onnx_runtime(source, first | inputs)
    model = tk.compile(source, states={"next_h": "h"})
    run_testbench(model, inputs, want, tmp_path, dict.fromkeys(want, 1e-5))
    assert not (tmp_path / "testbench/model_h.bin").exists() or "h" in given


def test_the_backend_runs_the_graph_as_it_is():
    source, inputs = with_own_states(), {name: floats(2, 8, seed=ord(name)) for name in "xhg"}
    want = onnx_runtime(source, inputs)
    assert_same(dict(zip(want, tk.backend.prepare(source).run(inputs), strict=True)), want)


def test_the_evaluator_starts_from_the_first_values():
    source, inputs = with_own_states(), {"x": floats(2, 8), "g": floats(2, 8, seed=1)}
    want = onnx_runtime(source, inputs | {"h": np.tile(STARTS["h"], (2, 1))})
    assert_same(tk.evaluate(source, inputs), want)


def test_a_constant_overrules_an_own_state_and_a_misfit_is_refused():
    model = tk.compile(with_own_states(), consts={"h": floats(2, 8)})
    assert list(model.state) == ["g"]
    with pytest.raises(tk.ModelError, match=r"starts it as float32\[3\]"):
        tk.compile(with_own_states({"h": floats(3)}))


def test_a_pattern_pairs_names_and_its_sizes_live_in_the_state(tmp_path):
    source = parsed(CACHED.replace("present", "new_keys"), opset=12)
    model = tk.compile(source, states={"new_*": "*"}, dims=CACHE["dims"])
    calls = [{"x": floats(1, 2, new, 16, seed=n)} for n, new in enumerate([3, 1, 2])]
    for start in ({}, {"keys": floats(1, 2, 5, 16)}):
        model.reset(start)
        stream(source, model, ({"new_keys": "keys"}, {}), calls, tk.evaluate)
    inputs = {"x": floats(1, 2, 3, 16), "keys": np.zeros((1, 2, 7, 16), np.float32)}
    want = tk.evaluate(source, inputs)
    run_testbench(model, inputs, want, tmp_path, dict.fromkeys(want, 1e-4))


def test_the_state_in_c(tmp_path):
    text = """(float[b] state, float[b] sum, float[n] log, float[b] gain)
            => (y, next_sum, next_log, next_gain) {
        next_sum = Add(sum, state)
        next_log = Concat <axis = 0> (log, state)
        next_gain = Add(gain, gain)
        y = Mul(next_sum, gain)
    }"""
    source = parsed(text)
    own = {name: OwnState(f"next_{name}", np.array(3, "f")) for name in ("sum", "gain")}
    onnx.helper.set_model_props(source, as_metadata(own))
    states = {"next_l*": "l*", "next_gain": "gain"}
    model = tk.compile(source, name="net", states=states, dims={"b": (1, 2), "n": (0, 4)})
    body = """
        static net_state state;
        float gain[NET_GAIN_CAPACITY], x[] = {1, 2}, y[2];
        net_dims dims = {.b = 2};
        for (int round = 0; round < 2; round++) {
            net_reset_gain(gain);
            assert(net_run(arena, &dims, &state, gain, x, y) == 0 && y[1] == 15 && dims.n == 2);
            dims.b = 1;
            assert(net_run(arena, &dims, &state, gain, x, y) == NET_ERROR_DIMS);
            dims.b = 2;
            assert(net_run(arena, &dims, &state, gain, x, y) == 0 && y[1] == 42 && dims.n == 4);
            const net_state before = state;
            assert(net_run(arena, &dims, &state, gain, x, y) == NET_ERROR_CAPACITY);
            assert(memcmp(&before, &state, sizeof state) == 0 && gain[0] == 12);
            net_reset(&state);
        }
    """
    subprocess.run([program_with(model, body, tmp_path)], check=True)


SCATTERED = """(float[500] s, int64[1, 1] i, float[1] u, int64[1] j) => (next_s, y) {
    next_s = ScatterND <reduction = "add"> (s, i, u)
    %s
}"""


@pytest.mark.parametrize("states", [{"next_s": "s"}, PATTERN], ids=str)
@pytest.mark.parametrize(
    ("ending", "in_place"),
    [
        ("y = Gather(next_s, j)", True),
        ("a = Gather(next_s, j) k = Cast <to = 7> (a) y = Gather(next_s, k)", False),
    ],
)
def test_a_failed_call_changes_no_state(states, ending, in_place):
    source = parsed(SCATTERED % ending)
    model = tk.compile(source, states=states)
    assert (model.arena_bytes < 2000) == in_place
    good = {"i": ints(1)[None], "u": np.float32([1]), "j": ints(1)}
    late = {"j": ints(500)} if in_place else {"u": np.float32([900])}
    for bad in (late, {"j": ints(500)}, {"i": ints(500)[None]}):
        before = model.state
        with pytest.raises(tk.InputError, match="index"):
            model.run(good | bad)
        assert_same(model.state, before)
        stream(source, model, ({"next_s": "s"}, {}), [good])


def test_a_quantized_state_starts_at_its_zero_point_and_has_its_scale():
    text = """(int8[1] x, int8[2] past) => (y, next)
        <float scale = {0.5}, int8 zero = {-60}, int64[1] one = {1}, int64[1] end = {3}> {
        all = Concat <axis = 0> (past, x)
        next = Slice(all, one, end)
        y = DequantizeLinear(all, scale, zero)
    }"""
    model = tk.compile(parsed(text), states={"next": "past"})
    assert model(np.int8([-58])).tolist() == [0, 0, 1]
    ports = model.manifest.states + model.manifest.inputs
    assert [(port.scale, port.zero_point) for port in ports] == [(0.5, -60)] * 2
