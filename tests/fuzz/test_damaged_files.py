"""A short run of damaged files, and files made to do harm. `make fuzz` is the long run."""

import onnx.parser
import pytest

from fuzz import damage, specimens


@pytest.fixture(autouse=True, scope="module")
def warm():
    damage.warm_up()


@pytest.mark.parametrize("kind", specimens.KINDS, ids=lambda kind: kind.__name__)
def test_each_damaged_file_is_compiled_or_refused(kind):
    trials = [
        specimens.trial(seed, [kind.__name__]) for seed in range(8 + 2 * specimens.KINDS[kind])
    ]
    found = damage.outcomes(trials)
    assert not list(filter(damage.is_fault, found))
    assert "refused" in found


def test_faults_are_noticed(monkeypatch):
    def hang():
        while True:
            pass

    faults = {"raise": lambda: 1 / 0, "allocate": lambda: bytearray(3 << 30), "hang": hang}
    monkeypatch.setattr(damage, "SECONDS_OF_CPU", 0.3)
    monkeypatch.setattr("tensorkiln.cli.application.app", lambda words, **_: faults[words[0]]())
    found = damage.outcomes([specimens.Trial([name], {}) for name in faults])
    assert list(map(damage.is_fault, found)) == [True] * 3


def graph(body, constants="", inputs="float[4] x", functions=""):
    text = f"""
        <ir_version: 10, opset_import: ["": 21, "f": 1]>
        main ({inputs}) => (y) {f"<{constants}>" if constants else ""} {{ {body} }}
        {functions}"""
    return onnx.parser.parse_model(text).SerializeToString()


def chain(count, step, first="a0 = Identity(x)", last="y = Identity({a})", **rest):
    """In `step`, `{b}` is computed from `{a}`."""
    steps = [step.format(a=f"a{n}", b=f"a{n + 1}") for n in range(count)]
    return graph("\n".join([first, *steps, last.format(a=f"a{count}")]), **rest)


def functions(count, body):
    """In `body`, `{next}` is the function after this one."""
    heading = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    texts = [
        f"{heading} F{n} (a) => (b) {{ {body.format(next=f'f.F{n + 1}')} }}" for n in range(count)
    ]
    last = f"{heading} F{count} (a) => (b) {{ b = Neg(a) }}"
    return graph("y = f.F0(x)", functions="\n".join([*texts, last]))


def nested(count, layer, **rest):
    """In `layer`, `{inner}` computes `b{n}` from `a{n}`, and the layer `b{m}` from `a{m}`."""
    body = f"b{count} = Neg(a{count})"
    for level in reversed(range(count)):
        body = layer.format(inner=body, m=level, n=level + 1)
    return graph(f"a0 = Identity(x) {body} y = Identity(b0)", **rest)


LOOP = """b{m} = Loop(k, , a{m})
    <body = g (int64 i{n}, bool c{n}, a{n}) => (c{n}, b{n}) {{ {inner} }}>"""
BRANCH = """b{m} = If(c) <then_branch = g () => (b{n}) {{ a{n} = Abs(a{m}) {inner} }},
    else_branch = g () => (e{n}) {{ e{n} = Exp(a{m}) }}>"""
SUMMED = "s = ReduceSum({a}) y = Add(x, s)"
ONE = "float[1, 1, 1, 1] w = {1}"
IMAGE = "float[1, 1, 4, 4] x"
HUGE = "int64[1] n = {2000000000}"

HARMFUL = {
    "functions that double": functions(20, "t = {next}(a) b = {next}(t)"),
    "a long chain of functions": functions(2000, "b = {next}(a)"),
    "a function that calls itself": functions(1, "b = f.F0(a)"),
    "a cycle": graph("a = Add(x, y) y = Neg(a)"),
    "an undefined value": graph("y = Add(x, nothing)"),
    "an operator from a later opset, with too many inputs": graph("y = Expm1(x, x)"),
    "a choice of one branch": graph(
        "y = If(c) <then_branch = g () => (z) { z = Neg(x) }>", inputs="float[4] x, bool c"
    ),
    "the shape of nothing": graph("y = Shape()"),
    "a body by reference": functions(1, "b = If(a) <then_branch: graph = @given>"),
    "loops at the limit": nested(6, LOOP, inputs="float[4] x, int64 k"),
    "deep loops": nested(20, LOOP, inputs="float[4] x, int64 k"),
    "branches at the limit": nested(24, BRANCH, inputs="float[4] x, bool c"),
    "a constant that doubles": chain(
        70,
        "{b} = Concat <axis = 0> ({a}, {a})",
        "a0 = Neg(w)",
        SUMMED,
        constants="float[1] w = {1}",
    ),
    "a constant that doubles to gigabytes": chain(
        31,
        "{b} = Concat <axis = 0> ({a}, {a})",
        "a0 = Neg(w)",
        SUMMED,
        constants="float[1] w = {1}",
    ),
    "a size that squares": chain(60, "{b} = Mul({a}, {a})", "a0 = Shape(x)", "y = Expand(x, {a})"),
    "a polynomial that squares": chain(
        40,
        "{b}t = Add({a}, one) {b} = Mul({b}t, {a})",
        "z = NonZero(x) a0 = Shape <start = 1> (z)",
        "y = ConstantOfShape({a})",
        constants="int64 one = {1}",
    ),
    "a formula that doubles": chain(
        30,
        "{b}t = Slice({a}, one, n) {b}u = Slice({a}, zero, back) {b} = Mul({b}t, {b}u)",
        "a0 = Range(start, end, step)",
        SUMMED,
        constants=f"{HUGE}, int64[1] one = {{1}}, int64[1] zero = {{0}}, int64[1] back = {{-1}},"
        "float start = {0}, float end = {100000}, float step = {1}",
    ),
    "views that tangle": chain(
        20,
        "{b}t = Transpose({a}) {b} = Reshape({b}t, s)",
        constants="int64[3] s = {5, 6, 7}",
        inputs="float[5, 6, 7] x",
    ),
    "a long chain": chain(400, "{b} = Sin({a})"),
    "a long chain on sizes": chain(
        400, "{b} = Sin({a})", "s = Shape(x) a0 = Cast <to = 1> (s)", inputs="float[n] x"
    ),
    "a long chain on a range": chain(
        400,
        "{b} = Sin({a})",
        "a0 = Range(start, end, step)",
        constants="float start = {0}, float end = {100000}, float step = {1}",
    ),
    "ever more axes": chain(80, "{b} = Unsqueeze({a}, zero)", constants="int64[1] zero = {0}"),
    "sizes that overflow": graph("y = Neg(x)", inputs="float[4294967296, 4294967296] x"),
    "a huge fill": chain(0, "", "a0 = ConstantOfShape(n)", SUMMED, constants=HUGE),
    "a huge tiling": chain(
        0, "", "a0 = Tile(w, n)", SUMMED, constants=f"{HUGE}, float[2] w = {{1, 2}}"
    ),
    "a huge shape": graph("s = ConstantOfShape <value = int64[1] {1}> (n) y = Reshape(x, s)", HUGE),
    "huge axes": graph("s = ConstantOfShape <value = int64[1] {0}> (n) y = ReduceSum(x, s)", HUGE),
    "a huge transform": graph("y = DFT(x, n)", "int64 n = {100000007}", "float[1, 4, 1] x"),
    "a huge window": chain(0, "", "a0 = HannWindow(n)", SUMMED, constants="int64 n = {2000000000}"),
    "huge padding around a constant": chain(
        0,
        "",
        "a0 = Conv <pads = [50000, 50000, 50000, 50000], strides = [90000, 90000]> (w, w)",
        SUMMED,
        constants=ONE,
    ),
    "a huge pool of a constant": chain(
        0,
        "",
        "a0 = MaxPool <kernel_shape = [50000, 50000], pads = [49999, 49999, 0, 0]> (w)",
        SUMMED,
        constants=ONE,
    ),
    "huge strides": graph("y = ConvTranspose <strides = [30000, 30000]> (x, w)", ONE, IMAGE),
    "a huge resize": graph(
        'y = Resize <mode = "cubic"> (x, , , s)', "int64[4] s = {1, 1, 1, 2000000000}", IMAGE
    ),
    "a huge split": graph("y = SplitToSequence(x)", inputs="float[1000000000] x"),
    "a regular expression that explodes": graph(
        'y = RegexFullMatch <pattern = "(a|b)*a(a|b){60}((c{999}){999}){999}"> (x)',
        inputs="string[1] x",
    ),
    "a wide sum": graph(f"y = Sum({', '.join(['x'] * 3000)})"),
    "a wide concatenation": graph(f"y = Concat <axis = 0> ({', '.join(['x'] * 400)})"),
    "a wide product": graph(
        f'y = Einsum <equation = "{",".join("i" * 500)}->i"> ({", ".join("x" * 500)})'
    ),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_small_file_cannot_do_harm(name):
    commands = ("compile net.onnx -o out --max-size 9", "optimize net.onnx -o out.onnx")
    trials = [specimens.Trial(each.split(), {"net.onnx": HARMFUL[name]}) for each in commands]
    assert not "\n".join(filter(damage.is_fault, damage.outcomes(trials)))
