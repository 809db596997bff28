"""Typed values over the graph builder, with folding, shared subexpressions and checks."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph.building import GraphBuilder
from tensorkiln.graph.signatures import NEWEST_OPSET
from tensorkiln.graph.traits import Trait, traits_of
from tensorkiln.importers.pytorch import opsets
from tensorkiln.importers.pytorch.failures import Line
from tensorkiln.importers.pytorch.values import (
    BOOL,
    FLOAT,
    INT64,
    Dims,
    Type,
    Value,
    op,
    refuse,
    reshape,
    tensor,
    unsqueeze,
)

OLDEST_OPSET = 9
_SMALL_BYTES = 256

# Rearranged weights are folded, since other tools expect a layer's weights to be initializers.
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
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ModelError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}")


class Builder:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._graph = GraphBuilder(opset)
        # New nodes are named after this: the path of the module that they come from.
        self.place = ""
        self._constants: dict[ir.Value, Value] = {}
        # Scoped: a subgraph may reuse outer values, but not the other way round.
        self._made: ChainMap[Hashable, list[Value]] = ChainMap()
        self._symbols: ChainMap[str, tuple[Value, int]] = ChainMap()
        # The model's names for PyTorch's symbols.
        self.size_names: dict[str, str] = {}
        # For each check in the current graph, a 0 whose computation fails unless the check holds.
        self._checks: list[Value] = []

    def fresh_name(self, wanted: str) -> str:
        return self._graph.names.fresh(wanted)

    def input(self, name: str, dtype: Type, dims: Dims) -> Value:
        return self.declare(Value(self._graph.value(name), dtype, dims), dims)

    def declare(self, value: Value, dims: Dims) -> Value:
        """Record the shape that PyTorch found for a value."""
        if value.constant is None:
            value.known_as(dims)
            sizes = [x if isinstance(x, int) else self.size_names.get(x or "") for x in dims]
            value.onnx.dtype, value.onnx.shape = value.dtype, ir.Shape(sizes)
            self.alias(value, dims)
        return value

    def alias(self, value: Value, dims: Dims) -> Value:
        """The same tensor, with what one trace knows of its shape."""
        value = Value(value.onnx, value.dtype, dims)
        for axis, symbol in enumerate(dims):
            if isinstance(symbol, str):
                self._symbols.setdefault(symbol, (value, axis))
        return value

    def require(self, condition: Value, what: str, line: Line | None) -> None:
        """Fail the run unless the condition holds.

        ONNX has no assertion, but every runtime rejects an index that is out of range.
        """
        if condition.constant is None or not condition.constant.all():
            label = f"check {what} at {line.without_folder()}" if line else f"check {what}"
            index = (~reshape(condition.to(BOOL), [])).to(INT64)
            [zero] = self.node("Gather", [tensor([0]), index], {}, [INT64], label=label)
            self._checks.append(zero.known_as(()))

    def checked(self, results: Sequence[Value]) -> list[Value]:
        """The results, of which the first now depends on the checks, so that they are kept."""
        first, *others = results
        if self._checks:
            zero = functools.reduce(op.Add, self._checks)
            first = op.Gather(unsqueeze(first, 0), zero).known_as(first.dims)
        return [first, *others]

    def constant(self, array: Array, name: str | None = None) -> Value:
        is_shared = name is None and array.nbytes <= _SMALL_BYTES
        made = self._graph.constant(array, name or "constant", shared=is_shared)
        dtype = ir.DataType.from_numpy(array.dtype)
        return self._constants.setdefault(made, Value(made, dtype, array.shape, array))

    def size(self, value: Value, axis: int) -> Value:
        """A varying size, read from the first tensor that has it."""
        if isinstance(symbol := value.dims[axis], str):
            value, axis = self._symbols.get(symbol, (value, axis))
        return op.Gather(op.Shape(value), axis).known_as(())

    def standard(
        self, name: str, count: int, given: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Value]:
        """Add an operator that is written for the modern opset, in its form at the target opset."""
        operator = opsets.modern(name)
        inputs = opsets.typed_inputs(operator, given)
        attributes = {key: item for key, item in attributes.items() if item is not None}
        key = (name, count, *inputs, *(f"{key}={item!r}" for key, item in attributes.items()))
        if key in self._made:
            return self._made[key]
        if (folded := self._folded(name, inputs, attributes)) is not None:
            return self._made.setdefault(key, [folded])
        types = opsets.output_types(operator, inputs, attributes, count)
        outputs = opsets.express(self, name, inputs, attributes, types)
        infer = functools.cache(lambda: opsets.output_dims(operator, inputs, attributes, count))
        for index, output in enumerate(outputs):
            if output.onnx.shape is None and output not in inputs:
                output.known_as(functools.partial(lambda index: infer()[index], index))
        if _is_repeatable(name, attributes):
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
        self._graph.main.opset_imports.setdefault(domain, version)
        inputs = [None if x is None else tensor(x) for x in given]
        guess = next((x.dtype for x in inputs if x is not None), FLOAT)
        return self.node(name, inputs, attributes, [guess] * count, domain)

    def node(
        self,
        name: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        types: Sequence[Type],
        domain: str = "",
        label: str | None = None,
    ) -> list[Value]:
        """Add this node, with no folding and no conversion between opsets."""
        label = label or (f"{self.place}/{name}" if self.place else name)
        operands = [None if x is None else x.onnx for x in inputs]
        settings = {key: _fixed(item) for key, item in attributes.items()}
        node = self._graph.node(name, operands, settings, len(types), name=label, domain=domain)

        def unknown() -> Dims:
            refuse(f"the shape of what {name} gives is not known")

        return [Value(x, dtype, unknown) for x, dtype in zip(node.outputs, types, strict=True)]

    def subgraph(
        self, inputs: Sequence[tuple[Type, Dims]], body: Callable[..., Sequence[Value]]
    ) -> ir.Graph:
        outer = self._graph, self._checks, self._made, self._symbols
        self._graph, self._checks = self._graph.subgraph(), []
        self._made, self._symbols = self._made.new_child(), self._symbols.new_child()
        try:
            formals = [self.input("argument", dtype, dims) for dtype, dims in inputs]
            results = [self.output(result) for result in self.checked(body(*formals))]
            return self._graph.finish([x.onnx for x in formals], [x.onnx for x in results])
        finally:
            self._graph, self._checks, self._made, self._symbols = outer

    def output(self, value: Value, name: str | None = None) -> Value:
        """A graph output. It gets an Identity unless a node here makes it."""
        producer = value.onnx.producer()
        is_free = (
            producer and producer.graph is self._graph.graph and "output" not in value.onnx.meta
        )
        result = value if is_free else self.node("Identity", [value], {}, [value.dtype])[0]
        result.onnx.meta["output"] = True
        result.onnx.name = name or result.onnx.name
        return self.declare(result, value.dims)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Model:
        self._graph.finish([x.onnx for x in inputs], [x.onnx for x in outputs])
        return self._graph.model()


def _fixed(setting: Any) -> Any:
    """An attribute cannot hold a size that varies, and `int` says so."""
    if isinstance(setting, list | tuple):
        return [_fixed(each) for each in setting]
    return int(setting) if isinstance(setting, int | Value) else setting


def _is_repeatable(name: str, attributes: Mapping[str, Any]) -> bool:
    """Whether two such nodes on the same inputs may be one."""
    is_random = Trait.RANDOM in traits_of(name)
    return not is_random and not any(
        isinstance(x, ir.Graph | np.ndarray) for x in attributes.values()
    )
