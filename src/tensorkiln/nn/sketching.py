"""A traced module as the bare ONNX graph that the rules of `quantize` read.

Each node has its operator's name, its operands and their types, and weights have their values.
That decides where quantizers go. The sketch cannot run.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.nn import Module
from torch.nn import functional as F

from tensorkiln.nn import arithmetic, movement
from tensorkiln.nn.preparation import works_in_place
from tensorkiln.nn.wrappers import WRAPPERS

_OPSET = 23
_UNKNOWN = "Unknown"

# Each ONNX operator, with the modules, functions and methods that export as it or one like it.
_SPELLINGS: dict[str, tuple[Any, ...]] = {
    "Conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d, arithmetic.DynamicConv2d, F.conv1d, F.conv3d),
    "ConvTranspose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "Gemm": (nn.Linear, arithmetic.DynamicLinear),
    "MatMul": (WRAPPERS["MatMul"], WRAPPERS["Bmm"]),
    "Add": (arithmetic.Add,),
    "Sub": (WRAPPERS["Subtract"],),
    "Mul": (arithmetic.Multiply,),
    "Concat": (movement.Concat,),
    "AveragePool": (
        *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, WRAPPERS["AvgPool2d"]),
        *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
        *(WRAPPERS["AdaptiveAvgPool2d"], WRAPPERS["Mean"]),
    ),
    "Relu": (nn.ReLU, "relu_"),
    "Clip": (nn.Hardtanh, torch.clamp, torch.clip, "clamp", "clip"),
    "Softmax": (nn.Softmax,),
    # The rules treat all functions of one element alike, and so all that only moves data.
    "Tanh": (
        *(nn.Tanh, nn.Sigmoid, nn.Hardsigmoid, nn.Hardswish, nn.LeakyReLU, nn.ELU, nn.CELU),
        *(nn.SELU, nn.GELU, nn.Mish, nn.Softplus, nn.Softsign, nn.SiLU, arithmetic.CustomSiLU),
        *(WRAPPERS[name] for name in ("Abs", "Erf", "Exponential", "Neg")),
    ),
    "Reshape": (
        *(nn.Flatten, nn.Unflatten, nn.PixelShuffle, nn.PixelUnshuffle, nn.ChannelShuffle),
        *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AdaptiveMaxPool2d, nn.ZeroPad2d),
        *(WRAPPERS[name] for name in ("Reshape", "Permute", "Tile", "Select", "IndexSelect")),
        *(WRAPPERS[name] for name in ("MaxPool2d", "AMax", "AMin")),
        *(movement.Expand, movement.StridedSlice, movement.ChannelShuffle, movement.CustomGather),
        *(movement.DepthToSpaceCRDMode, movement.DepthToSpaceDCRMode, operator.getitem),
        *(torch.transpose, torch.squeeze, torch.unsqueeze),
        *("transpose", "squeeze", "unsqueeze", "view", "reshape", "permute", "repeat"),
    ),
    "Split": (WRAPPERS["Split"], torch.chunk, torch.unbind, "chunk", "unbind"),
    "Resize": (nn.Upsample, WRAPPERS["Interpolate"]),
    "Pad": (WRAPPERS["Pad"],),
    "Identity": (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, F.dropout, "contiguous"),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_OPERANDS = {"Add": 2, "Sub": 2, "Mul": 2, "MatMul": 2, "Concat": None, "Conv": 3, "Gemm": 3}


@dataclass(frozen=True)
class Argument:
    """A constant that a call takes: a tensor of the module, or a number."""

    node: fx.Node
    position: int


@dataclass(frozen=True)
class Attribute:
    """A layer's "weight" or "bias", or its "input" if no graph holds the call."""

    layer: Module
    name: str


def is_layer(module: Module) -> bool:
    """Whether it multiplies by weights of its own, or looks them up."""
    is_table = isinstance(module, nn.Embedding)
    return is_table or (_kind_of(module) in _LAYERS and hasattr(module, "weight"))


def _kind_of(module: Module) -> str:
    return next((_KINDS[each] for each in type(module).__mro__ if each in _KINDS), _UNKNOWN)


class Sketch:
    """`places` says where in the module each value of `model` is, by its name."""

    def __init__(self) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET})
        self.model = ir.Model(graph, ir_version=10)
        self.places: dict[str, fx.Node | Argument | Attribute] = {}
        # The path of the module that each node calls, by the node's name.
        self.paths: dict[str, str] = {}
        # The source of each value that leaves no node when exported, or is a tuple of its parts.
        self.sources: dict[str, str] = {}

    def add_graph(
        self, traced: fx.GraphModule, types: Mapping[fx.Node, torch.dtype | None]
    ) -> None:
        """`types` has each node that gives tensors: with their type, if it is just one."""
        graph, values = self.model.graph, dict[fx.Node, ir.Value]()
        for node in traced.graph.nodes:
            if node.op == "output":
                graph.outputs.extend(values[x] for x in node.all_input_nodes if x in values)
            elif node in types and node.op != "get_attr":
                value = self._value(node.name, node, types[node])
                if node.op == "placeholder":
                    graph.inputs.append(value)
                else:
                    self._add_call(traced, node, value, values)
                values[node] = value

    def add_layer(self, path: str, layer: Module) -> None:
        """A layer that is called where no graph shows what comes before or after it."""
        source = self._value(f"{path}.input", Attribute(layer, "input"), torch.float32)
        self.model.graph.inputs.append(source)
        self.paths[f"{path}.call"] = path
        self._add_layer(layer, source, ir.val(f"{path}.call", ir.DataType.FLOAT))

    def _add_call(
        self,
        traced: fx.GraphModule,
        node: fx.Node,
        result: ir.Value,
        values: Mapping[fx.Node, ir.Value],
    ) -> None:
        module = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
        kind = _KINDS.get(node.target, _UNKNOWN) if module is None else _kind_of(module)
        self.paths[node.name] = str(node.target) if module is not None else node.name
        first: Any = node.args[0] if node.args else None
        if module is not None and is_layer(module) and first in values:
            self._add_layer(module, values[first], result)
            return
        given = node.args[: _OPERANDS.get(kind, 1)]
        operands = [self._operand(traced, node, n, values) for n in range(len(given))]
        missing = any(x is None and arg is not None for x, arg in zip(operands, given, strict=True))
        if missing or not operands or not _is_plain(traced, node, kind, module, values):
            kind, operands = _UNKNOWN, [values[x] for x in node.all_input_nodes if x in values]
        if kind == "Identity":
            self.sources[node.name] = str(first)
        elif kind == "Split":
            self.sources[node.name], result.type = str(first), values[first].type
        self._add_node(kind, operands, result, groups=1)

    def _operand(
        self, traced: Module, node: fx.Node, position: int, values: Mapping[fx.Node, ir.Value]
    ) -> ir.Value | None:
        given: Any = node.args[position]
        if isinstance(given, fx.Node):
            if given.op != "get_attr":
                return values.get(given)
            given = operator.attrgetter(str(given.target))(traced)
        if not isinstance(given, Tensor | float | int):
            return None
        constant = given if isinstance(given, Tensor) else torch.tensor(float(given))
        return self._constant(f"{node.name}.{position}", Argument(node, position), constant)

    def _add_layer(self, layer: Any, source: ir.Value, result: ir.Value) -> None:
        weights = [
            self._constant(f"{result.name}.{name}", Attribute(layer, name), getattr(layer, name))
            for name in ("weight", "bias")
            if getattr(layer, name, None) is not None
        ]
        if isinstance(layer, nn.Embedding):
            self._add_node("Gather", [*weights, source], result, 1)
        else:
            self._add_node(_kind_of(layer), [source, *weights], result, getattr(layer, "groups", 1))

    def _add_node(
        self, kind: str, operands: Sequence[ir.Value | None], result: ir.Value, groups: int
    ) -> None:
        attributes = {"Gemm": {"transB": 1}, "ConvTranspose": {"group": groups}}.get(kind, {})
        self.model.graph.append(
            ir.node(kind, operands, attributes, outputs=[result], name=result.name)
        )

    def _value(
        self, name: str, place: fx.Node | Argument | Attribute, dtype: torch.dtype | None
    ) -> ir.Value:
        self.places[name] = place
        return ir.val(name, ir.DataType.FLOAT if dtype == torch.float32 else ir.DataType.INT64)

    def _constant(self, name: str, place: Argument | Attribute, tensor: Tensor) -> ir.Value:
        value = self._value(name, place, tensor.dtype)
        is_float = tensor.dtype == torch.float32
        value.const_value = ir.Tensor(tensor.detach().cpu().numpy() if is_float else np.int64(0))
        self.model.graph.register_initializer(value)
        return value


def _is_plain(
    traced: Module, node: fx.Node, kind: str, module: Module | None, values: Collection[fx.Node]
) -> bool:
    """Whether the call's other arguments leave it the operator that its name suggests."""
    source = node.args[0]
    if works_in_place(traced, node) and isinstance(source, fx.Node) and _is_view(traced, source):
        # A quantizer makes a copy, so the change would not reach what the view is of.
        return False
    if kind == "Resize":
        return str(node.kwargs.get("mode", getattr(module, "mode", ""))).startswith("nearest")
    if kind == "Pad":
        return not any([*node.args[3:], node.kwargs.get("value")])
    if kind == "Clip":
        return node.all_input_nodes == [source]
    if kind in _OPERANDS:
        return (
            not any(x in values for x in node.kwargs.values() if isinstance(x, fx.Node))
            and "alpha" not in node.kwargs
        )
    return True


def _is_view(traced: Module, node: fx.Node) -> bool:
    if node.op == "call_module":
        return _kind_of(traced.get_submodule(str(node.target))) == "Reshape"
    return _KINDS.get(node.target) == "Reshape"
