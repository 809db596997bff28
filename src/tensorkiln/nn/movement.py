"""Modules that rearrange, select and replace elements. An index may count from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tensorkiln.errors import ModelError

# ONNX's names and PyTorch's two sets of them, as `scatter_reduce` spells each.
_REDUCTIONS = {name: name for name in ("sum", "prod", "mean", "amax", "amin")}
_REDUCTIONS |= {"add": "sum", "mul": "prod", "multiply": "prod", "max": "amax", "min": "amin"}


class Concat(Module):
    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, self.axis)


class Expand(Module):
    def forward(self, tensor: Tensor, *sizes: Any) -> Tensor:
        return tensor.expand(*sizes)


class StridedSlice(Module):
    """Takes one (start, stop, step) for each leading axis. A step may be negative."""

    def forward(self, tensor: Tensor, ranges: Sequence[Sequence[int | None]]) -> Tensor:
        slices = [slice(*each) for each in ranges]
        for axis, part in enumerate(slices):
            if part.step is not None and part.step < 0:
                # Position i of a flipped axis is position -1 - i of the original.
                start, stop = (None if end is None else -1 - end for end in (part.start, part.stop))
                tensor, slices[axis] = tensor.flip(axis), slice(start, stop, -part.step)
        return tensor[tuple(slices)]


class ChannelShuffle(Module):
    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self.groups, -1)).transpose(1, 2).flatten(1, 2)


class DepthToSpaceCRDMode(Module):
    """Channels are read as [channel, row, column] of a block of [height, width]."""

    def __init__(self, block_size: Sequence[int]) -> None:
        super().__init__()
        self.block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        blocks = torch.unflatten(x, 1, (-1, *self.block_size))
        return blocks.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)


class DepthToSpaceDCRMode(Module):
    """Channels are read as [row, column, channel] of a square block."""

    def __init__(self, block_size: int) -> None:
        super().__init__()
        self.block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        blocks = torch.unflatten(x, 1, (self.block_size, self.block_size, -1))
        return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)


class CustomGather(Module):
    """ONNX's Gather: the axis is replaced by all the axes of `indices`."""

    def forward(self, data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        axis = range(data.dim())[axis]
        chosen = _from_start(torch.as_tensor(indices, device=data.device), data.shape[axis])
        taken = data.index_select(axis, chosen.flatten())
        return taken.reshape((*data.shape[:axis], *chosen.shape, *data.shape[axis + 1 :]))


class GatherNd(Module):
    """ONNX's GatherND. The first `batch_dim` axes of the data and the indices go together."""

    def __init__(self, batch_dim: int) -> None:
        super().__init__()
        self.batch_dim = batch_dim

    def forward(self, data: Tensor, indices: Tensor) -> Tensor:
        batch = [
            torch.arange(size, device=data.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
            for axis, size in enumerate(data.shape[: self.batch_dim])
        ]
        if indices.dim() == 1:
            return data[_coordinates(indices[None])][0]
        return data[(*batch, *_coordinates(indices))]


class ScatterND(Module):
    """ONNX's ScatterND. `reduction` is 0 to replace, 1 to add or 2 to multiply."""

    def __init__(self, reduction: int = 0) -> None:
        super().__init__()
        if reduction not in (0, 1, 2):
            raise ModelError(
                f"reduction is 0 (replace), 1 (add) or 2 (multiply), not {reduction!r}"
            )
        self.reduction = reduction

    def forward(self, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        depth = indices.shape[-1]
        places = _coordinates(indices.reshape(-1, depth))
        updates = updates.reshape(places[0].shape[0], *data.shape[depth:])
        if self.reduction < 2:
            return data.index_put(places, updates, accumulate=self.reduction == 1)
        # Looking the rows up, rather than computing them, checks each coordinate.
        outer = data.shape[:depth]
        rows = torch.arange(math.prod(outer), device=data.device).reshape(outer)[places]
        index = rows.reshape(-1, *[1] * (updates.dim() - 1)).expand_as(updates)
        return data.flatten(0, depth - 1).scatter_reduce(0, index, updates, "prod").view_as(data)


class ScatterElements(Module):
    """ONNX's ScatterElements, on tensors or lists. `reduce` combines duplicates with the data."""

    def __init__(self, dim: int, reduce: str | None = None) -> None:
        super().__init__()
        if reduce not in (None, "none", *_REDUCTIONS):
            raise ModelError(f"reduce is None or one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
        self.dim, self.reduce = dim, reduce

    def forward(self, x: Any, index: Any, src: Any) -> Tensor:
        if not isinstance(x, Tensor):
            x, src = torch.tensor(x), torch.as_tensor(src)
            x = x.to(src.device, torch.promote_types(x.dtype, src.dtype))
        places = _from_start(torch.as_tensor(index, device=x.device), x.shape[self.dim])
        updates = torch.as_tensor(src, dtype=x.dtype, device=x.device)
        updates = updates if updates.dim() else updates.expand(places.shape)
        if self.reduce not in _REDUCTIONS:
            return torch.scatter(x, self.dim, places, updates)
        return torch.scatter_reduce(x, self.dim, places, updates, _REDUCTIONS[self.reduce])


class OneHot(Module):
    """ONNX's OneHot along a new last axis. An index out of range gives `off_value` throughout."""

    def __init__(self, num_classes: int, off_value: float, on_value: float) -> None:
        super().__init__()
        self.num_classes, self.off_value, self.on_value = num_classes, off_value, on_value

    def forward(self, indices: Tensor) -> Tensor:
        classes = torch.arange(self.num_classes, device=indices.device)
        chosen = _from_start(indices, self.num_classes).unsqueeze(-1) == classes
        return torch.where(chosen, self.on_value, self.off_value)


def _from_start(indices: Tensor, size: int) -> Tensor:
    wide = indices.long()
    return torch.where(wide < 0, wide + size, wide)


def _coordinates(indices: Tensor) -> tuple[Tensor, ...]:
    return indices.long().unbind(-1)
