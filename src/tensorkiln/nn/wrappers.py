"""The modules that only call one PyTorch function, with that function's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.nn import functional as F

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "AMax": torch.amax,
    "AMin": torch.amin,
    "Abs": torch.abs,
    "AdaptiveAvgPool2d": F.adaptive_avg_pool2d,
    "Addmm": torch.addmm,
    "Argmax": torch.argmax,
    "Argmin": torch.argmin,
    "Asin": torch.asin,
    "Atan": torch.atan,
    "AvgPool2d": F.avg_pool2d,
    "Baddbmm": torch.baddbmm,
    "BatchNorm": F.batch_norm,
    "Bmm": torch.bmm,
    "Cos": torch.cos,
    "CumSum": torch.cumsum,
    "Divide": torch.div,
    "ElementwiseCeil": torch.ceil,
    "ElementwiseFloor": torch.floor,
    "ElementwiseUnarySign": torch.sign,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exponential": torch.exp,
    "FloorDivide": torch.floor_divide,
    "Fmod": torch.fmod,
    "Gather": torch.gather,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "GridSample": F.grid_sample,
    "GroupNorm": F.group_norm,
    "IndexSelect": torch.index_select,
    "Interpolate": F.interpolate,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Log": torch.log,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "LogicalOr": torch.logical_or,
    "MaskedFill": torch.Tensor.masked_fill,
    "MatMul": torch.matmul,
    "Max": torch.max,
    "MaxPool2d": F.max_pool2d,
    "Maximum": torch.maximum,
    "Mean": torch.mean,
    "Min": torch.min,
    "Minimum": torch.minimum,
    "Neg": torch.neg,
    "NonZero": torch.nonzero,
    "Norm": torch.norm,
    "Normalize": F.normalize,
    "NotEqual": torch.ne,
    "Pad": F.pad,
    "Permute": torch.permute,
    "Prod": torch.prod,
    "RSqrt": torch.rsqrt,
    "Remainder": torch.remainder,
    "Reshape": torch.reshape,
    "Round": torch.round,
    "Select": torch.select,
    "Shape": torch.Tensor.size,
    "Sin": torch.sin,
    "Split": torch.split,
    "Sqrt": torch.sqrt,
    "Square": torch.square,
    "Subtract": torch.sub,
    "Sum": torch.sum,
    "Tile": torch.tile,
    "TopK": torch.topk,
    "Where": torch.where,
}


class Wrapper(torch.nn.Module):
    function: ClassVar[Callable[..., Any]]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self).function(*args, **kwargs)


def _wrapper(name: str, function: Callable[..., Any]) -> type[Wrapper]:
    about = f"PyTorch's `{function.__name__}` as a module."
    # Pickles look for a class in the module that it names.
    return type(
        name, (Wrapper,), {"function": function, "__doc__": about, "__module__": __package__}
    )


WRAPPERS = {name: _wrapper(name, function) for name, function in FUNCTIONS.items()}
