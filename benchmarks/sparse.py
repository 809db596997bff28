"""A SECOND-style sparse backbone on a lidar-sized grid, beside spconv, on one thread each."""

from __future__ import annotations

import argparse
import warnings

import numpy as np
import spconv.pytorch as spconv
import torch

import tensorkiln as tk
from tensorkiln import nn
from tensorkiln.tools.bench.timing import time_interleaved

GRID = (41, 1600, 1408)
CLUSTERS = 100
MAX_SITES = 100_000
# For each stage: its channels, its strided layer's kernel, stride and padding, and how many
# submanifold layers follow.
STAGES = [
    (16, None, 2),
    (32, (3, 2, 1), 2),
    (64, (3, 2, 1), 2),
    (64, (3, 2, (0, 1, 1)), 2),
    (128, ((3, 1, 1), (2, 1, 1), 0), 0),
]


class Backbone(torch.nn.Module):
    """`convolution(in, out, window, stage)` makes a layer. A window of None is submanifold."""

    def __init__(self, convolution, sequential, sparse_tensor) -> None:
        super().__init__()
        layers, width = [], 4
        for stage, (channels, window, count) in enumerate(STAGES):
            for each in [window] * bool(window) + [None] * count:
                layer = convolution(width, channels, each, stage)
                layers += [layer, torch.nn.BatchNorm1d(channels, momentum=1), torch.nn.ReLU()]
                width = channels
        self.layers, self.sparse_tensor = sequential(*layers), sparse_tensor
        self.ends_dense = True

    def forward(self, indices: torch.Tensor, features: torch.Tensor):
        y = self.layers(self.sparse_tensor(features, indices, GRID, 1))
        return y.dense().flatten(1, 2) if self.ends_dense else (y.indices, y.features)


def our_layer(width: int, channels: int, window: tuple | None, stage: int) -> torch.nn.Module:
    options = {"bias": False, "subm": not window, "keep_sparse": True, "max_sites": MAX_SITES}
    return nn.CustomSparseConv3DLayer(width, channels, *(window or [3]), **options)


def their_layer(width: int, channels: int, window: tuple | None, stage: int) -> torch.nn.Module:
    if window:
        return spconv.SparseConv3d(width, channels, *window, bias=False)
    return spconv.SubMConv3d(width, channels, 3, bias=False, indice_key=f"stage{stage}")


def clustered_sites(count: int, spread: float) -> np.ndarray:
    """Distinct sites, in no order, in flat normal clouds around random centres."""
    random = np.random.default_rng(0)
    centres = random.choice(random.uniform(0, GRID, (CLUSTERS, 3)), 8 * count)
    points = random.normal(centres, (0.3 * spread, spread, spread)).round().astype(np.int32)
    points = points[((points >= 0) & (points < GRID)).all(1)]
    firsts = np.sort(np.unique(points, axis=0, return_index=True)[1])
    return np.pad(points[firsts[:count]], [(0, 0), (1, 0)])


def values_of(result) -> np.ndarray:
    """A dense result, or a sparse one's features in the order of their sites."""
    if not isinstance(result, tuple):
        return np.asarray(result)
    indices, features = map(np.asarray, result)
    return features[np.lexsort(indices.T)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=20_000)
    parser.add_argument("--spreads", type=float, nargs="+", default=[2.5, 5, 10], help="in voxels")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--sparse-result", action="store_true", help="leave out the final scatter")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="spconv")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    def sample(spread: float) -> tuple[torch.Tensor, torch.Tensor]:
        indices = torch.from_numpy(clustered_sites(options.sites, spread))
        return indices, torch.randn(len(indices), 4)

    ours = Backbone(our_layer, nn.SparseSequential, nn.SparseTensor)
    theirs = Backbone(their_layer, spconv.SparseSequential, spconv.SparseConvTensor)
    ours.ends_dense = theirs.ends_dense = not options.sparse_result
    example = sample(options.spreads[0])
    # One pass in training mode gives the norms real statistics.
    theirs(*example)
    ours.load_state_dict(theirs.eval().state_dict())
    exported = tk.export(ours, example, dynamic_shapes=[{0: "sites"}] * 2)
    compiled = tk.compile(exported, dims={"sites": (0, options.sites)})
    print(f"The arena has {compiled.arena_bytes / 2**20:.0f} MiB.\n")

    print("| Sites | Spread | spconv, ms | Tensorkiln, ms | Speed-up | Largest error / peak |")
    print("|---|---|---|---|---|---|")
    for spread in options.spreads:
        tensors = sample(spread)
        arrays = [each.numpy() for each in tensors]
        want = values_of(theirs(*tensors))
        error = np.abs(values_of(compiled(*arrays)) - want).max() / np.abs(want).max()
        calls = {"theirs": lambda x=tensors: theirs(*x), "ours": lambda x=arrays: compiled(*x)}
        peer, own = time_interleaved(calls, options.seconds).values()
        times = f"{peer * 1e3:.0f} | {own * 1e3:.0f} | {peer / own:.2f}"
        print(f"| {len(arrays[0]):,} | {spread:g} | {times} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
