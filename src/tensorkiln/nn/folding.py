"""Folding batch norms into the layers before them, as the compiled model has them."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn

from tensorkiln.nn.correspondence import Correspondence

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def fold_batch_norms(module: nn.Module, export: Correspondence) -> bool:
    """Fold those that the export folds, with their running statistics. Whether there were any.

    One that shares a module or a weight with another call stays, and computes the same.
    """
    calls = export.calls.values()
    uses = Counter(id(x) for call in calls for x in call.invocation.operands)
    norms = Counter(call.site.module for call in calls if call.site.function == "batch_norm")
    folded = set()
    for group in export.placement.groups:
        merged = export.calls_of(group.nodes[0]) if group.layer else []
        for later, earlier in itertools.pairwise(merged):
            norm, layer = (module.get_submodule(each.site.module) for each in (later, earlier))
            if type(norm) in _NORMS and type(layer) in _LAYERS and norms[later.site.module] == 1:
                weights = *layer.parameters(), *norm.parameters()
                if all(uses[id(each)] == 1 for each in weights):
                    _fold(layer, norm)
                    folded.add(norm)
    for path, each in list(module.named_modules(remove_duplicate=False)):
        if each in folded:
            module.set_submodule(path, nn.Identity().train(each.training))
    return bool(folded)


@torch.no_grad()
def _fold(layer: Any, norm: Any) -> None:
    scale = torch.rsqrt(norm.running_var + norm.eps) * (norm.weight if norm.affine else 1)
    bias = ((0 if layer.bias is None else layer.bias) - norm.running_mean) * scale
    weight = layer.weight
    # A transposed convolution's weights are [in, out / groups, ...].
    groups = layer.groups if getattr(layer, "transposed", False) else len(weight)
    grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].numel())
    scaled = grouped * scale.reshape(groups, 1, -1, 1)
    layer.weight = nn.Parameter(scaled.reshape(weight.shape), weight.requires_grad)
    layer.bias = nn.Parameter(bias + (norm.bias if norm.affine else 0), weight.requires_grad)
