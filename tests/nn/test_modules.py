"""Each module against an oracle, and then exported and compiled."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import tensorkiln as tk
from harness import assert_same, floats, ints, model_of, node, onnx_runtime
from tensorkiln import nn
from tensorkiln.nn.wrappers import FUNCTIONS

X, Y, IMAGE = floats(3, 4), floats(3, 4, seed=1), floats(2, 12, 4, 6)
POSITIVE, MASK, CUBE = np.abs(X) + 0.5, X > 0, floats(2, 3, 3)


def names(text, *arguments):
    return dict.fromkeys(text.split(), arguments)


WRAPPED = {
    **names("Subtract Divide FloorDivide Maximum Minimum Remainder Fmod", X, Y),
    **names("Greater Less GreaterEqual LessEqual NotEqual Equal", X.round(), Y.round()),
    **names("Exponential Erf Abs Neg ElementwiseCeil ElementwiseFloor Sin Cos Atan Round", X),
    **names("ElementwiseUnarySign Square Norm Normalize Shape", X),
    **names("Max Min AMax AMin CumSum Mean Sum Prod Argmin Argmax", X, 1),
    **names("Sqrt RSqrt Log", POSITIVE),
    **names("LogicalOr LogicalAnd", MASK, Y > 0),
    **names("LogicalNot NonZero", MASK),
    **names("MatMul Bmm", CUBE, CUBE + 1),
    **names("MaxPool2d AvgPool2d AdaptiveAvgPool2d GroupNorm", IMAGE, 2),
    **names("Split TopK", X, 2),
    **names("Permute", X, (1, 0)),
    **names("Reshape Tile Pad", X, (2, 6)),
    "Asin": (np.tanh(X),),
    "Where": (MASK, X, Y),
    "MaskedFill": (X, MASK, -2.0),
    "Gather": (X, 1, ints([3], [0], [1])),
    "IndexSelect": (X, 1, ints(3, 3, 0)),
    "Select": (X, 1, -1),
    "Baddbmm": (CUBE, CUBE + 1, CUBE + 2),
    "Addmm": (CUBE[0], X, Y.T.copy()),
    "Interpolate": (IMAGE, (6, 9), None, "bilinear"),
    "BatchNorm": (X, Y[0], POSITIVE[0]),
    "GridSample": (IMAGE, floats(2, 3, 3, 2), "bilinear", "zeros", False),
}


def onnx(op, *constants, opset=21, **attributes):
    """ONNX Runtime's operator on a module's tensors, and then on these."""

    def run(*arguments):
        arrays = [x for x in arguments if isinstance(x, np.ndarray)] + list(constants)
        inputs = {f"x{number}": np.asarray(x) for number, x in enumerate(arrays)}
        model = model_of([node(op, " ".join(inputs), **attributes)], inputs, opset=opset)
        return onnx_runtime(model, inputs)["y"]

    return run


def rms_norm():
    module = nn.RmsNorm(IMAGE.shape, [1, -1], 1e-3)
    module.load_state_dict({"weight": torch.tensor(floats(12, 6)), "bias": torch.ones(12, 6)})
    return module


def suppressed(boxes, scores):
    rows = onnx("NonMaxSuppression", ints(4), np.float32([0.3]), np.float32([0.9]))(boxes, scores)
    assert 6 < len(rows) < 24
    return np.pad(rows, [(0, 24 - len(rows)), (0, 0)]), np.array(len(rows))


def aligned(ratio):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
    return onnx("RoiAlign", coordinate_transformation_mode="output_half_pixel", **sizes)


ROIS = np.float32([[0, 0, 11, 7], [1.3, 2.2, 1.5, 6.1], [-5, -4, 17, 12], [20, 1, 30, 3]])
ROI_INPUTS = (IMAGE, ROIS, ints(1, 0, 1, 0))
PLACES, REPEATS = ints([0, -1], [1, 2], [0, 2]), ints([1, 1, -3], [0, -1, 3])
FILTERS = floats(4, 6, 3, 3)
# The module, its arguments, and the oracle.
OTHERS = {
    "Add": (nn.Add(), (2, X), np.add),
    "Multiply": (nn.Multiply(), (X, Y), np.multiply),
    "Pow": (nn.Pow(), (POSITIVE, Y), np.power),
    "Cast": (nn.Cast(torch.int32), (3 * X,), np.int32),
    "CustomSiLU": (nn.CustomSiLU(), (X,), lambda x: x / (1 + np.exp(-x))),
    "Concat": (nn.Concat(-1), (X, Y), onnx("Concat", axis=1)),
    "Expand": (nn.Expand(), (X, 2, -1, 4), onnx("Expand", ints(2, 1, 4))),
    "DynamicLinear": (nn.DynamicLinear(), (X, Y, X[0, :3]), onnx("Gemm", transB=1)),
    "DynamicConv2d": (
        nn.DynamicConv2d(2, 1, groups=2),
        (IMAGE, FILTERS, X[0]),
        onnx("Conv", strides=[2, 2], pads=[1] * 4, group=2),
    ),
    "StridedSlice": (
        nn.StridedSlice(),
        (IMAGE, [(0, 9, 1), (-2, 1, -3), (3, -9, -1), (1, -1, 2)]),
        lambda x, _: x[:, -2:1:-3, ::-1, 1:-1:2],
    ),
    "ChannelShuffle": (
        nn.ChannelShuffle(3),
        (IMAGE,),
        lambda x: F.channel_shuffle(torch.tensor(x), 3).numpy(),
    ),
    "DCR": (nn.DepthToSpaceDCRMode(2), (IMAGE,), onnx("DepthToSpace", blocksize=2)),
    "CRD": (
        nn.DepthToSpaceCRDMode([2, 2]),
        (IMAGE,),
        onnx("DepthToSpace", blocksize=2, mode="CRD"),
    ),
    "CRD, not square": (
        nn.DepthToSpaceCRDMode([3, 2]),
        (IMAGE,),
        lambda x: np.fromfunction(
            lambda n, c, h, w: x[n, c * 6 + h % 3 * 2 + w % 2, h // 3, w // 2],
            (2, 2, 12, 12),
            dtype=int,
        ),
    ),
    "CustomGather": (nn.CustomGather(), (IMAGE, PLACES, -2), onnx("Gather", axis=2)),
    "CustomGather, one": (nn.CustomGather(), (X, np.array(-1, np.int32)), onnx("Gather")),
    "GatherNd": (nn.GatherNd(0), (IMAGE, PLACES), onnx("GatherND")),
    "GatherNd, one": (nn.GatherNd(0), (IMAGE, ints(1, -2)), onnx("GatherND")),
    "GatherNd, batches": (
        nn.GatherNd(2),
        (IMAGE[:, :3], REPEATS.reshape(2, 3, 1)),
        onnx("GatherND", batch_dims=2),
    ),
    "ScatterND": (nn.ScatterND(), (CUBE, PLACES[:2], Y[:2, :3]), onnx("ScatterND")),
    **{
        f"ScatterND, {name}": (
            nn.ScatterND(code),
            (CUBE, PLACES, Y[:, :3]),
            onnx("ScatterND", reduction=name),
        )
        for code, name in [(1, "add"), (2, "mul")]
    },
    "ScatterElements": (nn.ScatterElements(0), (X, PLACES[:1], Y[:1, :2]), onnx("ScatterElements")),
    **{
        f"ScatterElements, {ours}": (
            nn.ScatterElements(1, ours),
            (X, REPEATS, Y[:2, :3]),
            onnx("ScatterElements", axis=1, reduction=theirs),
        )
        for ours, theirs in [("add", "add"), ("prod", "mul"), ("amax", "max"), ("min", "min")]
    },
    "OneHot": (
        nn.OneHot(3, -0.5, 2.0),
        (REPEATS,),
        onnx("OneHot", np.array(3), np.float32([-0.5, 2])),
    ),
    "RmsNorm": (
        rms_norm(),
        (IMAGE,),
        lambda x: (
            x / np.sqrt((x * x).mean((1, 3), keepdims=True) + 1e-3) * floats(12, 6)[:, None] + 1
        ),
    ),
    "RoiAlign": (nn.RoiAlign((2, 3), 0.5, 2), ROI_INPUTS, aligned(2)),
    "RoiAlign, adaptive": (nn.RoiAlign((2, 3), 0.5, -1), ROI_INPUTS, aligned(0)),
    "NonMaxSuppression": (
        nn.NonMaxSuppression(0.3, 0.9, 4, return_count=True),
        (floats(2, 20, 4), floats(2, 3, 20)),
        suppressed,
    ),
}
CASES = {name: (getattr(nn, name)(), WRAPPED[name], None) for name in FUNCTIONS} | OTHERS


def tensors(arguments):
    return pytree.tree_map_only(np.ndarray, torch.tensor, arguments)


def numbered(results):
    leaves = pytree.tree_leaves(list(results) if isinstance(results, torch.Size) else results)
    return {n: np.asarray(x.detach() if torch.is_tensor(x) else x) for n, x in enumerate(leaves)}


@pytest.mark.parametrize("name", CASES)
def test_a_module_matches_its_oracle_and_changes_no_input(name):
    module, arguments, oracle = CASES[name]
    given = tensors(arguments)
    want = oracle(*arguments) if oracle else FUNCTIONS[name](*tensors(arguments))
    assert_same(numbered(pickle.loads(pickle.dumps(module))(*given)), numbered(want))
    np.testing.assert_equal(numbered(given), numbered(arguments))


class Together(torch.nn.Module):
    """Many modules in one model, which is much cheaper to compile than one each."""

    def __init__(self, cases):
        super().__init__()
        self.parts = torch.nn.ModuleList(module for module, _, _ in cases)
        self.arguments = [arguments for _, arguments, _ in cases]

    def forward(self, inputs):
        given = iter(inputs)
        arguments = pytree.tree_map_only(np.ndarray, lambda _: next(given), self.arguments)
        results = [part(*each) for part, each in zip(self.parts, arguments, strict=True)]
        return [torch.tensor(x) if isinstance(x, torch.Size) else x for x in results]


@pytest.mark.parametrize(
    "chosen", [pytest.param(WRAPPED, marks=pytest.mark.slow), OTHERS], ids=["wrappers", "others"]
)
def test_every_module_exports_and_compiles(chosen):
    model = Together([CASES[name] for name in chosen])
    arrays = [x for x in pytree.tree_leaves(model.arguments) if isinstance(x, np.ndarray)]
    want = numbered(model(tensors(arrays)))
    exported = tk.export(model, (tensors(arrays),))
    inputs = {x.name: array for x, array in zip(exported.graph.input, arrays, strict=True)}
    assert_same(numbered(list(onnx_runtime(exported, inputs).values())), want)
    assert_same(numbered(tk.compile(exported)(*arrays)), want)


@pytest.mark.parametrize("name", ["RoiAlign", "NonMaxSuppression"])
def test_detection_exports_at_an_old_opset(name):
    module, arguments, oracle = CASES[name]
    exported = tk.export(module, tensors(arguments), opset=11)
    inputs = {x.name: array for x, array in zip(exported.graph.input, arguments, strict=True)}
    assert_same(
        numbered(list(onnx_runtime(exported, inputs).values())), numbered(oracle(*arguments))
    )


def test_plain_numbers_and_lists_are_taken():
    assert (nn.Add()(2, 3), nn.Multiply()(2, 3.5)) == (5, 7.0)
    assert nn.ScatterElements(0, "add")([1, 2, 3], [2, 2], [0.5, 1.0]).tolist() == [1, 2, 4.5]
    assert nn.ScatterElements(0)(torch.zeros(3), [0, -1], 7).tolist() == [7, 0, 7]


def test_a_norm_in_half_precision_does_not_overflow():
    y = nn.RmsNorm([1, 4], [1], 1e-6)(torch.full((1, 4), 1000, dtype=torch.float16))
    assert (y.dtype, y.tolist()) == (torch.float16, [[1] * 4])


def test_gradients_flow_through_pooled_regions():
    x, rois, images = tensors((IMAGE[:, :1].astype(np.float64), *ROI_INPUTS[1:]))
    module = nn.RoiAlign(2, 0.5, 0)
    assert torch.autograd.gradcheck(lambda x: module(x, rois, images), [x.requires_grad_()])
    assert module(x, rois[:0], images[:0]).shape == (0, 1, 2, 2)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: nn.ScatterND(3), "reduction is 0"),
        (lambda: nn.ScatterElements(0, "xor"), "reduce is None or one of"),
        (lambda: nn.RoiAlign(2, 1, 1)(*tensors((IMAGE, ROIS, ints(0, 1, 2, 0)))), "from 0 to 1"),
        (lambda: nn.NonMaxSuppression(0.5, 0, 1)(*tensors((X, Y))), r"\[batches, n, 4\]"),
    ],
)
def test_bad_arguments_are_explained(call, complaint):
    with pytest.raises(tk.Error, match=complaint):
        call()
