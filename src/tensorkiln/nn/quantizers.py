"""Rounding a tensor to a grid of integers in floating point, so that it can still be trained."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tensorkiln.nn.operators import operator
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding


class FakeQuantizer(Module):
    """QuantizeLinear and then DequantizeLinear, whose operands are its buffers.

    The gradient passes straight through the rounding, and is zero where a value is clipped.
    """

    scale: Tensor
    zero_point: Tensor

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        self.dtype, self.axis = encoding.dtype.name, encoding.axis
        self.block_size = encoding.block_size
        self.enabled = True
        self.register_buffer("scale", torch.tensor(encoding.scale))
        self.register_buffer("zero_point", torch.tensor(encoding.zero_point))

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x.clone()
        return fake_quantize(x, self.scale, self.zero_point, self.dtype, self.axis, self.block_size)

    def extra_repr(self) -> str:
        if self.axis is None:
            return f"{self.dtype}, scale={self.scale:.6g}, zero_point={self.zero_point}"
        blocks = f", block_size={self.block_size}" if self.block_size else ""
        return f"{self.dtype}, axis={self.axis}{blocks}"


def _same(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


@operator(_same)
def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, dtype: str, axis: int | None, block_size: int
) -> Tensor:
    def spread(grid: Tensor) -> Tensor:
        if axis is None:
            return grid
        if block_size:
            return grid.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
        return grid.reshape(-1, *[1] * (x.dim() - 1 - axis))

    step, zero, kind = spread(scale), spread(zero_point), INTEGER_TYPES[dtype]
    steps = torch.round(x.detach() / step)
    kept = steps.clamp(kind.lowest - zero, kind.highest - zero)
    # The second term is zero, and carries the gradient.
    return kept * step + torch.where(kept == steps, x - x.detach(), 0)
