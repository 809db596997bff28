"""A layer with constant weights, seen as one matrix product for each group of channels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import subscript
from tensorkiln.graph.reference.operators.windows import Window
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.tools.quantize.graphs import array_of, is_constant, kind_of, only_reader, operand


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with constant weights, or a Gather from a table of embeddings."""

    node: ir.Node
    weights: ir.Value
    # None for a table, whose input is indices.
    source: ir.Value | None

    @staticmethod
    def of(node: ir.Node) -> Layer | None:
        kind = kind_of(node)
        is_table = kind == "Gather" and node.attributes.get_int("axis", 0) == 0
        if not (is_table or has_trait(node, Trait.PRODUCT)) or len(node.inputs) < 2:
            return None
        source, weights = node.inputs[1::-1] if is_table else node.inputs[:2]
        if source is None or weights is None or is_constant(source):
            return None
        tensor = weights.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or not tensor.size:
            return None
        if (len(tensor.shape) < 3) if kind.startswith("Conv") else (len(tensor.shape) != 2):
            return None
        return Layer(node, weights, None if is_table else source)

    @property
    def kind(self) -> str:
        return self.node.op_type

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.weights.const_value is not None
        return tuple(self.weights.const_value.shape.numpy())

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def channel_axis(self) -> int:
        """The weights' axis along the output's channels, or along a table's rows."""
        return 0 if self.kind in ("Conv", "Gather") or self.node.attributes.get_int("transB") else 1

    @property
    def input_axis(self) -> int:
        return 1 - self.channel_axis

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis] * (self.groups if self.kind == "ConvTranspose" else 1)

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return math.prod(self.shape) // self.channels

    @property
    def bias_use(self) -> tuple[ir.Node, int] | None:
        """The node that takes a constant for each channel, and at which of its inputs."""
        places = [(self.node, 2)]
        after = only_reader(self.node.outputs[0])
        if self.kind == "MatMul" and after is not None and kind_of(after) == "Add":
            places = [(after, 0), (after, 1)]
        for node, position in places:
            value = operand(node, position)
            if value and is_constant(value) and array_of(value).shape == (self.channels,):
                return node, position
        return None

    @property
    def bias(self) -> ir.Value | None:
        use = self.bias_use
        return use[0].inputs[use[1]] if use else None

    @property
    def nodes(self) -> list[ir.Node]:
        """The product, and the Add of its bias if that is a node of its own."""
        use = self.bias_use
        return list(dict.fromkeys([self.node, use[0] if use else self.node]))

    def has_weights_of(self, other: Layer) -> bool:
        """Values are compared, since an exporter may store the transposed matrix apart."""
        if (self.channels, self.depth) != (other.channels, other.depth):
            return False
        mine, theirs = (each.matrices(array_of(each.weights))[0] for each in (self, other))
        return all(map(np.array_equal, mine, theirs))

    def matrices(self, weights: Array) -> Array:
        """Anything that broadcasts to the weights, as [groups, outputs, inputs * taps]."""
        weights = np.broadcast_to(weights, self.shape)
        grouped = weights.reshape(self.groups, len(weights) // self.groups, self.shape[1], -1)
        grouped = grouped.swapaxes(1, 2) if self.channel_axis else grouped
        return grouped.reshape(*grouped.shape[:2], -1)

    def from_matrices(self, matrices: Array) -> Array:
        grouped = matrices.reshape(*matrices.shape[:2], -1, math.prod(self.shape[2:]))
        return (grouped.swapaxes(1, 2) if self.channel_axis else grouped).reshape(self.shape)

    def per_channel(self, scale: Array) -> Array:
        """The weights' scales for each output. A ConvTranspose's groups all have the same ones."""
        return np.resize(scale, self.channels) if scale.ndim else scale

    def patches(self, x: Array) -> Array:
        """The im2col view of the input: [inputs, *taps, *positions]."""
        if not self.kind.startswith("Conv"):
            return x if self.node.attributes.get_int("transA") else np.moveaxis(x, -1, 0)
        names = ("strides", "dilations", "pads", "auto_pad")
        geometry = {key: each.value for key, each in self.node.attributes.items() if key in names}
        taps, rank = self.shape[2:], x.ndim - 2
        if self.kind == "Conv":
            windows = Window(x.shape[2:], taps, **geometry).patches(x)
        else:
            windows = _transposed_windows(x, taps, geometry)
        return np.moveaxis(windows, (1, *range(-rank, 0)), range(rank + 1))

    def position_count(self, patches: Array) -> int:
        return math.prod(patches.shape[len(self.shape) - 1 :])


def _transposed_windows(x: Array, taps: tuple[int, ...], geometry: dict[str, Any]) -> Array:
    """A transposed convolution is a convolution, flipped, over its input spread out with zeros.

    Automatic padding and `output_padding` are ignored: they only move the border a little.
    """
    rank = len(taps)
    strides = np.array(geometry.get("strides", [1] * rank))
    dilations = geometry.get("dilations", [1] * rank)
    spread = np.zeros((*x.shape[:2], *(np.array(x.shape[2:]) - 1) * strides + 1), x.dtype)
    spread[subscript(..., *(slice(None, None, step) for step in strides))] = x
    border = np.tile((np.array(taps) - 1) * dilations, 2) - geometry.get("pads", 0)
    window = Window(spread.shape[2:], taps, dilations=dilations, pads=list(border.clip(0)))
    return np.flip(window.patches(spread), window.axes)


def layers_of(graph: ir.Graph) -> list[Layer]:
    return [layer for node in graph if (layer := Layer.of(node))]
