"""Cross-layer equalization (Nagel and others, 2019).

Between two layers, relu(s * x) = s * relu(x) for any s > 0. So a channel may grow in one layer and
shrink in the next, until its weights have the same range in both and one scale suits all channels.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.tools.quantize.graphs import array_of, assign, only_reader, operand
from tensorkiln.tools.quantize.layers import Layer, layers_of

_MOST_ROUNDS = 20
_SETTLED = 0.01
# A channel that is all but dead would have its bias, and so its activations, blown up.
_MOST_GROWTH = 64.0


def equalize(graph: ir.Graph) -> int:
    """Rescale the weights in place, and give the number of pairs of layers."""
    pairs = [(layer, after) for layer in layers_of(graph) if (after := _follower(layer))]
    growths = [np.ones(first.channels) for first, _ in pairs]
    # A layer can be in two pairs, and each undoes some of the other's work.
    for _ in range(_MOST_ROUNDS):
        changes = [_balance(*pair, growth) for pair, growth in zip(pairs, growths, strict=True)]
        if max(changes, default=0) < _SETTLED:
            break
    return len(pairs)


def _follower(layer: Layer) -> Layer | None:
    """The next layer, if the channels reach it alone, each only through a homogeneous function."""
    if layer.source is None or (operand(layer.node, 2) and layer.bias is None):
        return None
    is_spatial = layer.kind.startswith("Conv")
    value = layer.nodes[-1].outputs[0]
    while (node := only_reader(value)) is not None and len(value.uses()) == 1:
        if node.inputs[0] is not value:
            break
        # A pool keeps axis 1 apart, which holds the channels only after a convolution.
        is_pool = node.op_type.endswith("Pool")
        if not has_trait(node, Trait.HOMOGENEOUS) or (is_pool and not is_spatial):
            fits = node.op_type.startswith("Conv") == is_spatial
            return Layer.of(node) if fits and not node.attributes.get_int("transA") else None
        value = node.outputs[0]
    return None


def _balance(first: Layer, second: Layer, growth: Array) -> float:
    """Make both ranges their geometric mean, and give the largest relative change."""
    before, after = (layer.matrices(array_of(layer.weights)) for layer in (first, second))
    by_input = after.reshape(*after.shape[:2], first.channels // second.groups, -1)
    produced, consumed = np.abs(before).max(2).ravel(), np.abs(by_input).max((1, 3)).ravel()
    alive = (produced > 0) & (consumed > 0)
    factor = np.sqrt(np.divide(consumed, produced, np.ones_like(growth), where=alive, dtype=float))
    factor = np.minimum(factor, _MOST_GROWTH / growth)
    growth *= factor
    assign(first.weights, first.from_matrices(before * factor.reshape(first.groups, -1, 1)))
    if first.bias is not None:
        assign(first.bias, array_of(first.bias) * factor)
    shrunk = by_input / factor.reshape(second.groups, 1, -1, 1)
    assign(second.weights, second.from_matrices(shrunk))
    return float(np.abs(np.log(factor)).max())
