import numpy as np
import onnx
import pytest

import zoo
from rewrite.oracle import operators, rewritten, sample_inputs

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
