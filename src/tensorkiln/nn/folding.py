"""Folding batch norms into the layers before them, as the compiled model has them."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn

from tensorkiln.nn.correspondence import Correspondence

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def fold_batch_norms(module: nn.Module, export: Correspondence) -> bool:
    """Fold those that the export folds, with their running statistics. Whether there were any.

    One that shares a module or a weight with another call stays, and computes the same.
    """
    calls = export.calls.values()
    uses = Counter(id(x) for call in calls for x in call.invocation.operands)
    norms = Counter(call.site.module for call in calls if call.site.function == "batch_norm")
    replacements: dict[nn.Module, nn.Module] = {}

    def is_private(*modules: nn.Module) -> bool:
        return all(uses[id(x)] == 1 for each in modules for x in each.parameters())

    for group in export.placement.groups:
        merged = export.calls_of(group.nodes[0]) if group.layer else []
        owners = [module.get_submodule(call.site.module) for call in merged]
        for call, norm, layer in itertools.zip_longest(merged, owners, owners[1:]):
            if type(norm) not in _NORMS or norms[call.site.module] != 1 or not is_private(norm):
                continue
            if layer is None:
                layer = replacements[norm] = _depthwise_identity(call.invocation.operands[0], norm)
            elif type(layer) in _LAYERS and is_private(layer):
                replacements[norm] = nn.Identity()
            else:
                continue
            _fold(layer, norm)
    for path, each in list(module.named_modules(remove_duplicate=False)):
        if each in replacements and path:
            module.set_submodule(path, replacements[each].train(each.training))
    return bool(replacements) and module not in replacements


def _depthwise_identity(x: torch.Tensor, norm: Any) -> nn.Module:
    """What a batch norm with no layer before it is folded into."""
    kind, channels = _CONVOLUTIONS[x.dim() - 3], norm.num_features
    layer = kind(channels, channels, 1, groups=channels, bias=False, device=x.device)
    nn.init.ones_(layer.weight)
    return layer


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
