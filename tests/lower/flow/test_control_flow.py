import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints
from texts import NO, YES, agree, count, parsed


def test_branches_capture_values_and_nest():
    text = """(bool a, bool b, float[3, 20] x) => (float[3, 20] y, float[3, 20] same) {
        e = Exp(x)
        r, same = If(a) <
            then_branch = g() => (t, s) {
                t = If(b) <
                    then_branch = g() => (u) { u = Add(e, x) },
                    else_branch = g() => (v) { v = Softmax(e) }
                >
                s = Identity(x)
            },
            else_branch = g() => (f, z) { f = Neg(x)  z = Identity(x) }
        >
        y = Mul(r, e)
    }"""
    agree(text, *[(a, b, floats(3, 20)) for a in (YES, NO) for b in (YES, NO)])


def test_branches_of_different_sizes():
    text = """(bool c, float[n, 3] x) => (float[m, 3] y) {
        r = If(c) <
            then_branch = g() => (t) { t = Concat <axis = 0> (x, x) },
            else_branch = g() => (f) { f = ReduceMax <axes = [0]> (x) }
        >
        y = Softmax <axis = 0> (r)
    }"""
    calls = [(c, floats(n, 3)) for c in (YES, NO) for n in (1, 4, 9)]
    agree(text, *calls, dims={"n": (1, 9)}, opset=13)


def test_a_shape_that_a_branch_chooses_needs_no_bound():
    text = """(bool c) => (float[a, b] y) {
        shape = If(c) <
            then_branch = g() => (t) { t = Constant <value_ints = [2, 3]> () },
            else_branch = g() => (f) { f = Constant <value_ints = [4, 1]> () }
        >
        y = ConstantOfShape(shape)
    }"""
    agree(text, (YES,), (NO,))


INVALID_ELSE = """(bool c, float[2, 3] x) => (float[2, 3] y) {
    y = If(c) <
        then_branch = g() => (t) { t = Relu(x) },
        else_branch = g() => (f) { f = %s }
    >
}"""


@pytest.mark.parametrize("dead", ["MatMul(x, x)", "made.up.Unknown(x)"])
def test_a_dead_branch_need_not_be_valid(dead):
    x = floats(2, 3)
    model = tk.compile(parsed(INVALID_ELSE % dead), consts={"c": True})
    np.testing.assert_array_equal(model(x), np.maximum(x, 0))


def test_an_invalid_branch_fails_only_when_it_is_taken():
    x, model = floats(2, 3), tk.compile(parsed(INVALID_ELSE % "MatMul(x, x)"))
    np.testing.assert_array_equal(model(YES, x), np.maximum(x, 0))
    with pytest.raises(tk.InputError, match="MatMul"):
        model(NO, x)


def test_branches_of_two_ranks_ask_for_a_constant():
    with pytest.raises(tk.UnsupportedError, match="--const"):
        tk.compile(parsed(INVALID_ELSE % "ReduceMax <keepdims = 0> (x)"))


def test_operators_in_a_dead_branch_are_not_listed_as_missing():
    text = """(bool c, float[2] x) => (float[2] y) {
        a = made.up.First(x)
        y = If(c) <
            then_branch = g() => (t) { t = made.up.Live(a) },
            else_branch = g() => (f) { f = made.up.Dead(a) }
        >
    }"""
    with pytest.raises(tk.UnsupportedError, match=r"(?s)First.*Live") as raised:
        tk.compile(parsed(text), consts={"c": True})
    assert "Dead" not in str(raised.value)


def test_carried_values_change_all_at_once():
    text = """(int64 n, float[5, 5] a, float[5, 5] b) => (float[5, 5] p, float[5, 5] q) {
        p, q = Loop(n, "", a, b) <body = g(int64 i, bool c, float[5, 5] u, float[5, 5] v)
            => (d, swapped, mixed) {
            d = Identity(c)
            swapped = Transpose(v)
            product = MatMul(u, a)
            mixed = Tanh(product)
        }>
    }"""
    agree(text, *[(count(n), floats(5, 5), floats(5, 5, seed=1)) for n in (-1, 0, 1, 2, 7)])


DOUBLING = """(bool go, float[2] x) => (float[2] y, float[k, 2] all) {
    limit = Constant <value_float = 100.0> ()
    y, all = Loop("", go, x) <body = g(int64 i, bool c, float[2] u) => (d, v, float[2] row) {
        v = Add(u, u)
        top = ReduceMax <keepdims = 0> (v)
        d = Less(top, limit)
        row = Identity(u)
    }>
}"""


def test_a_loop_that_the_data_ends():
    calls = [(go, np.float32([x, 0])) for go in (YES, NO) for x in (1, 30, 200)]
    model = agree(DOUBLING, *calls, max_size=7)
    with pytest.raises(tk.InputError, match="at most 7 times; raise --max-size"):
        model(YES, np.float32([0.5, 0]))
    with pytest.raises(tk.ModelError, match="--max-size"):
        tk.compile(parsed(DOUBLING))


GROWING = """(float[1, 3] x, float[t] clock, int64 asked) => (float[k, 3] y) {
    length = Size(clock)
    y = Loop(%s, "", x) <body = g(int64 i, bool c, float[m, 3] u) => (d, v) {
        d = Identity(c)
        mean = ReduceMean <axes = [0]> (u)
        new = Cos(%s)
        v = Concat <axis = 0> (u, new)
    }>
}"""


def growing_calls(*lengths):
    return [(floats(1, 3), floats(n), count(n)) for n in lengths]


def test_steady_growth_is_bounded_by_the_trip_count_and_copies_nothing():
    calls = growing_calls(0, 1, 500)
    model = agree(GROWING % ("length", "mean"), *calls, dims={"t": (0, 500)}, opset=13)
    assert model.arena_bytes < 1.1 * 501 * 3 * 4


@pytest.mark.parametrize(("new", "most"), [("mean", 15), ("u", 4)])
def test_other_growth_is_bounded_by_max_size(new, most):
    options = {"dims": {"t": (0, 20)}, "max_size": 16, "opset": 13}
    model = agree(GROWING % ("asked", new), *growing_calls(0, 2, most), **options)
    with pytest.raises(tk.InputError, match="at most 16; raise --max-size"):
        model(*growing_calls(most + 1)[0])


def test_a_carried_value_may_shrink():
    text = """(int64 n, float[9] x) => (float[k] y) <int64[1] one = {1}, int64[1] end = {99}> {
        y = Loop(n, "", x) <body = g(int64 i, bool c, float[m] u) => (d, v) {
            d = Identity(c)
            rest = Slice(u, one, end)
            v = Neg(rest)
        }>
    }"""
    agree(text, *[(count(n), floats(9)) for n in (0, 3, 9, 12)])


def test_loops_nest_with_branches_and_use_their_counters():
    text = """(float[4, 6] x) => (float[6] y, float[4, 6] all) <int64 four = {4}, int64 two = {2}> {
        start = ReduceMax <axes = [0], keepdims = 0> (x)
        y, all = Loop(four, "", start) <body = g(int64 i, bool c, float[6] u) => (d, v, row) {
            d = Identity(c)
            v = Loop(i, "", u) <body = g(int64 j, bool e, float[6] w) => (f, z) {
                f = Identity(e)
                picked = Gather(x, j)
                early = Less(j, two)
                z = If(early) <
                    then_branch = g() => (s) { s = Add(w, picked) },
                    else_branch = g() => (p) { p = Mul(w, picked) }
                >
            }>
            row = Softmax(v)
        }>
    }"""
    agree(text, (floats(4, 6),), opset=13)


def test_stacked_rows_must_keep_their_shape():
    text = """(int64 n, float[5] x) => (float[a, b] y) <int64[1] zero = {0}, int64[1] end = {9}> {
        y = Loop(n, "") <body = g(int64 i, bool c) => (d, row) {
            d = Identity(c)
            start = Unsqueeze(i, zero)
            row = Slice(x, start, end)
        }>
    }"""
    model = agree(text, (count(1), floats(5)), max_size=4)
    with pytest.raises(tk.InputError, match="one shape in all iterations"):
        model(count(2), floats(5))


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [1],",
        "scan_input_axes = [0, -2], scan_output_axes = [-1],",
    ],
)
def test_scan(attributes):
    text = f"""(float[20] h, float[t, 20] x, float[t, 20] z, float[20, 20] w) => (last, all) {{
        last, all = Scan(h, x, z) <{attributes} num_scan_inputs = 2,
            body = g(float[20] u, float[20] a, float[20] b) => (v, row) {{
            product = MatMul(u, w)
            sum = Add(product, a)
            v = Tanh(sum)
            row = Mul(v, b)
        }}>
    }}"""
    calls = [(floats(20), floats(t, 20), floats(t, 20, seed=1), floats(20, 20) / 4) for t in (1, 6)]
    agree(text, *calls, dims={"t": (1, 6)})


def test_scan_with_a_batch_and_lengths():
    text = """(int64[3] lengths, float[3, 2] h, float[3, 4, 2] x) => (last, all) {
        last, all = Scan(lengths, h, x) <num_scan_inputs = 1, directions = [1],
            body = g(float[2] u, float[2] a) => (v, row) { v = Sub(a, u)  row = Neg(v) }>
    }"""
    h, x = floats(3, 2), floats(3, 4, 2)
    model = agree(text, (ints(4, 1, 3), h, x), opset=8, oracle=tk.evaluate)
    with pytest.raises(tk.InputError, match="each length"):
        model(ints(4, 5, 3), h, x)


def test_a_carried_value_that_reads_itself_across_rows():
    text = """(int64 n, float[32, 32] x) => (float[32, 32] y) {
        y = Loop(n, "", x) <body = g(int64 i, bool c, float[32, 32] u) => (d, v) {
            d = Identity(c)
            top = ReduceMax <axes = [1]> (u)
            turned = Transpose(u)
            v = Sub(turned, top)
        }>
    }"""
    agree(text, (count(3), floats(32, 32)), opset=13)


@pytest.mark.parametrize("read", ["v", "u"])
def test_scattering_into_a_carried_value(read):
    text = f"""(float[50, 4] x) => (y, sums) <int64 n = {{50}}, int64[2] pair = {{1, 1}}> {{
        y, sums = Loop(n, "", x) <body = g(int64 i, bool c, float[50, 4] u) => (d, v, sum) {{
            d = Identity(c)
            place = Reshape(i, pair)
            row = GatherND(x, place)
            new = Exp(row)
            v = ScatterND(u, place, new)
            sum = ReduceSum <keepdims = 0> ({read})
        }}>
    }}"""
    agree(text, (floats(50, 4),))


def test_a_squeeze_whose_rank_varies_runs_at_every_size():
    text = """(float[b, n, 4] x) => (float[b, n, 4] y) {
        squeezed = Squeeze(x)
        shares = Softmax(squeezed)
        shape = Shape(x)
        y = Reshape(shares, shape)
    }"""
    calls = [(floats(b, n, 4),) for b in (1, 2) for n in (1, 3)]
    agree(text, *calls, dims={"b": (1, 2), "n": (1, 3)})
    compiled = tk.compile(parsed(text), dims={"b": (1, 2), "n": (1, 3)})
    assert [dim.name for dim in compiled.manifest.dims] == ["b", "n"]


def test_a_squeeze_that_changes_the_rank_of_an_output_fails_only_at_size_1():
    text = "(float[n, 4] x) => (float[n, 4] y) { y = Squeeze(x) }"
    model = tk.compile(parsed(text), dims={"n": (1, 3)})
    np.testing.assert_array_equal(model(floats(3, 4)), floats(3, 4))
    with pytest.raises(tk.InputError, match="must not be 1"):
        model(floats(1, 4))


def test_branches_of_two_ranks_that_meet_again():
    text = """(bool c, float[2, 3] x) => (float[2, 3] y) {
        r = If(c) <
            then_branch = g() => (t) { t = Relu(x) },
            else_branch = g() => (f) { f = ReduceMax <keepdims = 0> (x) }
        >
        y = Add(r, x)
    }"""
    agree(text, (YES, floats(2, 3)), (NO, floats(2, 3)))
