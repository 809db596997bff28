"""Folding batch norms into the layers before them, as the compiled model has them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from tensorkiln.nn.sketching import is_layer

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def fold_batch_norms(traced: fx.GraphModule, ranks: Mapping[fx.Node, int]) -> None:
    """The running statistics are taken as final."""
    calls = {
        node: traced.get_submodule(node.target)
        for node in traced.graph.nodes
        if node.op == "call_module"
    }
    uses = Counter[Any](calls.values())
    read = {str(node.target).rpartition(".")[0] for node in traced.graph.find_nodes(op="get_attr")}
    for node, norm in calls.items():
        source: Any = node.args[0] if node.args else None
        if not isinstance(norm, _NORMS) or norm.running_mean is None or source not in calls:
            continue
        layer: Any = calls[source]
        multiplies = is_layer(layer) and not isinstance(layer, nn.Embedding)
        if not multiplies or parametrize.is_parametrized(layer):
            continue
        alone = len(source.users) == uses[layer] == 1 and source.target not in read
        # Only then are the layer's channels the norm's.
        if alone and ranks[source] == layer.weight.dim():
            _fold(layer, norm)
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
            if uses[norm] == 1 and node.target not in read:
                traced.delete_submodule(str(node.target))
    traced.recompile()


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
