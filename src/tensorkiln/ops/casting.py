"""Changes of element type."""

from __future__ import annotations

from tensorkiln import dtypes, te
from tensorkiln.ops.broadcasting import elementwise
from tensorkiln.ops.registry import operator
from tensorkiln.te import Tensor


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return elementwise(lambda value: te.cast(value, dtypes.from_onnx(to)), x)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype.onnx, saturate=saturate, round_mode=round_mode)
