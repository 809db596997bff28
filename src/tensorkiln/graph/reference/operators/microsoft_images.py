"""ONNX Runtime's operators on channels-last images."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import along, sigmoid
from tensorkiln.graph.reference.operators.normalization import group_normalization
from tensorkiln.graph.reference.operators.quantized import qlinear_conv
from tensorkiln.graph.reference.operators.windows import conv, max_pool
from tensorkiln.graph.reference.registry import MICROSOFT, operator


@operator("NhwcConv", domain=MICROSOFT)
def nhwc_conv(x: Array, w: Array, bias: Array | None = None, **geometry: Any) -> Any:
    y = conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias, **geometry)
    return np.moveaxis(y, 1, -1)


@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv_in_either_layout(
    x: Array, *inputs: Any, channels_last: int = 0, **geometry: Any
) -> Any:
    channels = -1 if channels_last else 1
    return np.moveaxis(qlinear_conv(np.moveaxis(x, channels, 1), *inputs, **geometry), 1, channels)


@operator("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(x: Array, **geometry: Any) -> Any:
    return np.moveaxis(max_pool(np.moveaxis(x, -1, 1), output_count=1, **geometry), 1, -1)


@operator("GroupNorm", domain=MICROSOFT)
@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_normalization(
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Any:
    channels = 3 if channels_last else 1
    total = np.moveaxis(x, channels, 1)
    if skip is not None:
        skip = skip[..., None, None] if skip.ndim == 2 else np.moveaxis(skip, channels, 1)
        total = total + skip
    if bias is not None:
        total = total + along(bias, 1, 4)
    y = group_normalization(total, gamma, beta, num_groups=groups, epsilon=epsilon, opset=21)
    y = y * sigmoid(y) if activation else y
    return np.moveaxis(y, 1, channels), np.moveaxis(total, 1, channels)
