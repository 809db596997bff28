"""Stepping through graphs, their subgraphs and the functions that they call."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.graph.reference import standard
from tensorkiln.graph.reference.arithmetic import OutOfRangeError, is_half
from tensorkiln.graph.reference.registry import Operator, canonical, find_operator
from tensorkiln.graph.reference.values import as_value, attribute_value, stored_array

Scope: TypeAlias = ChainMap[ir.Value, Any]
Kernel: TypeAlias = Callable[[Sequence[Any], Scope], Any]


@dataclass(frozen=True)
class Body:
    """A graph attribute as its operator sees it: call it with the graph's inputs."""

    graph: ir.Graph
    interpreter: Interpreter
    scope: Scope

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise ValueError(f"its body takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        bound = dict(zip(self.graph.inputs, inputs, strict=True))
        return self.interpreter.run_graph(self.graph, self.scope.new_child(bound))


@dataclass
class Interpreter:
    """Runs the nodes of one model, or of one call of a function with the attributes `passed`."""

    opsets: Mapping[str, int]
    functions: Mapping[ir.OperatorIdentifier, ir.Function] = field(default_factory=dict)
    passed: Mapping[str, ir.Attr] = field(default_factory=dict)
    kept: dict[ir.Value, Any] = field(default_factory=dict)
    _kernels: dict[ir.Node, Kernel] = field(default_factory=dict)
    _lifetimes: dict[ir.Graph, dict[ir.Node, list[ir.Value]]] = field(default_factory=dict)

    def run_graph(self, graph: ir.Graph, scope: Scope) -> list[Any]:
        if graph not in self._lifetimes:
            self._lifetimes[graph] = _last_uses(graph)
        self._keep(graph.inputs, scope)
        for node, finished in self._lifetimes[graph].items():
            inputs = [read(value, scope) for value in node.inputs]
            scope.update(zip(node.outputs, self.run_node(node, inputs, scope), strict=True))
            self._keep(node.outputs, scope)
            for value in finished:
                del scope[value]
        return [read(value, scope) for value in graph.outputs]

    def run_node(self, node: ir.Node, inputs: Sequence[Any], scope: Scope) -> list[Any]:
        try:
            if node not in self._kernels:
                self._kernels[node] = self._kernel(node)
            results = self._kernels[node](inputs, scope)
            return self._conformed(node, inputs, results)
        except (Error, RecursionError):
            raise
        except Exception as error:  # NumPy and `onnx.reference` raise every kind
            explained = _explained(error, node, inputs)
            explained.node = _name(node)
            raise explained from error

    def unknown_nodes(self, node: ir.Node) -> Iterator[ir.Node]:
        """The node if it cannot be evaluated, and all such nodes in its subgraphs."""
        key = self._key(node)
        if not (
            node.op_identifier() in self.functions
            or find_operator(*key)
            or standard.find_class(*key)
            or standard.has_body(standard.find_schema(*key))
        ):
            yield node
        for inner in inner_nodes(node):
            yield from self.unknown_nodes(inner)

    def _keep(self, values: Sequence[ir.Value], scope: Scope) -> None:
        for value in values:
            if value in self.kept:
                self.kept[value] = read(value, scope)

    def _key(self, node: ir.Node) -> tuple[str, str, int]:
        domain = canonical(node.domain)
        newest = 1 if domain else onnx.defs.onnx_opset_version()
        opset = self.opsets.get(domain) or self.opsets.get(domain or "ai.onnx") or newest
        return domain, node.op_type, opset

    def _kernel(self, node: ir.Node) -> Kernel:
        key = self._key(node)
        attributes = dict(self._attributes(node))
        if (function := self.functions.get(node.op_identifier())) is not None:
            return self._function_kernel(function, attributes)
        if operator := find_operator(*key):
            return self._operator_kernel(operator, node, attributes)
        if runner := standard.find_class(*key):
            run = standard.instantiate(runner, node, attributes.values(), self.opsets)
            return lambda inputs, _: run(*inputs)
        if (schema := standard.find_schema(*key)) and standard.has_body(schema):

            def expand(inputs: Sequence[Any], scope: Scope) -> Any:
                body = standard.function_body(schema, node, attributes.values(), inputs)
                return self._function_kernel(body, attributes)(inputs, scope)

            return expand
        raise unsupported([node])

    def _attributes(self, node: ir.Node) -> Iterator[tuple[str, ir.Attr]]:
        for name, attribute in node.attributes.items():
            if not attribute.is_ref():
                yield name, attribute
            elif (given := self.passed.get(attribute.ref_attr_name or "")) is not None:
                yield name, ir.Attr(name, given.type, given.value)

    def _function_kernel(self, function: ir.Function, attributes: Mapping[str, ir.Attr]) -> Kernel:
        defaults = {
            name: default
            for name, default in function.attributes.items()
            if default.value is not None
        }
        opsets = {**self.opsets, **function.opset_imports}
        callee = Interpreter(opsets, self.functions, {**defaults, **attributes})

        def call(inputs: Sequence[Any], _: Scope) -> Any:
            bound: dict[ir.Value, Any] = dict.fromkeys(function.inputs)
            bound.update(zip(function.inputs, inputs, strict=False))
            return tuple(callee.run_graph(function.graph, ChainMap(bound)))

        return call

    def _operator_kernel(
        self, operator: Operator, node: ir.Node, attributes: Mapping[str, ir.Attr]
    ) -> Kernel:
        keywords = {name: attribute_value(attribute) for name, attribute in attributes.items()}
        context = {"opset": self._key(node)[2], "output_count": len(node.outputs)}
        keywords = {name: context[name] for name in operator.context} | keywords
        graphs = {name: value for name, value in keywords.items() if isinstance(value, ir.Graph)}

        def call(inputs: Sequence[Any], scope: Scope) -> Any:
            bodies = {name: Body(graph, self, scope) for name, graph in graphs.items()}
            function = functools.partial(operator.function, **{**keywords, **bodies})
            return _call_widened(function, inputs) if operator.widens else function(*inputs)

        return call

    def _conformed(self, node: ir.Node, inputs: Sequence[Any], results: Any) -> list[Any]:
        """One value for each output, in the element type that the schema ties it to."""
        count = len(node.outputs)
        values = [as_value(each) for each in (results if isinstance(results, tuple) else [results])]
        if any(output.name != "" for output in node.outputs[len(values) :]):
            raise ValueError(f"it has {count} outputs, but the operator gives {len(values)}")
        values = [*values, *[None] * count][:count]
        for position, source in enumerate(standard.type_sources(*self._key(node))[:count]):
            like = inputs[source] if source is not None and source < len(inputs) else None
            if isinstance(like, np.ndarray) and isinstance(values[position], np.ndarray):
                values[position] = values[position].astype(like.dtype, copy=False)
        return values


def read(value: ir.Value | None, scope: Scope) -> Any:
    if value is None:
        return None
    if value in scope:
        return scope[value]
    if value.const_value is None:
        raise ModelError(f"the value {value.name!r} is read before anything computes it")
    return stored_array(value.const_value)


def inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for graph in _subgraphs(node):
        yield from graph


def unsupported(nodes: Sequence[ir.Node]) -> UnsupportedError:
    groups: dict[str, list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(node)
    listing = ", ".join(
        f"{operator} (node {_name(first)!r}{f' and {len(rest)} more' if rest else ''})"
        for operator, (first, *rest) in groups.items()
    )
    return UnsupportedError(
        f"the evaluator has no definition, at the model's opsets, of {listing}",
        "Register a NumPy function for each, or export the model with standard operators.",
    )


def _subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.value


def _reads(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for graph in _subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from _reads(inner)


def _last_uses(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """Each node in order, with the graph's own values that nothing needs after it."""
    last: dict[ir.Value, ir.Node] = {}
    for node in graph:
        last.update((value, node) for value in _reads(node) if value is not None and value in last)
        last.update(dict.fromkeys(node.outputs, node))
    finished: dict[ir.Node, list[ir.Value]] = {node: [] for node in graph}
    outputs = set(graph.outputs)
    for value, node in last.items():
        if value not in outputs:
            finished[node].append(value)
    return finished


def _call_widened(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    half = next((array.dtype for array in inputs if is_half(array)), None)
    if half is None:
        return function(*inputs)
    results = function(*(array.astype(np.float32) if is_half(array) else array for array in inputs))
    first = next(each for each in inputs if is_half(each) or _is_float(each))
    return tuple(
        each.astype(first.dtype) if _is_float(each) else each
        for each in (results if isinstance(results, tuple) else [results])
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def _name(node: ir.Node) -> str:
    return node.name or next((output.name for output in node.outputs if output.name), "")


def _explained(error: BaseException, node: ir.Node, inputs: Sequence[Any]) -> Error:
    while error.__cause__ is not None:
        error = error.__cause__
    subject = f"{node.op_type} node {_name(node)!r}"
    if isinstance(error, NotImplementedError):
        return UnsupportedError(f"{subject} cannot be evaluated: {error}")
    if isinstance(error, MemoryError):
        return InputError(f"{subject} needs more memory than there is: {error}")
    if isinstance(error, IndexError) and "out of bounds for axis" in str(error):
        return InputError(f"{subject} was given an index out of range: {error}")
    if isinstance(error, OutOfRangeError):
        return InputError(f"{subject} was given {error}")
    operands = ", ".join(
        f"{each.dtype}{list(each.shape)}" if isinstance(each, np.ndarray) else type(each).__name__
        for each in inputs
    )
    return ModelError(f"{subject} cannot be evaluated on ({operands}): {error}")
