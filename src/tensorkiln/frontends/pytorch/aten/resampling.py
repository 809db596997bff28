"""Resizing images, and sampling them on a grid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tensorkiln.frontends.pytorch.registry import aten
from tensorkiln.frontends.pytorch.values import (
    DOUBLE,
    FLOAT,
    INT64,
    Operand,
    Size,
    Value,
    building,
    is_fixed,
    op,
    positions,
    refuse,
    tensor,
)

_NEAREST = {"upsample_nearest": "nearest", "_upsample_nearest_exact": "nearest-exact"}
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


def _nearest(x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str) -> Value:
    sizes = sizes or _sizes(x, factors or [])
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    ratios = factors or [int(new) / int(old) if is_fixed(old, new) else 0.5 for old, new in pairs]
    if all(ratio == int(ratio) for ratio in ratios):
        if op.opset < 11:
            name, scales = "Upsample" if op.opset == 9 else "Resize", tensor([1, 1, *ratios], FLOAT)
            return building.get().node(name, [x, scales], {"mode": "nearest"}, [x.dtype])[0]
        place = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(x, None, ratios, mode="nearest", **place)
    # Runtimes round each in their own way where a sample falls between two pixels.
    for axis, (old, new) in enumerate(pairs):
        step = tensor(1 / factors[axis], FLOAT) if factors else tensor(old, FLOAT) / new
        centres = positions(new).to(FLOAT) + (0.5 if mode == "nearest-exact" else 0)
        x = op.Gather(x, op.Min((centres * step).to(INT64), tensor(old - 1)), axis=axis + 2)
    return x


def _smooth(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str, align_corners: bool
) -> Value:
    if op.opset < 11:
        refuse(f"it needs Resize as it is from opset 11 on, not at opset {op.opset}")
    sizes = sizes or _sizes(x, factors or [])
    if factors and not align_corners and any(factor != int(factor) for factor in factors):
        pairs = zip(x.dims[2:], factors, strict=True)
        if not all(isinstance(size, int) and size * k == int(size * k) for size, k in pairs):
            refuse("runtimes disagree on a factor that gives a fractional size")
    place = "align_corners" if align_corners else "half_pixel"
    return _resize(x, sizes, None, mode=mode, coordinate_transformation_mode=place)


def _antialiased(
    x: Value, sizes: list[Size] | None, factors: list[float] | None, mode: str, align_corners: bool
) -> Value:
    """The filter is separable, and PyTorch gives its matrix for an axis by resizing an identity."""
    for axis in (1, 0):
        length = int(x.size(axis + 2))
        size = {"scale_factor": (1, factors[axis])} if factors else {}
        wanted: Any = size or {"size": (length, int((sizes or [])[axis]))}
        matrix = torch.nn.functional.interpolate(
            torch.eye(length)[None, None],
            **wanted,
            mode=mode,
            align_corners=align_corners,
            antialias=True,
        )[0, 0].numpy()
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


for _name, _mode in _NEAREST.items():
    for _count in (1, 2, 3):
        _define(f"{_name}{_count}d", _nearest, _mode)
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
