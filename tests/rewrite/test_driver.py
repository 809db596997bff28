import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import rewriting
from rewrite.oracle import assert_close, build, operators, parse, rewritten, run, sample_inputs
from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import constant_array
from tensorkiln.importers import load_model
from tensorkiln.rewrite import Pattern, rewrite, rewrite_file, save, to_proto


def gelu(op, half=0.5):
    x = op.input("batch", 4)
    return x * (op.Erf(x / 2**0.5) + 1) * half


def scaled_convolution(op):
    return op.Conv(op.input(1, 64, 3, 3), op.weight(64, 64, 3, 3)) * op.weight(64, 1, 1)


def test_a_pattern_waits_for_its_opset():
    model = build(gelu, opset=13)
    result, report = rewritten(model, explain="gelu_erf")
    assert "Gelu" not in operators(result)
    assert "--opset 20" in report.near_matches[0].reason
    assert operators(rewritten(model, opset=20)[0]) == {"Gelu": 1}


def test_explain_names_the_node_and_the_reason():
    model = build(lambda op: gelu(op, half=0.6))
    near = rewritten(model, explain="gelu_erf")[1].near_matches[0]
    assert near.node.startswith("Mul node")
    assert "0.6" in near.reason
    assert "0.5" in near.reason


def test_choosing_and_skipping():
    model = build(lambda op: op.Identity(gelu(op)))
    assert set(rewritten(model, only=["identity"])[1].counts) == {"identity"}
    assert set(rewritten(model, skip=["identity"])[1].counts) == {"gelu_erf"}
    with pytest.raises(ModelError, match="Did you mean 'gelu_erf'"):
        rewrite(load_model(model), skip=["gelu_erff"])


def test_the_higher_priority_wins():
    low = Pattern("low", lambda op, x: op.Relu(x), lambda op, x: op.Max(x, 0))
    high = Pattern("high", lambda op, x: op.Relu(x), lambda op, x: op.Clip(x, 0), priority=1)
    model = build(lambda op: op.Relu(op.input(3)))
    assert operators(rewritten(model, patterns=[low, high])[0]) == {"Clip": 1}


@pytest.mark.parametrize("replace", [lambda op, x: op.Abs(-x), lambda op, x: op.Abs(op.Abs(x))])
def test_patterns_that_never_settle_are_stopped(replace):
    endless = Pattern("endless", lambda op, x: op.Abs(x), replace)
    _, report = rewritten(build(lambda op: op.Abs(op.input(3))), patterns=[endless])
    assert report.unsettled == ["endless"]


def test_every_prefix_of_the_rewrites_is_a_right_model():
    model = to_proto(rewriting.blocks(20))
    steps = rewritten(model)[1].steps
    for count in range(len(steps) + 1):
        _, report = rewritten(model, stop_after=count)
        assert (report.steps, report.stopped) == (steps[:count], count < len(steps))


def test_is_deterministic_settled_and_leaves_its_input_alone():
    model = to_proto(rewriting.blocks(60))
    original = model.SerializeToString()
    first, second = (rewritten(model)[0] for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
    assert model.SerializeToString() == original
    assert not rewritten(first)[1].steps


def test_the_work_is_linear_in_the_graph():
    def calls(nodes):
        model, count = rewriting.blocks(nodes), 0

        def profile(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            rewrite(model)
        finally:
            sys.setprofile(None)
        return count

    assert calls(1000) < 11 * calls(100)


def test_what_it_does_not_understand_survives():
    model = parse(
        """g (float[batch, 4] x) => (float[batch, 4] y) <float[batch, 4] b, float one = {1}> {
            a = Mul(x, one)
            b = my.Mystery <level = 3> (a)
            c = my.Mystery <level = 3> (a)
            d = Add(b, c)
            y = Identity(d)
        }""",
        opset=13,
        domains=', "my": 2',
    )
    model.doc_string, model.producer_name = "about", "someone"
    model.graph.output[0].doc_string = "the result"
    for owner in (model, model.graph, model.graph.node[1]):
        owner.metadata_props.add(key="key", value="value")
    graph = load_model(model)
    rewrite(graph, opset=23)
    result = to_proto(graph)
    onnx.checker.check_model(result, full_check=True)
    assert operators(result) == {"Mystery": 2, "Add": 1}
    assert (result.doc_string, result.producer_name) == ("about", "someone")
    assert result.graph.node[0].attribute == model.graph.node[1].attribute
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert model.graph.value_info[0] in result.graph.value_info
    for owner in (result, result.graph, result.graph.node[0]):
        assert owner.metadata_props == model.metadata_props


def test_stale_shapes_are_neither_believed_nor_kept():
    model = load_model(
        parse("""g (float[n, 6] x) => (float[2, ?] y) <float[2, 6] t, int64[2] s = {2, 6}> {
            t = Relu(x)   u = Shape(t)   v = Reshape(t, u)   w = Transpose(v)   k = Abs(w)
            m = Constant <value_ints = [2, -1]> ()   y = Reshape(k, m)
        }""")
    )
    rewrite(model)
    assert run(to_proto(model), {"x": np.ones((5, 6), np.float32)})[0].shape == (2, 15)


def test_outputs_keep_their_names_and_their_own_nodes():
    model = parse("""g (float[2] x) => (float[2] a, float[2] b, float[2] c, int64[1] d, float[2] e)
    {
        a = Identity(x)   b = Relu(x)   c = Relu(x)   d = Shape(x)   e = Identity(b)
    }""")
    assert rewritten(model)[0].graph.output == model.graph.output


def test_a_constant_condition_inlines_its_branch():
    model = parse("""g (float[2] x) => (float[2] y, float[2] z) <int64 two = {2}> {
        n = Size(x)   c = Equal(n, two)
        y, z = If(c) <
            then_branch = yes () => (float[2] t, float[2] u) <float k = {3}> {
                t = Mul(x, k)   u = Identity(x)
            },
            else_branch = no () => (float[2] t, float[2] u) { t = Neg(x)   u = Abs(x) }>
    }""")
    assert operators(rewritten(model)[0]) == {"Mul": 1, "Identity": 1}


def test_sizes_are_read_from_the_input_even_beside_an_equal_shape():
    def graph(op):
        x = op.input("n", 2)
        inner = op.Relu(x)
        return op.Shape(inner) * 2, op.Gather(op.Shape(op.Abs(inner)), 0) * 3

    assert "Abs" not in operators(rewritten(build(graph))[0])


@pytest.mark.parametrize(
    "graph",
    [
        lambda op: op.RandomUniform(shape=[2]) - op.RandomUniform(shape=[2]),
        lambda op: op.input(2) + op.DequantizeLinear(np.int8([1, 2]), 0.5),
        lambda op: op.input(1) + op.Expand(op.weight(1), [1000, 1000]),
    ],
    ids=["random", "quantized", "growing"],
)
def test_what_must_not_be_folded_or_merged(graph):
    report = rewrite(load_model(build(graph)))
    assert report.operators_after == report.operators_before


def test_external_data_stays_external(tmp_path):
    model = build(lambda op: op.MatMul(scaled_convolution(op), op.weight(1, 500)))
    feeds = sample_inputs(model)
    expected = run(model, feeds)
    source, destination = tmp_path / "in.onnx", tmp_path / "elsewhere" / "out.onnx"
    onnx.save(model, source, save_as_external_data=True, location="weights.data")
    assert rewrite_file(source, destination).counts["fold_scale"] == 1
    assert destination.stat().st_size < 2000
    assert_close(run(destination, feeds), expected)
    assert_close(run(to_proto(load_model(source)), feeds), expected)
    for clash in ("in.onnx", "weights", "weights.data"):
        with pytest.raises(InputError, match="also an input"):
            rewrite_file(source, tmp_path / clash)


def test_external_data_is_written_while_views_of_it_live(tmp_path):
    model, source = build(scaled_convolution), tmp_path / "in.onnx"
    expected = run(model, feeds := sample_inputs(model))
    onnx.save(model, source, save_as_external_data=True, size_threshold=0)
    first, second = load_model(source), load_model(source)
    tensors = [x for each in (first, second) for x in each.graph.initializers.tensors()]
    views = [constant_array(tensor) for tensor in tensors]
    save(first, tmp_path / "out.onnx", external=True)
    assert views and all(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    assert_close(run(tmp_path / "out.onnx", feeds), expected)
    assert_close(run(to_proto(second), feeds), expected)


def test_the_compiler_gets_nodes_with_their_own_opsets():
    model = load_model(build(gelu, opset=9))
    rewrite(model, for_compiler=True)
    assert [(node.op_type, node.version) for node in model.graph] == [("Gelu", 20)]
    assert model.opset_imports == {"": 9}


def test_the_compiler_gets_weights_that_are_computed_on_demand():
    lazy, eager = (load_model(build(scaled_convolution)) for _ in range(2))
    rewrite(lazy, for_compiler=True)
    rewrite(eager)
    deferred, computed = (model.graph[0].inputs[1].const_value for model in (lazy, eager))
    assert isinstance(deferred, ir.LazyTensor)
    np.testing.assert_array_equal(constant_array(deferred), constant_array(computed))
