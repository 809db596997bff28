import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, onnx_runtime, run_testbench
from texts import NO, YES, agree, count, parsed

RAGGED = [floats(2, 3), floats(5, 3), floats(0, 3), floats(1, 3)]
ROWS = {"dims": {"n": (0, 5)}}

EDITING = """(seq(float[n, 3]) s, float[4, 3] x, int64 at, int64 gone)
    => (seq(float[k, 3]) y, float[a, 3] picked, float[b, 3] joined, int64 length) {
    longer = SequenceInsert(s, x, at)
    picked = SequenceAt(longer, gone)
    y = SequenceErase(longer, gone)
    joined = ConcatFromSequence <axis = 0> (longer)
    length = SequenceLength(y)
}"""


def test_editing_a_sequence_of_tensors_of_different_sizes(tmp_path):
    places = [(0, 0), (4, -1), (-2, 3), (1, -5)]
    calls = [(RAGGED, floats(4, 3), count(at), count(gone)) for at, gone in places]
    calls.append(([], floats(4, 3), count(0), count(0)))
    model = agree(EDITING, *calls, max_sequence=4, **ROWS)
    for at, gone in [(5, 0), (0, 5), (-5, 0), (0, 1 << 40)]:
        with pytest.raises(tk.InputError, match="position must lie within"):
            model(RAGGED, floats(4, 3), at, gone)
    inputs = dict(zip(["s", "x", "at", "gone"], calls[2], strict=True))
    run_testbench(model, inputs, onnx_runtime(parsed(EDITING), inputs), tmp_path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (RAGGED * 2, "--max-sequence 8"),
        ([floats(6, 3)], r"shape \[0..5, 3\]"),
        ([floats(3)], r"shape \[0..5, 3\]"),
        (floats(2, 2, 3), "list of arrays"),
        (None, "list of arrays"),
        ([np.zeros((1, 3))], "must be float32"),
    ],
)
def test_a_sequence_that_does_not_fit_is_refused(given, message):
    model = tk.compile(parsed(EDITING), max_sequence=4, **ROWS)
    with pytest.raises(tk.InputError, match=message):
        model(given, floats(4, 3), 0, 0)


def test_a_sequence_known_at_compile_time_costs_nothing():
    text = """(float[6, 3] x) => (float[2, 3] y) <int64[3] parts = {1, 2, 3}, int64 i = {-1}> {
        s = SplitToSequence(x, parts)
        t = SequenceErase(s)
        y = SequenceAt(t, i)
    }"""
    assert len(agree(text, (floats(6, 3),)).manifest.kernels) == 1


@pytest.mark.parametrize(
    ("declared", "splits"),
    [("int64", [count(1), count(2), count(9)]), ("int64[3]", [ints(1, 0, 4), ints(2, 2, 1)])],
)
def test_splitting_at_run_time(declared, splits):
    text = f"""(float[2, 5] x, {declared} split) => (seq(float[2, k]) s, float[2, m] back) {{
        s = SplitToSequence <axis = -1> (x, split)
        back = ConcatFromSequence <axis = 1> (s)
    }}"""
    model = agree(text, *[(floats(2, 5), split) for split in splits], oracle=tk.evaluate)
    with pytest.raises(tk.InputError):
        model(floats(2, 5), splits[0] * 0)


def test_unbinding_and_stacking_along_a_varying_axis():
    text = """(float[3, n] x) => (seq(float[3]) s, stacked, joined) {
        s = SplitToSequence <axis = 1, keepdims = 0> (x)
        stacked = ConcatFromSequence <axis = -1, new_axis = 1> (s)
        joined = ConcatFromSequence <axis = 0> (s)
    }"""
    model = agree(text, (floats(3, 1),), (floats(3, 5),), **ROWS)
    with pytest.raises(tk.InputError, match="must not be empty"):
        model(floats(3, 0))


def test_a_loop_fills_a_sequence_up_to_its_capacity():
    text = """(int64 n, float16[4] x) => (seq(float16[4]) s) {
        empty = SequenceEmpty <dtype = 10> ()
        s, last = Loop(n, "", empty, x) <body = g(int64 i, bool c, seq(float16[4]) t, float16[4] u)
            => (d, seq(float16[4]) longer, v) {
            d = Identity(c)
            v = Add(u, u)
            longer = SequenceInsert(t, v)
        }>
    }"""
    x = floats(4).astype(np.float16)
    model = agree(text, *[(count(n), x) for n in (0, 1, 6)], max_sequence=6, oracle=tk.evaluate)
    with pytest.raises(tk.InputError, match="at most 6; raise --max-sequence"):
        model(7, x)


def test_mapping_over_a_sequence():
    text = """(seq(float[n, 3]) s, float[3, 2] w) => (seq(float[n, 2]) y, seq(int64[2]) z) {
        y, z = SequenceMap(s, w) <body = g(float[n, 3] x, float[3, 2] v) => (p, q) {
            p = MatMul(x, v)
            q = Shape(x)
        }>
    }"""
    agree(text, (RAGGED, floats(3, 2)), ([], floats(3, 2)), oracle=tk.evaluate, **ROWS)


def test_optionals(tmp_path):
    text = """(optional(float[n, 3]) x, bool c)
        => (optional(float[n, 3]) same, float[k, 3] y, optional(seq(float[k, 3])) s)
        <float[1, 3] default = {1, 2, 3}> {
        same = Identity(x)
        has = OptionalHasElement(x)
        y = If(has) <
            then_branch = g() => (t) { t = OptionalGetElement(x) },
            else_branch = g() => (f) { f = Identity(default) }
        >
        s = If(c) <
            then_branch = g() => (a) { pair = SequenceConstruct(y, default)  a = Optional(pair) },
            else_branch = g() => (b) { b = Optional() }
        >
    }"""
    calls = [(x, c) for x in (None, floats(4, 3)) for c in (YES, NO)]
    model = agree(text, *calls, oracle=tk.evaluate, **ROWS)
    inputs = {"x": None, "c": NO}
    run_testbench(model, inputs, tk.evaluate(parsed(text), inputs), tmp_path)


def test_an_absent_optional_has_no_element():
    model = tk.compile(parsed("(optional(float[2]) x) => (y) { y = OptionalGetElement(x) }"))
    with pytest.raises(tk.InputError, match="must be present"):
        model(None)


def test_a_sequence_is_no_tensor():
    with pytest.raises(tk.ModelError, match="cannot be a sequence"):
        tk.compile(parsed("(seq(float[2]) x) => (y) { y = Relu(x) }"))
