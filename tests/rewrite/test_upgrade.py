import numpy as np
import pytest

from rewrite.oracle import build, parse, rewritten
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers import load_model
from tensorkiln.rewrite import rewrite

UP, DOWN = np.float32([1, 1, 1.5, 2.5]), np.float32([1, 1, 0.6, 0.7])
BOXES = np.float32([[0, 0, 2, 3]])

CASES = {
    "Softmax": (11, lambda op, x: op.Softmax(x)),
    "LogSoftmax": (11, lambda op, x: op.LogSoftmax(x, axis=3)),
    "Hardmax": (11, lambda op, x: op.Hardmax(x, axis=2)),
    "Slice": (9, lambda op, x: op.Slice(x, [1], [3], [2])),
    "Pad": (9, lambda op, x: op.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], 1.5)),
    "Clip": (9, lambda op, x: op.Clip(x, None, 0.5)),
    "TopK": (9, lambda op, x: op.TopK(x, k=2, outputs=2)),
    "Split": (11, lambda op, x: op.Split(x, axis=1, outputs=2)),
    "Split-sizes": (11, lambda op, x: op.Split(x, [1, 3], axis=1, outputs=2)),
    "Squeeze": (11, lambda op, x: op.Squeeze(op.ReduceMean(x, axes=[2]), axes=[2])),
    "Dropout": (10, lambda op, x: op.Dropout(x, 0.3)),
    "Upsample-7": (7, lambda op, x: op.Upsample(x, UP)),
    "Upsample-9": (9, lambda op, x: op.Upsample(x, UP, mode="linear")),
    "Resize-up": (10, lambda op, x: op.Resize(x, UP)),
    "Resize-down": (10, lambda op, x: op.Resize(x, DOWN)),
    "Resize-sizes": (11, lambda op, x: op.Resize(x, UP[:0], UP[:0], [1, 4, 7, 7])),
    "Scatter": (9, lambda op, x: op.Scatter(x, [[[[2]]]], [[[[9.0]]]], axis=3)),
    "RoiAlign": (10, lambda op, x: op.RoiAlign(x, BOXES, [0], output_height=2)),
    "GridSample": (16, lambda op, x: op.GridSample(x, op.weight(1, 2, 2, 2), mode="bicubic")),
    "DFT": (17, lambda op, x: op.DFT(op.Unsqueeze(x, axes=[4]))),
    "BatchNormalization": (7, lambda op, x: op.BatchNormalization(x, *[UP] * 4, spatial=1)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_old_operator_keeps_its_meaning(name):
    source, graph = CASES[name]
    model = build(lambda op: graph(op, op.input(1, 4, 5, 5)), source)
    # ONNX Runtime has no RoiAlign after opset 21.
    targets = (11, 13, 21) if name == "RoiAlign" else (11, 13, 21, 23)
    for target in (target for target in targets if target > source):
        result, _ = rewritten(model, opset=target, patterns=[])
        assert result.opset_import[0].version == target


def test_group_normalization_gets_a_scale_for_each_channel():
    text = """g (float[1,4,3] x) => (float[1,4,3] y) <float[2] s = {2, 3}, float[2] b = {1, 5}> {
        y = GroupNormalization <num_groups = 2> (x, s, b)
    }"""
    rewritten(parse(text, opset=18), opset=21)


def test_what_cannot_be_raised_is_refused_by_name():
    model = build(lambda op: op.BatchNormalization(op.input(1, 4), *[UP] * 4, spatial=0), 7)
    with pytest.raises(UnsupportedError, match=r"BatchNormalization node .* spatial"):
        rewrite(load_model(model), opset=13)


@pytest.mark.parametrize("opset", [12, 1000])
def test_an_opset_out_of_range(opset):
    with pytest.raises(ModelError, match="can only be raised"):
        rewrite(load_model(build(lambda op: op.Relu(op.input(1)), 13)), opset=opset)
