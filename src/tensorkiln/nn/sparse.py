"""Sparse tensors, and the modules that make, convolve and scatter them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils import _pytree as pytree

from tensorkiln.errors import InputError, ModelError
from tensorkiln.importers.pytorch.rehearsal import from_example
from tensorkiln.nn import sparse_functions as functions


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """Features [n, channels] at the distinct sites in `indices`: [n, (batch, *coordinates)]."""

    features: Tensor
    indices: Tensor
    spatial_shape: Sequence[int]
    batch_size: int = 1

    @property
    def grid(self) -> list[int]:
        return [self.batch_size, *self.spatial_shape]

    def replace_feature(self, features: Tensor) -> SparseTensor:
        """Other features at the same sites."""
        return dataclasses.replace(self, features=features)

    def dense(self) -> Tensor:
        """[batch, channels, *spatial_shape], with zeros where no site is active."""
        return functions.scatter_dense(self.indices, self.features, self.grid)


pytree.register_pytree_node(
    SparseTensor,
    lambda x: ([x.features, x.indices], x.grid),
    lambda tensors, grid: SparseTensor(*tensors, tuple(grid[1:]), grid[0]),  # type: ignore[call-arg]
    serialized_type_name="tensorkiln.nn.SparseTensor",
    flatten_with_keys_fn=lambda x: (
        [(pytree.GetAttrKey(name), getattr(x, name)) for name in ("features", "indices")],
        x.grid,
    ),
)


class SparseTensorWrapper(Module):
    """A sparse tensor from (coords, voxels), or from a dense NCDHW one with every site active.

    A size that is left out is the least that holds the coordinates; an export keeps the example's.
    """

    def __init__(
        self, *, spatial_shape: Sequence[int] | None = None, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.spatial_shape, self.batch_size = spatial_shape, batch_size

    def forward(self, *inputs: Any) -> SparseTensor:
        x = _received(inputs, self.spatial_shape, self.batch_size)
        return _all_active(x) if isinstance(x, Tensor) else x


class ScatterDense(Module):
    """A dense NCDHW tensor from a sparse one. A dense one passes through."""

    def forward(self, *inputs: Any) -> Tensor:
        x = _received(inputs)
        return functions.scatter_dense(None, x, _grid_of(x)) if isinstance(x, Tensor) else x.dense()


class CustomSparseConv3DLayer(Module):
    """Convolves (dense NCDHW), (sparse) or (indices, features) with weights [out, *kernel, in].

    A site becomes active if its window holds an active one. With `subm` (submanifold), the sites
    stay the input's, the kernel is centred and the padding ignored. The result is dense unless
    `keep_sparse`; then `max_sites` bounds its sites, and so the memory of the compiled model.
    `spatial_shape` and `batch_size` are as in `SparseTensorWrapper`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        subm: bool = False,
        keep_sparse: bool = False,
        max_sites: int | None = None,
        spatial_shape: Sequence[int] | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _triple(kernel_size, 1, "kernel_size")
        self.stride, self.padding = _triple(stride, 1, "stride"), _triple(padding, 0, "padding")
        self.dilation = _triple(dilation, 1, "dilation")
        self.subm, self.keep_sparse, self.max_sites = subm, keep_sparse, max_sites
        self.spatial_shape, self.batch_size = spatial_shape, batch_size
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ModelError(
                f"groups must divide {in_channels} and {out_channels}, not be {groups}"
            )
        if subm and max(self.stride) > 1:
            raise ModelError("a submanifold convolution keeps its sites, so its stride must be 1")
        shape = (out_channels, *self.kernel_size, in_channels // groups)
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, *inputs: Any) -> Tensor | SparseTensor:
        x = _received(inputs, self.spatial_shape, self.batch_size)
        x = _all_active(x) if isinstance(x, Tensor) and self.keep_sparse else x
        given = (None, x) if isinstance(x, Tensor) else (x.indices, x.features)
        grid = _grid_of(x) if isinstance(x, Tensor) else x.grid
        window = self.stride, self.padding, self.dilation
        weights = self.weight, self.bias
        arguments: list[Any] = [*given, *weights, grid, *window, self.groups, self.subm]
        if not self.keep_sparse:
            return functions.sparse_convolution_to_dense(*arguments)
        arguments.append(self.max_sites)
        indices, features = functions.sparse_convolution(*arguments)
        batch, *sizes = functions.result_grid(grid, self.weight, *window, self.subm)
        return SparseTensor(features, indices, tuple(sizes), batch)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "subm", "keep_sparse")
        settings = (f"{name}={getattr(self, name)}" for name in names)
        return ", ".join([str(self.in_channels), str(self.out_channels), *settings])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """AIMET keeps the parameters in a child, with a bias of zeros where there is none."""
        for name in ("weight", "bias"):
            value = state.pop(f"{prefix}sp_conv_3d.{name}", None)
            if value is not None and (getattr(self, name) is not None or value.any()):
                state[prefix + name] = value
        super()._load_from_state_dict(state, prefix, *args)


class SparseSequential(torch.nn.Sequential):
    """Runs modules in order. Those that know only dense tensors get a sparse one's features."""

    def forward(self, *inputs: Any) -> Any:
        x = inputs[0] if len(inputs) == 1 else inputs
        for module in self:
            if isinstance(x, SparseTensor) and not any(map(_is_sparse, module.modules())):
                x = x.replace_feature(module(x.features))
            else:
                x = module(x)
        return x


def _is_sparse(module: Module) -> bool:
    return isinstance(module, SparseTensorWrapper | ScatterDense | CustomSparseConv3DLayer)


def _triple(value: int | Sequence[int], least: int, name: str) -> tuple[int, ...]:
    numbers = (value,) * 3 if isinstance(value, int) else tuple(value)
    if len(numbers) != 3 or min(numbers) < least:
        raise ModelError(f"{name} is one number or three, each at least {least}, not {value}")
    return numbers


def _received(
    inputs: Sequence[Any], spatial_shape: Sequence[int] | None = None, batch_size: int | None = None
) -> Tensor | SparseTensor:
    match inputs:
        case [SparseTensor() as x]:
            return x
        case [Tensor() as dense] if dense.dim() == 5:
            return dense
        case [tuple() | list() as pair]:
            return _received(pair, spatial_shape, batch_size)
        case [Tensor() as indices, Tensor() as features] if indices.shape[1:] == (4,):
            if spatial_shape is None or batch_size is None:
                batch, *sizes = from_example(lambda: _least_grid(indices), _GIVE_THE_GRID)
                spatial_shape, batch_size = spatial_shape or sizes, batch_size or batch
            return SparseTensor(features, indices, tuple(spatial_shape), batch_size)
    given = ", ".join(
        str(list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in inputs
    )
    raise InputError(
        "a sparse module takes a dense NCDHW tensor, a SparseTensor, or indices [n, 4] and "
        f"features [n, channels]; it was given {given or 'nothing'}"
    )


_GIVE_THE_GRID = "Give the first sparse module its spatial_shape= and batch_size=."


def _least_grid(indices: Tensor) -> list[int]:
    if not len(indices):
        raise InputError(f"there are no sites to take the grid from. {_GIVE_THE_GRID}")
    return [int(last) + 1 for last in indices.amax(0).clamp(min=0)]


def _grid_of(dense: Tensor) -> list[int]:
    return [dense.shape[0], *dense.shape[2:]]


def _all_active(dense: Tensor) -> SparseTensor:
    grid = _grid_of(dense)
    axes = [torch.arange(size, dtype=torch.int32, device=dense.device) for size in grid]
    indices = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)
    return SparseTensor(dense.movedim(1, -1).flatten(0, -2), indices, tuple(grid[1:]), grid[0])
