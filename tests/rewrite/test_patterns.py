"""Every pattern proves itself on its own example."""

import copy

import numpy as np
import onnx
import pytest

from rewrite.oracle import rewritten, run, sample_inputs
from tensorkiln.importers import load_model
from tensorkiln.rewrite import BUILT_IN, rewrite, to_proto
from tensorkiln.rewrite.examples import example_model


def cases(choose):
    return [
        pytest.param(pattern, arguments, id=f"{pattern.name}-{index}")
        for pattern in BUILT_IN
        for index, arguments in enumerate(choose(pattern.example))
    ]


def example(pattern, arguments):
    return to_proto(example_model(pattern.example, **arguments))


@pytest.mark.parametrize("pattern", BUILT_IN, ids=lambda pattern: pattern.name)
def test_is_described_and_has_a_near_miss(pattern):
    assert pattern.summary.endswith(".")
    assert pattern.example.near_misses


@pytest.mark.parametrize(("pattern", "arguments"), cases(lambda each: [{}, *each.variants]))
def test_fires_and_keeps_the_numbers(pattern, arguments):
    model = example(pattern, arguments)
    _, report = rewritten(model, only=[pattern.name], explain=pattern.name)
    assert report.counts[pattern.name], report.near_matches
    _, report = rewritten(model)
    assert not report.unsettled


@pytest.mark.parametrize(("pattern", "arguments"), cases(lambda each: each.near_misses))
def test_leaves_its_near_misses(pattern, arguments):
    model = example(pattern, arguments)
    _, report = rewritten(model, only=[pattern.name])
    assert not report.counts[pattern.name]
    rewritten(model)


def mutations(model):
    """Copies with one constant, attribute, order of operands or input shape changed."""

    def mutant():
        changed = copy.deepcopy(model)
        for output in changed.graph.output:
            output.type.tensor_type.ClearField("shape")
        return changed

    for index, tensor in enumerate(model.graph.initializer):
        array = onnx.numpy_helper.to_array(tensor)
        changes = [array + 1, array - 1] if array.dtype.kind == "i" else [array * 0.99 + 0.02]
        changes += [
            array.reshape((1,) * 5 + array.shape),
            np.stack([array, array])[..., None, None],
        ]
        for change in changes:
            changed, data = mutant(), np.asarray(change).astype(array.dtype)
            changed.graph.initializer[index].CopyFrom(
                onnx.numpy_helper.from_array(data, tensor.name)
            )
            yield changed

    for index, node in enumerate(model.graph.node):
        if len(node.input) > 1:
            changed = mutant()
            changed.graph.node[index].input[:2] = node.input[1::-1]
            yield changed
        schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
        for name, formal in schema.attributes.items():
            # ONNX Runtime returns uninitialised memory for `saturate` on ordinary types.
            kind = None if name == "saturate" else formal.type.name
            for setting in {"INT": (0, 1, 2), "FLOAT": (0.3,)}.get(kind, ()):
                changed = mutant()
                target = changed.graph.node[index]
                others = [attribute for attribute in node.attribute if attribute.name != name]
                del target.attribute[:]
                target.attribute.extend([*others, onnx.helper.make_attribute(name, setting)])
                yield changed
        if node.output[0] not in [output.name for output in model.graph.output]:
            changed = mutant()
            changed.graph.output.add().name = node.output[0]
            yield changed

    for index, value in enumerate(model.graph.input):
        for axis in range(len(value.type.tensor_type.shape.dim)):
            changed = mutant()
            changed.graph.input[index].type.tensor_type.shape.dim[axis].dim_value = 1
            yield changed


def valid(model):
    """The model with its outputs' types filled in, if it is one that runs."""
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        onnx.checker.check_model(model)
        run(model, sample_inputs(model))
    except Exception:
        return None
    return model


def check_mutations(pattern, arguments):
    models = list(filter(None, map(valid, mutations(example(pattern, arguments)))))
    assert models
    for model in models:
        rewritten(model)


@pytest.mark.parametrize(("pattern", "arguments"), cases(lambda each: [{}]))
def test_mutated_examples_keep_their_numbers(pattern, arguments):
    check_mutations(pattern, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "arguments"), cases(lambda each: each.variants))
def test_mutated_variants_keep_their_numbers(pattern, arguments):
    check_mutations(pattern, arguments)


@pytest.mark.parametrize(("pattern", "arguments"), cases(lambda each: [{}]))
def test_fires_for_the_compiler_unless_exactness_forbids(pattern, arguments):
    for exact in (False, True):
        model = load_model(example(pattern, arguments))
        report = rewrite(model, only=[pattern.name], exact=exact, for_compiler=True)
        assert bool(report.counts[pattern.name]) != (exact and pattern.changes_arithmetic)
