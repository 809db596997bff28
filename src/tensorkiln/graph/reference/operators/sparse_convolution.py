"""Convolution over the active sites of a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import OutOfRangeError
from tensorkiln.graph.reference.registry import operator

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "None": lambda y: y,
    "ReLU": lambda y: np.maximum(y, 0),
    "Sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "LeakyReLU": lambda y: np.where(y < 0, y * 0.01, y),
}


@operator("SparseConvolution", domain="spconv")
def sparse_convolution(
    *inputs: Array,
    activation: str = "None",
    batch_size: int = 1,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    input_spatial_shape: Sequence[int] = (),
    inverse: int = 0,
    output_bound: int = 0,
    padding: Sequence[int] = (0,),
    stride: Sequence[int] = (1,),
    subm: int = 0,
    transposed: int = 0,
    output_count: int,
    **descriptions: Any,
) -> Any:
    if transposed or inverse:
        raise NotImplementedError("it is transposed or inverse")
    if inputs[0].dtype.kind in "iu":
        indices, features, w, *bias = inputs
        grid = (batch_size, *input_spatial_shape)
    else:
        dense, w, *bias = inputs
        grid = (len(dense), *dense.shape[2:])
        indices = np.argwhere(np.ones(grid, bool))
        features = np.moveaxis(dense, 1, -1).reshape(-1, dense.shape[1])
    _check_sites(indices, grid)

    kernel = np.array(w.shape[1:-1])
    if subm and max(stride) > 1:
        raise ValueError("a submanifold convolution must have a stride of 1")
    border = kernel // 2 * dilation if subm else np.array(padding)
    sizes = (grid[1:] + 2 * border - (kernel - 1) * dilation - 1) // stride + 1
    result_grid = grid if subm else (grid[0], *sizes.tolist())

    # For each tap, the input rows that it carries into the grid, and the cells that they reach.
    pairs = {}
    for tap in np.ndindex(*kernel):
        place, rest = np.divmod(indices[:, 1:] + border - np.multiply(tap, dilation), stride)
        rows = np.flatnonzero(((rest == 0) & (place >= 0) & (place < result_grid[1:])).all(1))
        pairs[tap] = rows, np.ravel_multi_index((indices[rows, 0], *place[rows].T), result_grid)
    if subm:
        cells = np.ravel_multi_index(tuple(indices.T), grid)
    else:
        cells = np.unique(np.concatenate([reached for _, reached in pairs.values()]))
        if output_count == 2 and 0 < output_bound < len(cells):
            raise OutOfRangeError(
                f"sites that make {len(cells)} active, more than its output_bound"
            )

    order = np.argsort(cells)
    y = np.zeros((len(cells), groups, len(w) // groups), features.dtype)
    for tap, (rows, reached) in pairs.items():
        active = np.isin(reached, cells)
        targets = order[np.searchsorted(cells, reached[active], sorter=order)]
        x = features[rows[active]].reshape(len(targets), groups, w.shape[-1])
        filters = w[:, *tap].reshape(groups, -1, w.shape[-1])
        y[targets] += (x.swapaxes(0, 1) @ filters.swapaxes(1, 2)).swapaxes(0, 1)
    y = y.reshape(len(cells), len(w)) + next((each for each in bias if each is not None), 0)
    y = _ACTIVATIONS[activation](y)
    sites = np.stack(np.unravel_index(cells, result_grid), 1).astype(indices.dtype)
    return (sites, y) if output_count == 2 else _dense(sites, y, result_grid)


@operator("ScatterDense", domain="spconv", widens=False)
def scatter_dense(
    x: Array,
    features: Array | None = None,
    *,
    batch_size: int = 1,
    input_spatial_shape: Sequence[int] = (),
    **descriptions: Any,
) -> Array:
    if features is None:
        return x
    grid = (batch_size, *input_spatial_shape)
    _check_sites(x, grid)
    return _dense(x, features, grid)


def _check_sites(indices: Array, grid: Sequence[int]) -> None:
    if indices.shape[1:] != (len(grid),):
        raise ValueError(f"its indices must have {len(grid)} columns, by input_spatial_shape")
    if ((indices < 0) | (indices >= grid)).any():
        raise OutOfRangeError(f"a site outside the batch and grid of {list(grid)}")
    if len(np.unique(indices, axis=0)) < len(indices):
        raise OutOfRangeError("two sites with the same coordinates")


def _dense(indices: Array, features: Array, grid: Sequence[int]) -> Array:
    dense = np.zeros((grid[0], features.shape[1], *grid[1:]), features.dtype)
    np.moveaxis(dense, 1, -1)[*indices.T] = features
    return dense
