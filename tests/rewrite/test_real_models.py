import numpy as np
import onnx
import pytest

import zoo
from rewrite.oracle import assert_close, operators, rewritten, run, sample_inputs
from tensorkiln.graph import constant_array
from tensorkiln.graph.reference import evaluate_node
from tensorkiln.importers import load_model
from tensorkiln.rewrite import rewrite

SLOW = ("ResNet-50", "Whisper-encoder")


def load(locate):
    try:
        return onnx.load(locate())
    except (zoo.UnavailableError, ImportError) as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=row.name, marks=[pytest.mark.slow] * (row.name in SLOW))
        for row in zoo.BENCHMARK_SET
        if row.name != "MiniLM-128"
    ],
)
def test_the_benchmark_set_keeps_its_numbers(row, opset):
    _, report = rewritten(load(row.locate), opset=opset)
    assert report.nodes_after <= report.nodes_before


def test_minilm_is_put_back_together():
    model = load(zoo.minilm)
    feeds = sample_inputs(model, size=9)
    feeds["input_ids"] = np.arange(1000, 1081).reshape(9, 9)
    feeds["attention_mask"][0] = 0
    result, report = rewritten(model, feeds, opset=23)
    counts = operators(result)
    assert (counts["LayerNormalization"], counts["Gelu"], counts["Attention"]) == (13, 6, 6)
    assert 4 * report.nodes_after <= report.nodes_before
    assert result.graph.input == model.graph.input


@pytest.mark.parametrize("locate", [zoo.minilm, zoo.local("ultraface_rfb_320.onnx")])
def test_the_compilers_graph_is_right_with_each_node_at_its_own_opset(locate):
    proto = load(locate)
    feeds, model = sample_inputs(proto, size=5), load_model(proto)
    rewrite(model, for_compiler=True)
    graph = model.graph
    values = {value: constant_array(value.const_value) for value in graph.initializers.values()}
    values |= {None: None} | {value: feeds[value.name] for value in graph.inputs}
    for node in graph:
        opsets = {"": node.version or model.opset_imports[""]}
        results = evaluate_node(node, opsets, [values[value] for value in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    assert_close([values[value] for value in graph.outputs], run(proto, feeds))
