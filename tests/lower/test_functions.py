import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorkiln as tk
from harness import assert_same, check, floats, ints, model_of, node, onnx_runtime
from tensorkiln import lower
from tensorkiln.lower import ops


@pytest.fixture
def without(monkeypatch):
    """Takes an operator's definition away, so that the test holds whichever ones have one."""
    return lambda name: monkeypatch.delitem(ops.registry._table, ("", name), raising=False)


@pytest.mark.parametrize(
    ("op", "attributes", "opset"),
    [
        ("HardSwish", {}, 14),
        ("LeakyRelu", {}, 16),
        ("LeakyRelu", {"alpha": 0.3}, 21),
        ("Shrink", {"bias": 0.2}, 9),
        ("Celu", {"alpha": 2.0}, 12),
        ("Softmax", {"axis": 0}, 13),
        ("LogSoftmax", {}, 18),
    ],
)
def test_an_operator_is_inlined_from_its_body(without, op, attributes, opset):
    without(op)
    check([node(op, "x", **attributes)], {"x": floats(3, 5)}, opset=opset)
    assert op in [name for _, name, _ in lower.inlined_operators()]


def test_a_body_may_lack_optional_inputs_and_outputs(without):
    without("LayerNormalization")
    without("Clip")
    nodes = [node("LayerNormalization", "x scale", "n"), node("Clip", "n _ top")]
    check(nodes, {"x": floats(3, 5)}, {"scale": floats(5), "top": np.float32(0.5)})


def test_a_node_of_constants_needs_no_definition(without):
    without("Det")
    check([node("Det", "m", "d"), node("Add", "x d")], {"x": floats(3)}, {"m": floats(2, 2)})


def test_all_unsupported_operators_are_named_at_once():
    nodes = [
        node("First", "x", "a", domain="made.up"),
        node("Relu", "a", "b"),
        node("Second", "b", domain="made.up"),
    ]
    with pytest.raises(tk.UnsupportedError, match=r"(?s)made.up.First.*made.up.Second"):
        tk.compile(model_of(nodes, {"x": floats(3)}))


@pytest.mark.parametrize(
    "attribute",
    [
        {"value_float": 1.5},
        {"value_floats": [1.0, 2.0, 3.0]},
        {"value_int": 2},
        {"value_ints": [1, 2, 3]},
        {"value": numpy_helper.from_array(floats(3))},
    ],
)
def test_constants(attribute):
    nodes = [
        node("Constant", "", "c", **attribute),
        node("Cast", "c", "f", to=1),
        node("Add", "x f"),
    ]
    check(nodes, {"x": floats(3)})


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])])
def test_sparse_constants(indices):
    parts = map(numpy_helper.from_array, (np.float32([7, 9]), indices))
    nodes = [node("Constant", "", "c", sparse_value=helper.make_sparse_tensor(*parts, [2, 3]))]
    x = floats(2, 3)
    model = tk.compile(model_of([*nodes, node("Add", "x c")], {"x": x}))
    np.testing.assert_array_equal(model(x), x + np.float32([[0, 7, 0], [0, 0, 9]]))


@pytest.mark.parametrize(("outer", "inner"), [(18, 16), (16, 19), (18, 11), (11, 18)])
def test_a_local_function_keeps_the_meaning_of_its_own_opset(outer, inner):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {outer}, "mine": 1]>
        g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ t = mine.f(x)  y = Softmax <axis = 1> (t) }}
        <domain: "mine", opset_import: ["": {inner}]>
        f (a) => (b) {{ r = Relu(a)  b = Softmax <axis = 1> (r) }}
    """)

    def softmax(x, opset):
        return np.exp(x) / np.exp(x).sum(1 if opset >= 13 else (1, 2), keepdims=True)

    x = floats(2, 3, 4)
    want = {"y": softmax(softmax(np.maximum(x, 0), inner), outer)}
    assert_same(tk.compile(model).run({"x": x}), want)
    assert_same(onnx_runtime(tk.optimize(model), {"x": x}), want)
