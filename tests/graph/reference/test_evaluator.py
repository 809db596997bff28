"""The evaluator's own promises: defined arithmetic, scopes, memory, errors and the hook."""

import weakref

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graph.reference.single_node import Draw, assert_agrees, run_node
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.graph.reference import (
    evaluate,
    evaluate_node,
    register,
    registry,
    supports,
)

pytestmark = pytest.mark.filterwarnings("error")

HEADER = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
X = np.float32([1, -2])
CHAIN = "g (float[2] x) => (float[2] y) { inner = Relu(x)  y = Neg(inner) }"


def proto(text):
    return onnx.parser.parse_model(HEADER + text)


def model(text):
    return ir.from_proto(proto(text))


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))


def test_integer_division_truncates_and_never_traps():
    a, b = np.int32([7, -7, 5, -(2**31)]), np.int32([-2, 2, 0, -1])
    assert run_node("Div", 14, [a, b])[0].tolist() == [-3, -3, 0, -(2**31)]
    assert run_node("Mod", 13, [a, b])[0].tolist() == [-1, 1, 0, 0]
    assert run_node("Mod", 13, [a, b], fmod=1)[0].tolist() == [1, -1, 0, 0]
    assert run_node("Pow", 15, [np.int32([2, -1, 0]), np.int32([-1, -3, -1])])[0].tolist() == [
        0,
        -1,
        0,
    ]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_casts_to_integers_truncate_and_saturate(dtype):
    x, info = np.float32([np.nan, np.inf, -np.inf, 1e30, 2.9, -0.9]), np.iinfo(dtype)
    (y,) = run_node("Cast", 21, [x], to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    assert y.tolist() == [0, info.max, info.min, info.max, 2, 0]


def test_resize_sees_a_tie_that_float32_misses():
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    (y,) = run_node("Resize", 19, [np.arange(7, dtype=np.float32), None, None, [4]], **options)
    assert y.tolist() == [0, 2, 4, 5]


def test_group_normalization_18_scales_each_group():
    x, scale, bias = Draw(0).floats(1, 4, 3), np.float32([2, 3]), np.float32([0, 1])
    want = run_node("GroupNormalization", 21, [x, scale.repeat(2), bias.repeat(2)], num_groups=2)
    np.testing.assert_equal(
        run_node("GroupNormalization", 18, [x, scale, bias], num_groups=2), want
    )


def test_random_operators_follow_their_distributions():
    (classes,) = run_node(
        "Multinomial", 7, [np.log(np.float32([[1, 3]]))], sample_size=4000, seed=1.0
    )
    (coins,) = run_node("Bernoulli", 15, [np.full(4000, 0.75, np.float32)], seed=1.0)
    assert classes.dtype == np.int32
    assert (classes.mean(), coins.mean()) == pytest.approx((0.75, 0.75), abs=0.03)


def test_string_normalizer_drops_whole_elements_and_keeps_accents():
    words = np.array(["The", "the café", ""], object)
    (y,) = run_node("StringNormalizer", 10, [words], stopwords=["the"], case_change_action="UPPER")
    assert y.tolist() == ["THE CAFÉ", ""]


NESTED = """g (float[2] x, int64 n) => (float[2] y, float[?, 2] trail) {
    step = Neg(x)
    y, trail = Loop(n, "", x) <body = body (int64 i, bool go, float[2] v)
            => (bool on, float[2] w, float[2] seen) {
        on = Identity(go)
        one = Constant <value_int = 1> ()
        late = Greater(i, one)
        w = If(late) <then_branch = a () => (float[2] sum) { sum = Add(v, step) },
                      else_branch = b () => (float[2] product) { product = Mul(v, x) }>
        seen = Identity(w)
    }>
}"""


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_nested_bodies_see_captured_values(trips):
    assert_agrees(proto(NESTED), {"x": X, "n": np.array(trips)})


def test_keep_gives_inner_values_after_the_outputs():
    results = evaluate(model(NESTED), {"x": X, "n": 1}, keep=["step", "x", "product", "sum"])
    assert list(results) == ["y", "trail", "step", "x", "product", "sum"]
    assert (results["step"].tolist(), results["product"].tolist()) == ([-1, 2], [1, 4])
    assert results["sum"] is None
    assert not np.shares_memory(results["x"], X)
    with pytest.raises(InputError, match="Did you mean 'inner'"):
        evaluate(model(CHAIN), {"x": X}, keep=["iner"])


def test_scan_with_axes_and_directions():
    text = """g (float[2] s, float[2, 3] x) => (float[2] t, float[2, 3] y) {
        t, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1],
            scan_input_directions = [1], scan_output_directions = [1],
            body = b (float[2] a, float[2] e) => (float[2] c, float[2] d) {
                c = Add(a, e)  d = Neg(c) }>
    }"""
    assert_agrees(proto(text), {"s": X, "x": Draw(0).floats(2, 3)})


def test_local_functions_take_attributes_and_defaults():
    text = """g (float[2] x) => (float[2] y) { a = own.Leak <slope = 0.5> (x)  y = own.Leak(a) }
    <domain: "own", opset_import: ["": 21]>
    Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"""
    assert evaluate(model(text), {"x": X})["y"].tolist() == [1, -0.25]


def test_external_weights_are_read_in_place(tmp_path):
    stored = proto("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    stored.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(stored, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    loaded = ir.load(tmp_path / "m.onnx")
    assert isinstance(loaded.graph.initializers["w"].const_value, ir.ExternalTensor)
    assert evaluate(loaded, {"x": X})["y"].tolist() == [11, 18]


def test_a_value_is_freed_after_its_last_use(own_registry):
    made, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in made))
        y = x + 1
        made.append(weakref.ref(y))
        return y

    register("own", "Step", step)
    text = """g (float[2] x) => (float[2] y) {
        a = own.Step(x)  b = own.Step(a)  c = own.Step(b)  y = own.Step(c)
    }"""
    evaluate(model(text), {"x": X})
    assert alive == [0, 1, 1, 1]


def test_a_registered_function_takes_attributes_as_keywords(own_registry):
    custom = model("g (float[2] x) => (float[2] y, float z) { y, z = own.Scale <by = 3.0> (x) }")
    assert not supports(custom.graph[0], custom.opset_imports)
    register("own", "Scale", lambda x, *, by: (x * by, x.sum()))
    assert supports(custom.graph[0], custom.opset_imports)
    assert [y.tolist() for y in evaluate(custom, {"x": X}).values()] == [[3, -6], -1]


def test_evaluate_node_gives_arrays_and_shares_weights():
    (total,) = evaluate_node(
        ir.node("ReduceSumSquare", [ir.val("x")], {"keepdims": 0}), {"": 13}, [np.int32([1, 2])]
    )
    assert (type(total), total.dtype, total.item()) == (np.ndarray, np.int32, 5)
    for op_type in ("Identity", "Transpose", "Flatten"):
        assert np.shares_memory(evaluate_node(ir.node(op_type, [ir.val("x")]), {"": 21}, [X])[0], X)


def test_all_unknown_operators_are_listed_at_once():
    text = NESTED.replace("Neg", "own.First").replace("Mul", "Second")
    with pytest.raises(
        UnsupportedError, match=r"own.First \(node 'step'\), Second \(node 'product'\)"
    ):
        evaluate(model(text), {})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "no value was given for 'x'"),
        ({"x": X, "z": X}, "no input named 'z'"),
        ({"x": X.astype(float)}, "must be float32, not float64"),
        ({"x": X[:1]}, r"shape \[2\], not \[1\]"),
        ({"x": None}, "must be an array"),
        ([X], "a dict from name to array"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(InputError, match=message):
        evaluate(model(CHAIN), inputs)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("Gather", [X, [2]]),
        ("GatherElements", [X, [-3]]),
        ("GatherND", [X, [[2]]]),
        ("ScatterND", [X, [[2]], X[:1]]),
        ("NegativeLogLikelihoodLoss", [X[None], [2]]),
    ],
)
def test_an_index_out_of_range_names_the_node(op_type, inputs):
    with pytest.raises(InputError, match=f"{op_type} node 'subject' .* out of"):
        run_node(op_type, 21, inputs)


def test_shapes_that_do_not_fit_name_the_node():
    with pytest.raises(ModelError, match=r"Add node 'subject' .*float32\[2\], float32\[3\]"):
        run_node("Add", 21, [X, np.zeros(3, np.float32)])
