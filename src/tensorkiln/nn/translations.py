"""The ONNX nodes that this package's own operators export as."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import Size, Value, cut, is_fixed, op, refuse
from tensorkiln.importers.spconv import DOMAIN
from tensorkiln.nn import detection, quantizers, sparse
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding

# The opset from which QuantizeLinear has types of 4 and 16 bits, and blocks.
_MORE_TYPES = 21


@aten(detection.roi_align.name, folds=False)
def roi_align(
    x: Value, rois: Value, images: Value, bins: list[int], scale: float, ratio: int
) -> Value:
    return op.RoiAlign(
        x,
        rois,
        images,
        # Older versions have no other.
        coordinate_transformation_mode="output_half_pixel" if op.opset >= 16 else None,
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=ratio,
        spatial_scale=float(scale),
    )


@aten(detection.non_max_suppression.name, folds=False)
def non_max_suppression(
    boxes: Value, scores: Value, most: int, iou_threshold: float, score_threshold: float
) -> tuple[Value, Value]:
    thresholds = (np.array([each], np.float32) for each in (iou_threshold, score_threshold))
    rows = op.NonMaxSuppression(boxes, scores, [most], *thresholds)
    total = scores.size(0) * scores.size(1) * most
    padded = op.Concat(rows, op.Expand(0, [total, 3]), axis=0).known_as((None, 3))
    return cut(padded, 0, 0, total), op.Gather(op.Shape(rows), 0)


@aten(
    sparse.sparse_convolution.name,
    sparse.sparse_convolution_to_dense.name,
    folds=False,
    may_be_empty=True,
)
def sparse_convolution(
    indices: Value | None,
    x: Value,
    weight: Value,
    bias: Value | None,
    grid: Sequence[Size],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    subm: bool,
    result: Result,
    max_sites: int | None = None,
) -> Any:
    filters, *kernel, depth = map(int, weight.shape)
    return op.custom(
        DOMAIN,
        "SparseConvolution",
        *([] if indices is None else [indices]),
        x,
        weight,
        bias,
        activation="None",
        dilation=dilation,
        groups=groups,
        in_channels=depth * groups,
        kernel_size=kernel,
        ndim=len(kernel),
        out_channels=filters,
        padding=padding,
        stride=stride,
        subm=int(subm) or None,
        **_grid_attributes(indices, grid),
        output_bound=max_sites,
        outputs=result.count,
    )


@aten(sparse.scatter_dense.name, folds=False)
def scatter_dense(indices: Value | None, x: Value, grid: Sequence[Size]) -> Any:
    shape = [grid[0], x.size(1), *grid[1:]]
    return op.custom(
        DOMAIN,
        "ScatterDense",
        *([] if indices is None else [indices]),
        x,
        format="xyz",
        output_shape=shape if is_fixed(*shape) else None,
        **_grid_attributes(indices, grid),
    )


def _grid_attributes(indices: Value | None, grid: Sequence[Size]) -> dict[str, Any]:
    if is_fixed(*grid):
        return {"batch_size": grid[0], "input_spatial_shape": list(grid[1:])}
    if indices is not None:
        refuse("the batch size and the grid of a sparse tensor must be fixed at export")
    return {}


@aten(quantizers.fake_quantize.name, folds=False)
def fake_quantize(
    x: Value, scale: Value, zero_point: Value, dtype: str, axis: int | None, block_size: int
) -> Value:
    assert scale.constant is not None
    assert zero_point.constant is not None
    kind = stored = INTEGER_TYPES[dtype]
    encoding = Encoding(kind, scale.constant, zero_point.constant, axis, block_size)
    # Integer kernels compute in bytes, so a narrower activation is a clipped byte.
    if kind.bits < 8 and (x.constant is None or axis is None or op.opset < _MORE_TYPES):
        stored = INTEGER_TYPES[dtype.replace("4", "8")]
    grid = scale, zero_point.constant.astype(stored.numpy)
    along = {"axis": axis, "block_size": block_size or None}
    if x.constant is not None:
        codes: Any = encoding.quantize(x.constant).astype(stored.numpy)
    else:
        clipped = x if stored is kind else op.Clip(x, *map(np.float32, encoding.limits))
        codes = op.QuantizeLinear(clipped, *grid, **along)
    return op.DequantizeLinear(codes, *grid, **along)
