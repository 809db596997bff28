"""Running a graph, or one node of it, with NumPy."""

from __future__ import annotations

import contextlib
import difflib
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph.reference.interpreter import Interpreter, read, unsupported
from tensorkiln.graph.reference.values import as_value, bind_inputs


def evaluate(
    model: ir.Model, inputs: Mapping[str, Any], keep: Sequence[str] = ()
) -> dict[str, Any]:
    """The model's outputs by name, in its order, and then the inner values in `keep`.

    A value inside a loop is that of the last iteration; one in a branch not taken is None.
    """
    _check_supported(model)
    wanted = _find_values(model, [keep] if isinstance(keep, str) else keep)
    interpreter = Interpreter(model.opset_imports, model.functions)
    with _quietly():
        scope = ChainMap(bind_inputs(model.graph, inputs))
        for value in wanted:
            interpreter.kept[value] = read(value, scope) if value.is_initializer() else None
        try:
            outputs = interpreter.run_graph(model.graph, scope)
        except RecursionError:
            raise ModelError("the model's local functions call each other without end") from None
    results = [*zip(model.graph.outputs, outputs, strict=True), *interpreter.kept.items()]
    return {value.name or "": _detached(result) for value, result in results}


def evaluate_node(node: ir.Node, opsets: Mapping[str, int], inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs for one value, or None, at each of its inputs.

    The results may be read-only views of the inputs. What a subgraph captures must be constant.
    """
    with _quietly():
        return Interpreter(opsets).run_node(node, [as_value(each) for each in inputs], ChainMap())


def supports(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether the node's operator, and every operator in its subgraphs, is defined here."""
    return next(Interpreter(opsets).unknown_nodes(node), None) is None


def _check_supported(model: ir.Model) -> None:
    unknown: list[ir.Node] = []
    bodies, called = [model.graph], set()
    for graph in bodies:
        interpreter = Interpreter({**model.opset_imports, **graph.opset_imports}, model.functions)
        unknown.extend(found for node in graph for found in interpreter.unknown_nodes(node))
        for identifier in (node.op_identifier() for node in graph.all_nodes()):
            if identifier in model.functions and identifier not in called:
                called.add(identifier)
                bodies.append(model.functions[identifier].graph)
    if unknown:
        raise unsupported(unknown)


def _find_values(model: ir.Model, names: Sequence[str]) -> list[ir.Value]:
    values: dict[str, ir.Value] = {}
    for graph in model.graphs() if names else ():
        computed = (output for node in graph for output in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *computed):
            if value.name:
                values.setdefault(value.name, value)
    for name in names:
        if name not in values:
            close = difflib.get_close_matches(str(name), values, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"the model has no value named {name!r} to keep.{hint}")
    return [values[name] for name in names]


def _detached(value: Any) -> Any:
    """A copy that shares no memory with an input, a weight or another result."""
    if isinstance(value, list):
        return [_detached(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Overflow, NaN and division by zero are results like any other."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield
