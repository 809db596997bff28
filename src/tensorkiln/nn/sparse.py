"""Sparse tensors, and the modules that make, convolve and scatter them, in plain PyTorch.

A grid's first axis is the batch.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from tensorkiln.errors import InputError, ModelError
from tensorkiln.importers.pytorch.rehearsal import from_example
from tensorkiln.nn.operators import operator

Sizes = Sequence[int]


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
        return scatter_dense(self.indices, self.features, self.grid)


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

    A size that is left out is the least that holds the coordinates. An export keeps the example's,
    and rejects coordinates that need another.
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
        return scatter_dense(None, x, _grid_of(x)) if isinstance(x, Tensor) else x.dense()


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
            return sparse_convolution_to_dense(*arguments)
        arguments.append(self.max_sites)
        indices, features = sparse_convolution(*arguments)
        batch, *sizes = result_grid(grid, self.weight, *window, self.subm)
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
                batch, *sizes = grid = from_example(lambda: _least_grid(indices), _GIVE_THE_GRID)
                if torch.compiler.is_exporting():
                    inferred = slice(1 if batch_size else 0, 1 if spatial_shape else None)
                    _require_least(indices[:, inferred], grid[inferred])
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
        raise InputError("there are no sites to take the grid from", f"{_GIVE_THE_GRID}")
    return [int(last) + 1 for last in indices.amax(0).clamp(min=0)]


def _require_least(indices: Tensor, grid: Sequence[int]) -> None:
    """Make the exported model fail where the module would have taken another grid."""
    is_reached = (indices == indices.new_tensor(grid) - 1).any(0).all()
    torch._assert_async(is_reached, f"that the sites span the example's grid. {_GIVE_THE_GRID}")


def _grid_of(dense: Tensor) -> list[int]:
    return [dense.shape[0], *dense.shape[2:]]


def _all_active(dense: Tensor) -> SparseTensor:
    grid = _grid_of(dense)
    axes = [torch.arange(size, dtype=torch.int32, device=dense.device) for size in grid]
    indices = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)
    return SparseTensor(dense.movedim(1, -1).flatten(0, -2), indices, tuple(grid[1:]), grid[0])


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
        raise InputError("two sites have the same coordinates", "Merge their features first.")
    return keys
