"""Modules that compute: sums and products, layers whose weights are inputs, and a norm."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn import functional as F


class _MayWorkInPlace(Module):
    inplace = False

    def __init__(self, *, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class Add(_MayWorkInPlace):
    """x + alpha * y, for tensors or plain numbers. With `inplace` it is Python's +=."""

    def forward(self, x: Any, y: Any, *, alpha: float = 1) -> Any:
        add: Any = operator.iadd if self.inplace else operator.add
        return add(x, y if alpha == 1 else y * alpha)


class Multiply(_MayWorkInPlace):
    """x * y, for tensors or plain numbers. With `inplace` it is Python's *=."""

    def forward(self, x: Any, y: Any) -> Any:
        multiply: Any = operator.imul if self.inplace else operator.mul
        return multiply(x, y)


class AugmentedAssignment(Module):
    """Python's -=, /= and so on, given as a function such as `operator.isub`."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any, y: Any) -> Any:
        return self.function(x, y)


class Pow(Module):
    """x ** y, for tensors or plain numbers."""

    def forward(self, x: Any, y: Any) -> Any:
        return x**y


class Cast(Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class CustomSiLU(Module):
    """x * sigmoid(x), through a child module for each step."""

    def __init__(self) -> None:
        super().__init__()
        self.sigmoid = torch.nn.Sigmoid()
        self.mul = Multiply()

    def forward(self, x: Tensor) -> Any:
        return self.mul(x, self.sigmoid(x))


class DynamicConv2d(Module):
    """A convolution whose weights are inputs."""

    def __init__(
        self,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        padding: Any = self.padding
        return F.conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)


class DynamicLinear(Module):
    """A linear layer whose weights are inputs."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)


class RmsNorm(Module):
    """x / sqrt(mean(x * x) + epsilon) * weight + bias over `axes`, computed in float32."""

    def __init__(self, input_shape: Sequence[int], axes: Sequence[int], epsilon: float) -> None:
        super().__init__()
        # Counted from the end, so that the input may have more leading axes.
        self.axes = sorted(axis % len(input_shape) - len(input_shape) for axis in axes)
        self.epsilon = epsilon
        shape = [input_shape[axis] for axis in self.axes]
        self.weight, self.bias = Parameter(torch.ones(shape)), Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        spread = [x.shape[axis] if axis in self.axes else 1 for axis in range(self.axes[0], 0)]
        weight, bias = (each.float().reshape(spread) for each in (self.weight, self.bias))
        root = (wide.square().mean(self.axes, keepdim=True) + self.epsilon).sqrt()
        return (wide / root * weight + bias).to(x.dtype)
