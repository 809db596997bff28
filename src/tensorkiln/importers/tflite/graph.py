"""The ONNX graph that translations write, and the values that stand for the file's tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType, Value

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.building import ANNOTATION, GraphBuilder
from tensorkiln.importers.tflite.file import Operator, Quantization, Subgraph, Tensor

# The file's axes, in the order that a value has them.
Order: TypeAlias = tuple[int, ...]
# A value, a tensor of the file, or a constant. A bare number is a float32.
Operand: TypeAlias = Value | Tensor | Array | np.generic | float

# Beyond the end of any axis.
FAR = np.iinfo(np.int64).max
OPSET = 21
# The fused activations.
RELU, RELU_N1_TO_1, RELU6, TANH = range(1, 5)
CLAMPS = {RELU_N1_TO_1: (-1.0, 1.0), RELU6: (0.0, 6.0)}
_ACTIVATIONS = {RELU: "Relu", TANH: "Tanh"}


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def _in_order(array: Array, order: Order) -> Array:
    return np.expand_dims(array, tuple(range(len(order) - array.ndim))).transpose(order)


def type_code(tensor: Tensor) -> DataType:
    return DataType.from_numpy(tensor.dtype)


@dataclass
class Shared:
    """What the graphs of one model have in common."""

    subgraphs: Sequence[Subgraph]
    # Translates the operators of a subgraph into a graph.
    fill: Callable[[Graph, Subgraph], None]
    # Whether quantized operators become standard ONNX, and not fixed-point arithmetic.
    standard: bool
    # Whether other scales must give the same nodes.
    replaceable: bool
    # The numbers of the subgraphs that are being translated, the outermost first.
    callers: list[int] = field(default_factory=list)
    # The signature that is being translated, and the names of the ports of all signatures.
    signature: str = ""
    port_names: set[str] = field(default_factory=set)
    # The model's inputs that carry something from one call to the next.
    states: dict[Tensor, Value] = field(default_factory=dict)
    # The tensor that stands for each resource variable, and the value that it starts from.
    variables: dict[str, Tensor] = field(default_factory=dict)
    initial: dict[str, Array] = field(default_factory=dict)
    # The names that are kept for the values of the main graph's inner tensors.
    titles: dict[Tensor, str] = field(default_factory=dict)
    # Each tensor that was given a value, with the operator that did it.
    defined: list[tuple[Operator, Tensor, Value]] = field(default_factory=list)


class Graph:
    """`operator`, `order` and `raw` say what is being translated, and on which form of values."""

    def __init__(self, shared: Shared, builder: GraphBuilder, parent: Graph | None = None) -> None:
        self.shared, self.builder, self.parent = shared, builder, parent
        self.operator: Operator = parent.operator if parent else Operator("", (), (), {})
        self.order: Order | None = None
        self.raw = False
        # Tensors that stand for others: widened constants, and the handles of variables.
        self.aliases: dict[Tensor, Tensor] = {}
        self.handles: dict[Tensor, str] = {}
        # A tensor's values by the order of their axes. The first is the one that was computed.
        self._values: dict[Tensor, dict[Order, Value]] = {}
        # The last node's results that stand for no tensor yet, and so may still be renamed.
        self._unclaimed: set[Value] = set()

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]

    def subgraph(self) -> Graph:
        return Graph(self.shared, self.builder.subgraph(), self)

    def op(self, kind: str, *inputs: Operand | None, **attributes: Any) -> Value:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(
        self, kind: str, count: int, /, *inputs: Operand | None, domain: str = "", **attributes: Any
    ) -> list[Value]:
        """Add a node with `count` results."""
        values = [None if x is None else self.value_of(x) for x in inputs]
        stem = self.result.name if self.operator.outputs else self.operator.kind
        name = f"{stem}/{kind}".lstrip("/")
        node = self.builder.node(kind, values, attributes, count, name=name, domain=domain)
        self._unclaimed = set(node.outputs)
        return list(node.outputs)

    def value_of(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Tensor):
            return (self.stored if self.raw else self.real)(operand, self.order)
        bare = not isinstance(operand, np.ndarray | np.generic)
        return self._constant(np.asarray(operand, np.float32 if bare else None), "constant")

    def stored(self, tensor: Tensor, order: Order | None = None) -> Value:
        """The tensor's own elements. A constant gains leading axes if `order` has more."""
        if tensor.codes is not None:
            return self.real(tensor.codes, order)
        order = order or tuple(range(tensor.rank))
        if tensor.data is not None:
            return self._constant(_in_order(tensor.data, order), tensor.name)
        if tensor.is_variable and tensor not in self._values:
            self._open_state(tensor)
        if tensor not in self._values:
            raise ModelError(f"nothing computes {tensor.name!r} before it is read")
        values = self._values[tensor]
        if order not in values:
            own, first = next(iter(values.items()))
            values[order] = self.op("Transpose", first, perm=[own.index(axis) for axis in order])
            self._unclaimed.clear()
        return values[order]

    def real(self, tensor: Tensor, order: Order | None = None) -> Value:
        """The numbers that the tensor stands for."""
        if tensor.data is not None and tensor.kind == "INT64" and tensor.quantization:
            # ONNX dequantizes nothing this wide.
            scaled = tensor.data * np.array(tensor.quantization.scale)
            return self._constant(scaled.astype(np.float32), tensor.name)
        return self.dequantized(self.stored(tensor, order), tensor, order)

    def dequantized(self, value: Value, like: Tensor, order: Order | None = None) -> Value:
        if blocks := like.blocks:
            order = order or tuple(range(like.rank))
            grid = [_in_order(x, order) for x in (blocks.scale, blocks.zero_point) if x is not None]
            axis = order.index(blocks.axis + len(order) - like.rank)
            return self.op("DequantizeLinear", value, *grid, axis=axis, block_size=blocks.size)
        if like.quantization is None:
            return value
        return self._convert("DequantizeLinear", value, like, order)

    def quantized(self, value: Value, like: Tensor, order: Order | None = None) -> Value:
        if like.quantization is None:
            return value
        if like.dtype.itemsize <= 2:
            return self._convert("QuantizeLinear", value, like, order)
        (scale,), (zero_point,) = like.quantization.scale, like.quantization.zero_point
        steps = self.op("Round", self.op("Div", value, scale))
        return self.op("Cast", self.op("Add", steps, zero_point), to=type_code(like))

    def activated(self, value: Value, function: int) -> Value:
        if function in CLAMPS:
            dtype = np.float32 if self.result.quantization else self.result.dtype
            return self.op("Clip", value, *(np.array(end, dtype) for end in CLAMPS[function]))
        if function and function not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation has the number {function}")
        return self.op(_ACTIVATIONS[function], value) if function else value

    def define(self, tensor: Tensor, value: Value, order: Order | None = None) -> None:
        if tensor.is_variable and tensor not in self._values:
            self._open_state(tensor)
        plain = tuple(range(tensor.rank))
        order = order or plain
        if value in self._unclaimed and (title := self.shared.titles.pop(tensor, None)):
            fresh = self.builder.names.fresh
            value.name = title if order == plain else fresh(f"{title}/channels_first")
        self._unclaimed.discard(value)
        self._values[tensor] = {order: value}
        self.shared.defined.append((self.operator, tensor, value))

    def computed(self, tensor: Tensor) -> tuple[Order, Value] | None:
        """The value that was computed for a tensor, and the order of its axes."""
        return next(iter(self._values.get(tensor, {}).items()), None)

    def has_channels_first(self, tensor: Tensor) -> bool:
        orders = self._values.get(tensor, ())
        return tensor.rank > 2 and next(iter(orders), None) == channels_first(tensor.rank)

    def axis(self, axis: int, rank: int) -> int:
        """Where an axis of the file is in the values of this translation. Rank 0 is unknown."""
        if not rank:
            return axis
        if not -rank <= axis < rank:
            raise ModelError(f"it has no axis {axis}")
        return self.order.index(axis % rank) if self.order else axis % rank

    def known(self, tensor: Tensor) -> Array:
        if tensor.data is None:
            raise UnsupportedError(f"{tensor.name!r} must be a constant")
        return tensor.data

    def int64(self, tensor: Tensor) -> Value:
        """Sizes, axes or indices, in the type that ONNX wants."""
        if tensor.data is not None:
            return self._constant(tensor.data.astype(np.int64), tensor.name)
        return self.op("Cast", self.stored(tensor), to=DataType.INT64)

    def indices(self, tensor: Tensor) -> Value:
        """LiteRT refuses a negative index, so it must not count from the end as in ONNX."""
        if tensor.data is not None:
            if (tensor.data < 0).any():
                raise ModelError("it has a negative index")
            return self.int64(tensor)
        given = self.stored(tensor)
        if tensor.kind == "INT64":
            return self.op("Where", self.op("Less", given, np.int64(0)), np.int64(FAR), given)
        return self.op("Cast", self.op("Cast", given, to=DataType.UINT32), to=DataType.INT64)

    def size(self, value: Value, axis: int) -> Value:
        """One size as a vector. The file's own sizes will not do: the user may choose others."""
        return self.op("Gather", self.op("Shape", value), ints(axis))

    def as_result(self, value: Value, number: int = 0) -> Value:
        return self.op("Cast", value, to=type_code(self.operator.outputs[number]))

    def annotate(self, port: Value, tensor: Tensor) -> None:
        """Record the scale and zero point of a port, whose codes the graph may only move."""
        if (quantization := tensor.quantization) is None or len(quantization.scale) > 1:
            return
        scale = np.array(quantization.scale[0], np.float32)
        zero_point = tensor.code(quantization.zero_point[0])
        port.meta[ANNOTATION] = {
            "SCALE_TENSOR": self._constant(scale, f"{port.name}/scale").name,
            "ZERO_POINT_TENSOR": self._constant(zero_point, f"{port.name}/zero_point").name,
        }

    def _constant(self, array: Array, name: str) -> Value:
        return self.builder.constant(array, name or "constant")

    def _convert(self, kind: str, value: Value, like: Tensor, order: Order | None) -> Value:
        assert like.quantization is not None
        scale = np.array(like.quantization.scale, np.float32)
        zero_point = np.array(like.quantization.zero_point, like.dtype)
        if scale.size == 1:
            return self.op(kind, value, scale[0], zero_point.reshape(()))
        axis = like.quantization.axis
        axis = order.index(axis + len(order) - like.rank) if order else axis
        return self.op(kind, value, scale, zero_point, axis=axis)

    def _open_state(self, tensor: Tensor) -> None:
        if self.parent is not None:
            raise UnsupportedError(f"the state {tensor.name!r} is used inside a branch or loop")
        name = tensor.name or "state"
        # States of one name are shared by the signatures, and a layer's own state is not.
        if self.shared.signature and self.shared.variables.get(name) is not tensor:
            name = f"{self.shared.signature}/{name}"
        self.shared.states[tensor] = state = self.builder.value(name)
        self._values[tensor] = {tuple(range(tensor.rank)): state}


def bias_of(bias: Tensor | None, x: Tensor, weights: Tensor) -> Tensor | None:
    """An integer bias counts in the steps of the products, whatever scale the file gives it."""
    if bias is None or bias.dtype.kind != "i" or not (x.quantization and weights.quantization):
        return bias
    scale = np.float32(x.quantization.scale[0]) * np.array(weights.quantization.scale, np.float32)
    quantization = Quantization(tuple(scale.tolist()), (0,) * scale.size)
    return dataclasses.replace(bias, quantization=quantization)
