"""Operations as PyTorch modules, sparse convolution, and quantization simulated for fine-tuning."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "tensorkiln.nn needs PyTorch. Run `pip install 'tensorkiln[torch]'`.", name="torch"
    )

from tensorkiln.nn import translations as translations
from tensorkiln.nn.arithmetic import (
    Add,
    Cast,
    CustomSiLU,
    DynamicConv2d,
    DynamicLinear,
    Multiply,
    Pow,
    RmsNorm,
)
from tensorkiln.nn.detection import NonMaxSuppression, RoiAlign
from tensorkiln.nn.movement import (
    ChannelShuffle,
    Concat,
    CustomGather,
    DepthToSpaceCRDMode,
    DepthToSpaceDCRMode,
    Expand,
    GatherNd,
    OneHot,
    ScatterElements,
    ScatterND,
    StridedSlice,
)
from tensorkiln.nn.preparation import prepare
from tensorkiln.nn.quantizers import FakeQuantizer
from tensorkiln.nn.simulation import simulate
from tensorkiln.nn.sparse import (
    CustomSparseConv3DLayer,
    ScatterDense,
    SparseSequential,
    SparseTensor,
    SparseTensorWrapper,
)
from tensorkiln.nn.wrappers import WRAPPERS, Wrapper

__all__ = [
    "Add", "Cast", "ChannelShuffle", "Concat", "CustomGather", "CustomSiLU",
    "CustomSparseConv3DLayer", "DepthToSpaceCRDMode", "DepthToSpaceDCRMode", "DynamicConv2d",
    "DynamicLinear", "Expand", "FakeQuantizer", "GatherNd", "Multiply", "NonMaxSuppression",
    "OneHot", "Pow", "RmsNorm", "RoiAlign", "ScatterDense", "ScatterElements", "ScatterND",
    "SparseSequential", "SparseTensor", "SparseTensorWrapper", "StridedSlice", "prepare",
    "simulate",
]  # fmt: skip

globals().update(WRAPPERS)
__all__ += list(WRAPPERS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[Wrapper]: ...
