"""Branches, loops and resource variables."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers.tflite.file import Operator, Tensor
from tensorkiln.importers.tflite.graph import Graph, Shared, ints, type_code
from tensorkiln.importers.tflite.registry import Numbers, translates

as_stored = functools.partial(translates, numbers=Numbers.STORED)


def _call(g: Graph, number: int, arguments: Sequence[Value]) -> list[Value]:
    """Write a subgraph's operators into `g`, and give its results."""
    if number in g.shared.callers or not 0 < number < len(g.shared.subgraphs):
        raise ModelError(f"it cannot call the subgraph {number}")
    subgraph, before = g.shared.subgraphs[number], (g.operator, g.order, g.raw)
    for tensor, value in zip(subgraph.inputs, arguments, strict=True):
        g.define(tensor, value)
    g.shared.callers.append(number)
    g.shared.fill(g, subgraph)
    g.shared.callers.pop()
    g.operator, g.order, g.raw = before
    return [g.op("Identity", g.stored(g.aliases.get(x, x))) for x in subgraph.outputs]


def _typed(values: Sequence[Value], tensors: Sequence[Tensor]) -> Sequence[Value]:
    for value, tensor in zip(values, tensors, strict=True):
        value.dtype = type_code(tensor)
    return values


@as_stored("IF")
def if_(
    g: Graph, condition: Tensor, *inputs: Tensor, then_subgraph_index: int, else_subgraph_index: int
) -> list[Value]:
    arguments = list(map(g.value_of, inputs))

    def branch(number: int) -> ir.Graph:
        inner = g.subgraph()
        return inner.builder.finish([], _typed(_call(inner, number, arguments), g.operator.outputs))

    yes, no = branch(then_subgraph_index), branch(else_subgraph_index)
    return g.ops("If", len(g.operator.outputs), condition, then_branch=yes, else_branch=no)


@as_stored("WHILE")
def while_(
    g: Graph, *inputs: Tensor, cond_subgraph_index: int, body_subgraph_index: int
) -> list[Value]:
    def goes_on(graph: Graph, values: Sequence[Value]) -> Value:
        return graph.op("Reshape", *_call(graph, cond_subgraph_index, values), ints())

    inner, new = g.subgraph(), g.builder.value
    counters = [new("iteration", ir.DataType.INT64, ()), new("go", ir.DataType.BOOL, ())]
    carried = [new(f"{tensor.name}/carried", type_code(tensor)) for tensor in inputs]
    results = _call(inner, body_subgraph_index, carried)
    again = goes_on(inner, results)
    again.dtype, again.shape = ir.DataType.BOOL, ir.Shape(())
    body = inner.builder.finish([*counters, *carried], [again, *_typed(results, inputs)])
    first = list(map(g.value_of, inputs))
    return g.ops("Loop", len(inputs), None, goes_on(g, first), *first, body=body)


def variable_name(shared: Shared, handle: Operator) -> str:
    parts = handle.options.get("container"), handle.options.get("shared_name")
    name = "/".join(filter(None, parts)) or "variable"
    return f"{name}/state" if name in shared.port_names else name


def first_values(shared: Shared) -> dict[str, Array]:
    """What the subgraphs that are called once give to variables, whichever signature calls them."""
    calls = [x for graph in shared.subgraphs for x in graph.operators if x.kind == "CALL_ONCE"]
    names: dict[Tensor | None, str] = {}
    values = {}
    for number in {call.options.get("init_subgraph_index", 0) for call in calls}:
        if not 0 < number < len(shared.subgraphs):
            raise ModelError(f"CALL_ONCE cannot call the subgraph {number}")
        for operator in shared.subgraphs[number].operators:
            match operator.kind, operator.inputs, operator.outputs:
                case "VAR_HANDLE", _, (handle,):
                    names[handle] = variable_name(shared, operator)
                case "ASSIGN_VARIABLE", (handle, Tensor(data=np.ndarray() as data)), _ if (
                    handle in names
                ):
                    values[names[handle]] = data
                case _:
                    raise UnsupportedError("CALL_ONCE does more than give constants to variables")
    return values


@as_stored("VAR_HANDLE")
def var_handle(g: Graph) -> list[Value]:
    g.handles[g.result] = variable_name(g.shared, g.operator)
    return []


@as_stored("CALL_ONCE")
def call_once(g: Graph) -> list[Value]:
    """`first_values` has done its work."""
    return []


def _variable(g: Graph, handle: Tensor, like: Tensor) -> Tensor:
    name = g.handles[handle]
    state = dataclasses.replace(like, name=name, data=None, is_variable=True)
    return g.shared.variables.setdefault(name, state)


@as_stored("READ_VARIABLE")
def read_variable(g: Graph, handle: Tensor) -> Value:
    return g.stored(_variable(g, handle, g.result))


@as_stored("ASSIGN_VARIABLE")
def assign_variable(g: Graph, handle: Tensor, value: Tensor) -> list[Value]:
    g.define(_variable(g, handle, value), g.stored(value))
    return []
