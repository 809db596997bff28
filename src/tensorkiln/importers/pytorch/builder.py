"""A graph under construction: its nodes, constants and names, at one opset."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.importers.pytorch import older, schemas
from tensorkiln.importers.pytorch.values import FLOAT, Dims, Type, Value, op, refuse, tensor

OLDEST_OPSET = 9
_SMALL_BYTES = 256

# Rearranged weights are stored that way, as other tools expect of a layer's weights.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to: x.astype(to.numpy()) if x.nbytes <= _SMALL_BYTES else None,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, index, axis=0: x.take(index, axis) if index.size <= len(x) else None,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape),
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}


def check_opset(opset: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest:
        raise ModelError(f"the opset must be from {OLDEST_OPSET} to {newest}, not {opset!r}")


class Builder:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.opsets = {"": opset}
        # New nodes are named after this: the path of the module that they come from.
        self.place = ""
        self._nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._small: dict[Hashable, Value] = {}
        self._names: Counter[str] = Counter()
        # A subgraph sees what is made outside it, and hides what it makes.
        self._made: ChainMap[Hashable, list[Value]] = ChainMap()
        self._symbols: ChainMap[str, tuple[Value, int]] = ChainMap()

    def fresh_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._names[wanted] += 1
            name = f"{wanted}_{self._names[wanted]}"
        self._names[name] = 0
        return name

    def input(self, name: str, dtype: Type, dims: Dims) -> Value:
        return self.declare(Value(ir.Value(name=self.fresh_name(name)), dtype, dims), dims)

    def declare(self, value: Value, dims: Dims) -> Value:
        """Record the shape that PyTorch found for a value."""
        if value.constant is None:
            value.known_as(dims)
            value.onnx.dtype, value.onnx.shape = value.dtype, ir.Shape(dims)
            for axis, symbol in enumerate(dims):
                if isinstance(symbol, str):
                    self._symbols.setdefault(symbol, (value, axis))
        return value

    def constant(self, array: Array, name: str | None = None) -> Value:
        is_shared = name is None and array.nbytes <= _SMALL_BYTES
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else None
        if key in self._small:
            return self._small[key]
        name = self.fresh_name(name or "constant")
        stored = ir.Tensor(array, name=name)
        made = ir.Value(name=name, const_value=stored, type=ir.TensorType(stored.dtype))
        made.shape = stored.shape
        self._constants.append(made)
        value = Value(made, stored.dtype, array.shape, array)
        if is_shared:
            self._small[key] = value
        return value

    def size(self, value: Value, axis: int) -> Value:
        """A varying size, read from the first tensor that has it."""
        if isinstance(symbol := value.dims[axis], str):
            value, axis = self._symbols.get(symbol, (value, axis))
        return op.Gather(op.Shape(value), axis).known_as(())

    def standard(
        self, name: str, count: int, given: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Value]:
        """An operator in its modern form, as whatever says the same at this opset."""
        schema = schemas.modern(name)
        inputs = schemas.typed_inputs(schema, given)
        attributes = {key: item for key, item in attributes.items() if item is not None}
        key = (name, count, *inputs, *(f"{key}={item!r}" for key, item in attributes.items()))
        if key in self._made:
            return self._made[key]
        if (folded := self._folded(name, inputs, attributes)) is not None:
            return self._made.setdefault(key, [folded])
        types = schemas.output_types(schema, inputs, attributes, count)
        outputs = older.express(self, name, inputs, attributes, types)
        infer = functools.cache(lambda: schemas.output_dims(schema, inputs, attributes, count))
        for index, output in enumerate(outputs):
            if output.onnx.shape is None and output not in inputs:
                output.known_as(functools.partial(lambda index: infer()[index], index))
        if schemas.is_repeatable(name, attributes):
            self._made[key] = outputs
        return outputs

    def _folded(
        self, name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Value | None:
        arrays = [x.constant for x in inputs if x is not None]
        if name not in _FOLDS or any(array is None for array in arrays):
            return None
        if (result := _FOLDS[name](*arrays, **attributes)) is None:
            return None
        source = inputs[0].onnx.name if inputs[0] is not None else None
        return self.constant(np.asarray(result), source if result.nbytes > _SMALL_BYTES else None)

    def custom(
        self,
        domain: str,
        version: int,
        name: str,
        count: int,
        given: Sequence[Any],
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        """Its outputs get their types and shapes when they become an operator's results."""
        self.opsets.setdefault(domain, version)
        inputs = [None if x is None else tensor(x) for x in given]
        guess = next((x.dtype for x in inputs if x is not None), FLOAT)
        attributes = {key: item for key, item in attributes.items() if item is not None}
        return self.node(name, inputs, attributes, [guess] * count, domain)

    def node(
        self,
        name: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        types: Sequence[Type],
        domain: str = "",
    ) -> list[Value]:
        """Exactly this node."""
        label = self.fresh_name(f"{self.place}/{name}" if self.place else name)
        names = [label, *(self.fresh_name(label) for _ in types[1:])]
        operands = [None if x is None else x.onnx for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        node = ir.Node(
            domain,
            name,
            operands,
            schemas.attributes_of(attributes),
            outputs=[ir.Value(name=each) for each in names],
            name=label,
        )
        self._nodes.append(node)

        def unknown() -> Dims:
            refuse(f"the shape of what {name} gives is not known")

        return [Value(x, dtype, unknown) for x, dtype in zip(node.outputs, types, strict=True)]

    def subgraph(
        self, inputs: Sequence[tuple[Type, Dims]], body: Callable[..., Sequence[Value]]
    ) -> ir.Graph:
        outer = self._nodes, self._made, self._symbols
        self._nodes, self._made, self._symbols = [], outer[1].new_child(), outer[2].new_child()
        try:
            formals = [self.input("argument", dtype, dims) for dtype, dims in inputs]
            results = [self.output(result) for result in body(*formals)]
            return self._graph(formals, results, self.fresh_name("body"))
        finally:
            self._nodes, self._made, self._symbols = outer

    def output(self, value: Value, name: str | None = None) -> Value:
        """A value that a node of the current graph makes for this one output."""
        producer = value.onnx.producer()
        is_free = producer in self._nodes and "output" not in value.onnx.meta
        result = value if is_free else self.node("Identity", [value], {}, [value.dtype])[0]
        result.onnx.meta["output"] = True
        result.onnx.name = name or result.onnx.name
        return self.declare(result, value.dims)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Model:
        graph = self._graph(inputs, outputs, "main")
        for constant in self._constants:
            if constant.uses():
                graph.register_initializer(constant)
        graph.opset_imports.update(self.opsets)
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        return ir.Model(graph, ir_version=needed, producer_name="tensorkiln")

    def _graph(self, inputs: Sequence[Value], outputs: Sequence[Value], name: str) -> ir.Graph:
        graph = ir.Graph(
            [x.onnx for x in inputs], [x.onnx for x in outputs], nodes=self._nodes, name=name
        )
        for node in reversed(graph):
            if not any(output.uses() or output.is_graph_output() for output in node.outputs):
                graph.remove(node, safe=True)
        return graph
