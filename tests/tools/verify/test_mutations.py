"""Small faults, put into the compiler through plugins. `verify` must fail on each."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from harness import floats

PREAMBLE = """
import tensorkiln as tk
from tensorkiln import te

def fault(name, formula):
    @tk.operator("", name, since=21)
    def wrong(*x):
        return te.compute(x[0].shape, lambda i, j: formula(*x, i, j))

def total(size, term):
    k = te.reduce_axis(size)
    return te.sum(term(k), axis=k)

def half(x):
    return te.cast(te.cast(x, "float16"), "float32")

def product(terms, operand=lambda x: x):
    @tk.operator("", "MatMul", since=21)
    def matmul(a, b):
        return te.compute(
            (a.shape[0], b.shape[1]),
            lambda i, j: total(terms, lambda k: operand(a[i, k]) * b[k, j]),
        )

def codes(x, low=-128.0, high=127.0, kind="int8"):
    return te.cast(te.clamp(x, low, high), kind)

def pattern(match, replace):
    global wrong
    wrong = tk.Pattern("wrong", match, replace)
"""


def graph(body, x="float[5,37]", y="float[5,37]", options="", **constants):
    inputs, outputs = (
        ports if " " in ports else f"{ports} {n}" for ports, n in ((x, "x"), (y, "y"))
    )
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), n) for n, x in constants.items()
    )
    return model, options


def masked(body, value):
    return graph(f"n = Neg(x) {body}", m=np.arange(37) > 9, f=np.float32(value))


def quantized(body, dtype=np.int8, scale=0.03, **more):
    text = f"q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {body}"
    return graph(text, s=np.float32(scale), z=np.array(1, dtype), **more)


def stateful(body, **constants):
    ports = {"x": "float[1,8] x, float[1,8] h", "y": "float[1,8] y, float[1,8] next"}
    return graph(body, **ports, options="--state next=h", **constants)


MODELS = {
    **{op: graph(f"y = {op}(x)") for op in ("Neg", "Tanh", "Relu", "Erf", "Exp", "Softmax")},
    "product": graph("y = MatMul(x, w)", w=floats(37, 37)),
    "norm": graph("y = LayerNormalization(x, g)", g=np.ones(37, "f")),
    "chain": graph("a = Sin(x) b = Cos(a) y = Add(b, c)", c=floats(37) / 500),
    "double": graph("y = Sin(x)", "double[5,37]", "double[5,37]"),
    "half": graph("y = Neg(x)", "float16[5,37]", "float16[5,37]"),
    "divide": graph("y = Div(x, c)", "int16[5,37]", "int16[5,37]", c=np.int16([7])),
    "less": graph("y = Less(x, c)", "int32[5,37]", "bool[5,37]", c=np.int32([2])),
    "rows": graph("y = Neg(x)", "float[n,4]", "float[n,4]", "--dim n=1..100"),
    "both": graph("y = Neg(x)", "float[n,m]", "float[n,m]", "--dim n=1..50 --dim m=1..50"),
    "mask": masked("y = Where(m, f, n)", -1e9),
    "lowest": masked("y = Where(m, f, n)", np.finfo("f").min),
    "added": graph("n = Neg(x) y = Add(n, f)", f=np.float32(-1e4) * (np.arange(37) > 9)),
    "outlier": graph("n = Neg(x) y = Mul(n, f)", f=np.where(np.arange(37), 1, 1e5).astype("f")),
    "codes": graph("y = QuantizeLinear(x, s, z)", y="int8[5,37]", s=np.float32(0.01), z=np.int8(3)),
    "after": quantized("y = Neg(d)"),
    "nibbles": quantized("y = Neg(d)", ml_dtypes.int4, 0.5),
    "between": quantized(
        "n = Neg(d) r = QuantizeLinear(n, t, z) e = DequantizeLinear(r, t, z) y = MatMul(e, w)",
        t=np.float32(0.0173),
        w=floats(37, 37),
    ),
    "saturated": quantized(
        "n = Neg(d) r = QuantizeLinear(n, s, z) e = DequantizeLinear(r, s, z) y = Max(e, top)",
        top=np.float32(5),
    ),
    "sum": stateful("n = Neg(h) next = Sub(x, n) y = Identity(x)"),
    "count": stateful("n = Neg(h) next = Sub(one, n) y = Add(x, h)", one=np.float32(1)),
}


def neg(formula):
    return f'fault("Neg", lambda x, i, j: {formula})'


def neg_where(condition, formula="-x[i, j] * 1.01"):
    return neg(f"te.where({condition}, {formula}, -x[i, j])")


def rows_are(count, axis=0):
    return f"te.equal(te.as_index(x.shape[{axis}]), {count})"


def quantize(formula):
    return f'fault("QuantizeLinear", lambda x, s, z, i, j: {formula})'


LAST = "te.equal(i, 4) & te.equal(j, 36)"
STEPS = "x[i, j] / s[()]"
MEAN = "m = lambda x, i: total(37, lambda k: x[i, k]) / 37\n"
NORM = (
    'fault("LayerNormalization", lambda x, g, i, j: (x[i, j] - m(x, i))'
    " / te.sqrt(total(37, lambda k: (x[i, k] - m(x, i)) * (x[i, k] - m(x, i))) / {} + {}))"
)
FAULTS = {
    "a thousandth too large": ("Tanh", 'fault("Tanh", lambda x, i, j: te.tanh(x[i, j]) * 1.001)'),
    "a leak": ("Relu", 'fault("Relu", lambda x, i, j: te.maximum(x[i, j], x[i, j] / 1000))'),
    "a rough approximation": (
        "Erf",
        'fault("Erf", lambda x, i, j: te.tanh(x[i, j] * (1.1284 + 0.1009 * x[i, j] * x[i, j])))',
    ),
    "an early saturation": (
        "Exp",
        'fault("Exp", lambda x, i, j: te.exp(te.maximum(x[i, j], -2.0)))',
    ),
    "the last element": ("Neg", neg_where(LAST)),
    "the first element is zero": ("Neg", neg_where("te.equal(i + j, 0)", "0.0")),
    "the tail reads its neighbour": ("Neg", neg("-x[i, te.minimum(j, 35)]")),
    "one NaN": ("Neg", neg_where(LAST, "float('nan')")),
    "one infinity": ("Neg", neg_where(LAST, "float('inf')")),
    "a softmax misses a term": (
        "Softmax",
        'fault("Softmax", lambda x, i, j: te.exp(x[i, j]) / total(36, lambda k: te.exp(x[i, k])))',
    ),
    "a product misses a term": ("product", "product(36)"),
    "a product in half precision": ("product", "product(37, half)"),
    "the unbiased variance": ("norm", MEAN + NORM.format(36, 1e-5)),
    "another epsilon": ("norm", MEAN + NORM.format(37, 1e-3)),
    "a fusion drops a node": (
        "chain",
        "pattern(lambda op, x: op.Cos(op.Sin(x)), lambda op, x: op.Cos(x))",
    ),
    "a small bias is lost": (
        "chain",
        "pattern(lambda op, x, c: op.Add(op.Cos(x), c), lambda op, x, c: op.Cos(x))",
    ),
    "doubles go through floats": (
        "double",
        'fault("Sin", lambda x, i, j: te.sin(x[i, j] + 1e-6))',
    ),
    "halves go through bytes": ("half", neg("-te.rint(x[i, j] * 4) / 4")),
    "division rounds down": (
        "divide",
        'fault("Div", lambda x, c, i, j: '
        'te.cast(te.floor(te.cast(x[i, j], "float32") / 7), "int16"))',
    ),
    "less or equal": ("less", 'fault("Less", lambda x, c, i, j: x[i, j] <= c[0])'),
    "only the smallest size": ("rows", neg_where(rows_are(1))),
    "only the second size": ("rows", neg_where(rows_are(2))),
    "only the largest size": ("rows", neg_where("te.equal(i, 99)")),
    "only multiples of 32": ("rows", neg_where("te.equal(te.as_index(x.shape[0]) % 32, 0)")),
    "only sizes between": (
        "rows",
        neg_where("(te.as_index(x.shape[0]) > 40) & (te.as_index(x.shape[0]) < 90)"),
    ),
    "only one long row": ("both", neg_where(f"{rows_are(1)} & {rows_are(50, axis=1)}")),
    "beside a mask": ("mask", neg("-x[i, j] * 1.001")),
    "beside the lowest float": ("lowest", neg_where("te.equal(i + j, 0)")),
    "beside an added mask": ("added", neg_where("j < 9")),
    "beside an outlier": ("outlier", neg_where("j > 0")),
    "codes are truncated": ("codes", quantize(f"codes(te.floor({STEPS}) + 3)")),
    "the zero point is one off": ("codes", quantize(f"codes(te.rint({STEPS}) + 4)")),
    "the lowest code is unused": ("codes", quantize(f"codes(te.rint({STEPS}) + 3, -127.0)")),
    "a scale is slightly off": ("codes", quantize(f"codes(te.rint({STEPS} * 1.005) + 3)")),
    "one code is far off": (
        "codes",
        quantize(f"codes(te.rint({STEPS}) + te.where({LAST}, 9.0, 3.0))"),
    ),
    "a tail after a quantizer": ("after", neg_where("te.equal(i, 4) & (j > 33)", "x[i, j]")),
    "a thousandth after a quantizer": ("after", neg("-x[i, j] * 1.001")),
    "a hundredth after four bits": ("nibbles", neg_where("j > 30")),
    "half a step between quantizers": ("between", neg("0.008 - x[i, j]")),
    "behind a saturated output": ("saturated", neg("0.1 - x[i, j]")),
    "a state leaks": ("sum", neg("-x[i, j] * 0.999")),
    "a state fails after twenty calls": ("count", neg("-te.minimum(x[i, j], 20.0)")),
}


def verdict(tensorkiln, model, *options, status):
    content, own = MODELS[model]
    onnx.save(content, "m.onnx")
    return json.loads(tensorkiln("verify m.onnx --json", own, *options, status=status).out)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(tensorkiln, own_operators, name):
    model, fault = FAULTS[name]
    Path("fault.py").write_text(PREAMBLE + fault)
    report = verdict(tensorkiln, model, "--plugin fault.py", status=1)
    assert report["against"] == "onnxruntime"
    assert any(not output["passed"] for trial in report["trials"] for output in trial["outputs"])


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_without_a_fault_the_model_passes(tensorkiln, model):
    assert verdict(tensorkiln, model, status=0)["passed"]
