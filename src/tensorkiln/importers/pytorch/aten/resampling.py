"""Resizing images, and sampling them on a grid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    DOUBLE,
    FLOAT,
    INT64,
    Operand,
    Size,
    Value,
    along,
    building,
    is_fixed,
    op,
    positions,
    refuse,
    tensor,
)

# The sum of the height and the width.
_SMALL_IMAGE = 128
_SMOOTH = {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
}


def _resize(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, **attributes: Any
) -> Value:
    """Given factors, PyTorch places its samples by them and not by the sizes."""
    if factors:
        return op.Resize(x, _no_region(), tensor([1, 1, *factors], FLOAT), **attributes)
    return op.Resize(x, _no_region(), _no_region(), [*x.shape[:2], *(sizes or ())], **attributes)


def _no_region() -> Value | None:
    """Inputs that opset 13 made optional had to be there before, and empty."""
    return tensor([], FLOAT) if op.opset < 13 else None


def _sizes(x: Value, factors: list[float]) -> list[Size]:
    pairs = zip(x.shape[2:], factors, strict=True)
    return [int(n * k) if isinstance(n, int) else (n.to(DOUBLE) * k).to(INT64) for n, k in pairs]


def _resize_gives(x: Value, factors: list[float], sizes: list[Size]) -> bool:
    """Whether Resize, whose factors are float32, gives these output sizes."""
    return all(
        new == int(old * float(np.float32(factor))) == int(np.float32(old) * np.float32(factor))
        if isinstance(old, int)
        else float(np.float32(factor)) == factor and isinstance(new, Value)
        for old, factor, new in zip(x.shape[2:], factors, sizes, strict=True)
    )


def _nearest(x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str) -> Value:
    sizes = sizes or _sizes(x, factors or [])
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    ratios = factors or [int(new) / int(old) if is_fixed(old, new) else 0.5 for old, new in pairs]
    if all(ratio == int(ratio) for ratio in ratios) and _resize_gives(x, ratios, sizes):
        if op.opset < 11:
            name, scales = "Upsample" if op.opset == 9 else "Resize", tensor([1, 1, *ratios], FLOAT)
            return building.get().node(name, [x, scales], {"mode": "nearest"}, [x.dtype])[0]
        place = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(x, None, ratios, mode="nearest", **place)
    # Runtimes round each in their own way where a sample falls between two pixels.
    find = _sources_in_pytorch if is_fixed(*x.dims[2:], *sizes) else _sources
    for axis, sources in enumerate(find(x.shape[2:], sizes, factors, mode), 2):
        x = op.Gather(x, sources, axis=axis)
    return x


def _sources(
    old: list[Size], new: list[Size], factors: list[float] | None, mode: str
) -> Iterator[Value]:
    """For each axis, the pixel that each sample copies."""
    for axis, (size, count) in enumerate(zip(old, new, strict=True)):
        step = tensor(1 / factors[axis], FLOAT) if factors else tensor(size, FLOAT) / count
        if factors and mode == "upsample_nearest" and len(old) == 2:
            # PyTorch's kernel for small images ignores the factor if a size stays or doubles.
            is_small = tensor(new[0] + new[1]) <= _SMALL_IMAGE
            for ratio in (1, 2):
                step = op.Where(is_small & op.Equal(tensor(count), size * ratio), 1 / ratio, step)
        centres = positions(count).to(FLOAT) + (0.5 if mode == "_upsample_nearest_exact" else 0)
        yield op.Min((centres * step).to(INT64), tensor(size - 1))


def _sources_in_pytorch(
    old: list[Size], new: list[Size], factors: list[float] | None, mode: str
) -> Iterator[Value]:
    """PyTorch's kernels make exceptions for some sizes, so it resizes an image of positions."""
    resize = getattr(torch.ops.aten, f"{mode}{len(old)}d").default
    for axis, image in enumerate(np.indices([int(size) for size in old], np.float32)):
        resized = resize(torch.from_numpy(image)[None, None], new, *factors or ())[0, 0]
        yield tensor(resized.movedim(axis, -1).reshape(-1, new[axis])[0].numpy(), INT64)


def _smooth(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str, align_corners: bool
) -> Value:
    sizes = sizes or _sizes(x, factors or [])
    # Aligned corners need no factors, and a linear filter leaves an axis that keeps its size.
    kept = [mode == "linear" and old == new for old, new in zip(x.shape[2:], sizes, strict=True)]
    given = () if align_corners else factors or ()
    factors = [1 if same else k for same, k in zip(kept, given, strict=False)]
    may_be_kept = mode == "linear" and any(
        isinstance(old, Value) and 1 < k < 2 for old, k in zip(x.shape[2:], factors, strict=False)
    )
    if op.opset >= 11 and (not factors or (_resize_gives(x, factors, sizes) and not may_be_kept)):
        place = "align_corners" if align_corners else "half_pixel"
        return _resize(x, sizes, factors, mode=mode, coordinate_transformation_mode=place)
    if mode != "linear":
        refuse("it needs a Resize that this opset lacks, or that would round to other sizes")
    for axis, size in enumerate(sizes):
        x = _linear(x, axis + 2, size, factors[axis] if factors else None, align_corners)
    return x


def _linear(x: Value, axis: int, count: Size, factor: float | None, align_corners: bool) -> Value:
    last, samples = tensor(x.size(axis) - 1, FLOAT), positions(count).to(FLOAT)
    if align_corners:
        places = samples * (last / op.Max(tensor(count - 1, FLOAT), 1))
    else:
        step = tensor(1 / factor, FLOAT) if factor else (last + 1) / count
        if factor and isinstance(count, Value):
            step = op.Where(op.Equal(count, x.size(axis)), 1, step)
        places = op.Relu((samples + 0.5) * step - 0.5)
    below = op.Floor(places)
    low, high = (op.Gather(x, op.Min(k, last).to(INT64), axis=axis) for k in (below, below + 1))
    return low + (high - low) * along(places - below, axis, x.rank)


def _antialiased(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str, align_corners: bool
) -> Value:
    """The filter is separable, and PyTorch gives its matrix for an axis by resizing an identity."""
    resize = getattr(torch.ops.aten, f"_upsample_{mode}2d_aa")
    sizes = sizes or _sizes(x, factors or [])
    for axis in (1, 0):
        old, new, factor = (
            int(x.size(axis + 2)),
            int(sizes[axis]),
            factors[axis] if factors else None,
        )
        matrix = resize(torch.eye(old)[None, None], [old, new], align_corners, None, factor)
        matrix = matrix[0, 0].numpy()
        x = x @ tensor(matrix, x.dtype) if axis else tensor(matrix.T, x.dtype) @ x
    return x


def _define(name: str, resize: Callable[..., Value], mode: str) -> None:
    @aten(name)
    def upsample(
        x: Value,
        output_size: list[Size] | None,
        align_corners: bool | None = None,
        scale_factors: list[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Value:
        listed = [each for each in (scales, scales_d, scales_h, scales_w) if each is not None]
        corners = [] if align_corners is None else [align_corners]
        return resize(x, output_size, scale_factors or listed or None, mode, *corners)


for _name in ("upsample_nearest", "_upsample_nearest_exact"):
    for _count in (1, 2, 3):
        _define(f"{_name}{_count}d", _nearest, _name)
for _name, _mode in _SMOOTH.items():
    _define(_name, _smooth, _mode)
for _mode in ("bilinear", "bicubic"):
    _define(f"_upsample_{_mode}2d_aa", _antialiased, _mode)


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    x: Operand, grid: Operand, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    if x.rank > 4 and op.opset < 20:
        refuse(f"it needs GridSample of volumes, which opset {op.opset} lacks; opset 20 has it")
    prefix = "bi" if op.opset < 20 else ""
    mode = (f"{prefix}linear", "nearest", f"{prefix}cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return op.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)
