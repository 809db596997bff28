"""ONNX Runtime's operators on channels-last images, which it writes for diffusion models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.lower.ops import activations
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.lower.ops.broadcasting import elementwise, plus
from tensorkiln.lower.ops.convolution import conv
from tensorkiln.lower.ops.movement import transpose
from tensorkiln.lower.ops.normalization import group_normalization
from tensorkiln.lower.ops.pooling import max_pool
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.lower.ops.windows import Window
from tensorkiln.te import Tensor


def _channels_first(x: Tensor) -> Tensor:
    require_rank(x, 3, "an image", or_more=True)
    return transpose(x, perm=(0, x.rank - 1, *range(1, x.rank - 1)))


def _channels_last(x: Tensor) -> Tensor:
    return transpose(x, perm=(0, *range(2, x.rank), 1))


@operator(MICROSOFT, "NhwcConv")
def nhwc_conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    options = known_to(conv, attributes)
    return _channels_last(conv(_channels_first(x), _channels_first(w), bias, **options))


@operator(MICROSOFT, "NhwcMaxPool")
def nhwc_max_pool(x: Tensor, *, kernel_shape: Sequence[int], **attributes: Any) -> Tensor:
    geometry = known_to(Window.__init__, attributes)
    return _channels_last(max_pool(_channels_first(x), kernel_shape=kernel_shape, **geometry)[0])


@operator(MICROSOFT, "GroupNorm")
@operator(MICROSOFT, "SkipGroupNorm")
def skip_group_normalization(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: bool,
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> tuple[Tensor, Tensor]:
    require_rank(x, 4, "the input")
    if skip is not None and skip.rank == 2:
        skip = unsqueezed(skip, [1, 2] if channels_last else [2, 3])
    if bias is not None and not channels_last:
        bias = unsqueezed(bias, [1, 2])
    total = plus(x, skip, bias)
    image = _channels_first(total) if channels_last else total
    y = group_normalization(image, gamma, beta, num_groups=groups, epsilon=epsilon, opset=21)
    y = elementwise(activations.swish, y) if activation else y
    return _channels_last(y) if channels_last else y, total
