import itertools

import numpy as np
import pytest

from rewrite.oracle import build, operators, parse, rewritten
from tensorkiln.errors import ModelError
from tensorkiln.importers import load_model
from tensorkiln.rewrite import Pattern, rewrite, to_proto

softsign = Pattern(
    "my_softsign",
    match=lambda op, x: op.Div(x, op.Add(op.Abs(x), 1.0)),
    replace=lambda op, x: op.Softsign(x),
    when=lambda x: x.constant is None,
)


def expanded(op, x, one=1.0):
    return x / (one + op.Abs(x))


def fired(model, pattern):
    return rewritten(model, patterns=[pattern])[1].counts[pattern.name]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_users_pattern_serves_each_precision(dtype):
    model = build(lambda op: expanded(op, op.input("n", 3)), dtype=dtype)
    assert operators(rewritten(model, patterns=[softsign])[0]) == {"Softsign": 1}


@pytest.mark.parametrize("one", [1.0000001, [1.0, 1.0, 2.0], np.ones((4, 1, 1)), [[[1.0]]]])
def test_another_constant_does_not_match(one):
    assert not fired(build(lambda op: expanded(op, op.input(2, 3), one)), softsign)


def test_after_an_unknown_operator():
    model = load_model(
        build(lambda op: expanded(op, op.Relu(op.Odd(op.input(3), domain="my")), op.constant(1.0)))
    )
    assert rewrite(model, [softsign]).operators_after == {"Odd": 1, "Relu": 1, "Softsign": 1}


def test_a_variable_is_one_value():
    assert not fired(build(lambda op: op.input(3) / (op.Abs(op.input(3)) + 1)), softsign)


def test_bindings_belong_to_one_match():
    model = build(lambda op: expanded(op, expanded(op, op.input(3))) + expanded(op, op.input(3)))
    assert fired(model, softsign) == 3


@pytest.mark.parametrize("is_output", [True, False])
def test_an_inner_value_that_is_needed_stays(is_output):
    def graph(op):
        x = op.input(3)
        magnitude = op.Abs(x)
        return x / (magnitude + 1), magnitude if is_output else op.Sqrt(magnitude)

    assert not fired(build(graph), softsign)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("leftwards", [True, False])
def test_any_order_and_grouping_of_a_product(order, leftwards):
    def graph(op):
        x = op.input(2, 4)
        factors = [x, op.constant(0.5), op.Erf(x / 2**0.5) + 1]
        a, b, c = (factors[index] for index in order)
        return (a * b) * c if leftwards else a * (b * c)

    assert operators(rewritten(build(graph))[0]) == {"Gelu": 1}


def test_integer_division_is_not_regrouped():
    cancel = Pattern("cancel", lambda op, x, y: x * y / y, lambda op, x: x)
    model = build(lambda op: op.input(9, dtype=np.int32) / 2 * 2)
    assert not fired(model, cancel)


@pytest.mark.parametrize(("alpha", "count"), [(None, 1), (1.0, 1), (2.0, 0)])
def test_an_attribute_that_is_not_named_must_be_the_default(alpha, count):
    celu = Pattern("celu", lambda op, x: op.Celu(x), lambda op, x: op.Elu(x))
    assert fired(build(lambda op: op.Celu(op.input(9), alpha=alpha)), celu) == count


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_attributes_that_became_inputs(opset):
    norm = Pattern(
        "norm",
        lambda op, x, axes: op.ReduceSum(op.Abs(x), axes=axes),
        lambda op, x, axes: op.ReduceL1(x, axes=axes),
    )
    assert fired(build(lambda op: op.ReduceSum(op.Abs(op.input(2, 3)), axes=[1]), opset), norm)


def test_several_outputs():
    both = Pattern(
        "both",
        lambda op, x: (op.ReduceMax(x), op.ReduceMax(-x)),
        lambda op, x: (-op.ReduceMin(-x), -op.ReduceMin(x)),
    )

    def graph(op):
        x = op.input(5)
        return op.Exp(op.ReduceMax(-x)), op.ReduceMax(x)

    result, _ = rewritten(build(graph), patterns=[both])
    assert (operators(result)["ReduceMax"], operators(result)["ReduceMin"]) == (0, 2)


def test_several_outputs_never_make_a_cycle():
    both = Pattern(
        "both", lambda op, x, y: (op.Sin(x), x - y), lambda op, x, y: (op.Sin(x + 0 * y), x + -y)
    )
    assert not fired(build(lambda op: (x := op.input(5)) - op.Exp(op.Sin(x))), both)


def test_inside_subgraphs():
    model = parse("""g (float[3] x, int64 n) => (float[3] y) <float one = {1}> {
        y = Loop(n, "", x) <body = body (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
            d = Identity(c)   a = Abs(v)   b = Add(a, one)   w = Div(v, b)
        }>
    }""")
    feeds = {"x": np.float32([1, -2, 3]), "n": np.array(2)}
    assert rewritten(model, feeds, patterns=[softsign])[1].counts["my_softsign"] == 1


@pytest.mark.parametrize(
    "replace",
    [lambda op, x: op.Cast(x, to=7), lambda op, x: op.Unsqueeze(x, axes=[0]), lambda op, y: y],
)
def test_the_type_and_the_shape_never_change(replace):
    wrong = Pattern("wrong", lambda op, x, y: x - op.Relu(y), replace)
    assert not fired(build(lambda op: op.input("n") - op.Relu(op.input("m"))), wrong)


def test_operators_of_other_domains():
    text = "g (float[3] x) => (float[3] y) { t = my.Abs(x)  y = Neg(t) }"
    model = load_model(parse(text, domains=', "my": 1'))
    standard = Pattern("standard", lambda op, x: -op.Abs(x), lambda op, x: op.Relu(x))
    own = Pattern(
        "own",
        lambda op, x: -op.Abs(x, domain="my"),
        lambda op, x: op.NegAbs(x, domain="other", gain=2.0),
    )
    assert rewrite(model, [standard, own]).counts == {"own": 1}
    assert {entry.domain for entry in to_proto(model).opset_import} == {"", "my", "other"}


def test_mistakes_in_a_pattern_are_named():
    with pytest.raises(ModelError, match="asks for 'z'"):
        Pattern("typo", lambda op, x: op.Abs(x), lambda op, z: z)
    with pytest.raises(ModelError, match="must return an operator"):
        Pattern("empty", lambda op, x: x, lambda op, x: x)
    broken = Pattern("broken", lambda op, x: op.Abs(x), lambda op, x: op.Absolute(x))
    with pytest.raises(ModelError, match=r"'broken' failed at Abs node .* no operator Absolute"):
        rewrite(load_model(build(lambda op: op.Abs(op.input(3)))), [broken])
