"""Sparse convolution in plain PyTorch. A grid's first axis is the batch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorkiln.errors import InputError
from tensorkiln.nn.operators import operator

Sizes = Sequence[int]


def result_grid(
    grid: Sizes, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, subm: bool
) -> list[int]:
    axes = zip(grid[1:], weight.shape[1:-1], stride, padding, dilation, strict=True)
    sizes = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in axes]
    if not subm and any(size < 1 for size in sizes):
        raise InputError(f"the kernel does not fit in the padded grid of {list(grid[1:])}")
    return list(grid) if subm else [grid[0], *sizes]


def _sparse_like(indices: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, subm, _ = others
    # Norms cannot be traced with a count that may be 0. The exported graph takes 0 all the same.
    count = indices.shape[0] if subm else torch.library.get_ctx().new_dynamic_size(min=1)
    return indices.new_empty(count, indices.shape[1]), x.new_empty(count, weight.shape[0])


@operator(_sparse_like)
def sparse_convolution(
    indices: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    subm: bool,
    max_sites: int | None,
) -> tuple[Tensor, Tensor]:
    """The active sites of the result, in rising order unless `subm`, and their features."""
    keys = _checked_keys(indices, x, grid)
    filters, *kernel, depth = weight.shape
    if x.shape[1] != depth * groups:
        raise InputError(f"the layer takes {depth * groups} channels, not {x.shape[1]}")
    reached = result_grid(grid, weight, stride, padding, dilation, subm)
    if subm:
        padding = [taps // 2 * step for taps, step in zip(kernel, dilation, strict=True)]
    sites = indices.long()
    strides, pads, steps = map(sites.new_tensor, (stride, padding, dilation))

    # For each tap: the rows that it carries into the grid, and the keys of the cells they reach.
    pairs = {}
    for tap in itertools.product(*map(range, kernel)):
        start = sites[:, 1:] + pads - sites.new_tensor(tap) * steps
        place = torch.cat([sites[:, :1], start // strides], 1)
        rows = ((start % strides == 0).all(1) & _is_inside(place, reached)).nonzero()[:, 0]
        pairs[tap] = rows, _keys(place[rows], reached)
    if not subm:
        keys = torch.unique(torch.cat([cells for _, cells in pairs.values()]))
        sites = torch.stack(torch.unravel_index(keys, reached), 1)
        if max_sites is not None and len(keys) > max_sites:
            raise InputError(f"{len(keys)} sites become active; raise max_sites from {max_sites}")

    ranked, order = keys.sort()
    y, by_tap = x.new_zeros(len(keys), filters), weight.movedim(0, -2)
    for tap, (rows, cells) in pairs.items():
        slots = torch.searchsorted(ranked, cells).clamp(max=len(keys) - 1)
        active = ranked[slots] == cells
        read = torch.unflatten(x[rows[active]], 1, (groups, depth))
        terms = torch.einsum("ngc,gmc->ngm", read, by_tap[tap].reshape(groups, -1, depth))
        y.index_add_(0, order[slots[active]], terms.flatten(1))
    return sites.to(indices.dtype, copy=True), y if bias is None else y + bias


def _dense_result_like(
    indices: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    subm: bool,
) -> Tensor:
    batch, *sizes = result_grid(grid, weight, stride, padding, dilation, subm)
    return x.new_empty(batch, weight.shape[0], *sizes)


@operator(_dense_result_like)
def sparse_convolution_to_dense(
    indices: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    subm: bool,
) -> Tensor:
    """Without indices `x` is dense, and all of its sites are active."""
    window = stride, padding, dilation
    if indices is not None:
        sparse = sparse_convolution(indices, x, weight, bias, grid, *window, groups, subm, None)
        return scatter_dense(*sparse, result_grid(grid, weight, *window, subm))
    filters = weight.movedim(-1, 1)
    if subm:
        spans = zip(filters.shape[:1:-1], reversed(dilation), strict=True)
        x = F.pad(x, [side // 2 * step for taps, step in spans for side in (taps, taps - 1)])
        return F.conv3d(x, filters, bias, 1, 0, dilation, groups)
    held = F.conv3d(torch.ones_like(x[:1, :1]), torch.ones_like(filters[:1, :1]), None, *window)
    return torch.where(held > 0.5, F.conv3d(x, filters, bias, *window, groups), 0)


def _dense_like(indices: Tensor | None, x: Tensor, grid: Sizes) -> Tensor:
    return x.new_empty(grid[0], x.shape[1], *grid[1:])


@operator(_dense_like)
def scatter_dense(indices: Tensor | None, x: Tensor, grid: Sequence[int]) -> Tensor:
    """Without indices `x` is dense already."""
    if indices is None:
        return x.clone(memory_format=torch.contiguous_format)
    _checked_keys(indices, x, grid)
    dense = _dense_like(indices, x, grid).zero_()
    dense.movedim(1, -1)[indices.long().unbind(1)] = x
    return dense


def _is_inside(places: Tensor, grid: Sizes) -> Tensor:
    return ((places >= 0) & (places < places.new_tensor(grid))).all(1)


def _keys(places: Tensor, grid: Sizes) -> Tensor:
    """Row-major positions."""
    keys = places[:, 0]
    for axis, size in enumerate(grid[1:], 1):
        keys = keys * size + places[:, axis]
    return keys


def _checked_keys(indices: Tensor, features: Tensor, grid: Sizes) -> Tensor:
    if (
        indices.is_floating_point()
        or features.dim() != 2
        or indices.shape != (len(features), len(grid))
    ):
        raise InputError(
            f"sparse values are integer indices [n, {len(grid)}] and then features [n, channels], "
            f"not {indices.dtype} {list(indices.shape)} and {list(features.shape)}"
        )
    sites = indices.long()
    if not (inside := _is_inside(sites, grid)).all():
        site = sites[~inside][0].tolist()
        raise InputError(f"the site {site} is outside the batch and grid of {list(grid)}")
    keys = _keys(sites, grid)
    if len(torch.unique(keys)) < len(keys):
        raise InputError("two sites have the same coordinates. Merge their features first.")
    return keys
