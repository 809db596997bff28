"""Translating a whole file, one operator after another."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers.states import OwnState, as_metadata
from tensorkiln.importers.tflite.control import variable_name
from tensorkiln.importers.tflite.file import Operator, Subgraph, Tensor, read
from tensorkiln.importers.tflite.graph import Graph, Order, Shared, channels_first, type_code
from tensorkiln.importers.tflite.registry import TRANSLATIONS, Channels, Numbers, Translation

_DOMAIN = "tflite"
_OPSET, _IR_VERSION = 21, 10
_ACTIVATION = "fused_activation_function"


class InnerTensor(NamedTuple):
    """Where a tensor of the file's main graph is in the translated graph."""

    # Its place among the file's tensors, which is what LiteRT's `get_tensor` takes.
    number: int
    value: str
    # The value is the file's tensor transposed by this permutation.
    order: Order


def translate(content: bytes, label: str) -> onnx.ModelProto:
    return _translated(content, label)[0]


def inner_tensors(content: bytes, label: str) -> list[InnerTensor]:
    """The results of the main graph's operators, in the order that they are computed."""
    graph = _translated(content, label)[1]
    main = graph.shared.subgraphs[0]
    numbers = {tensor: number for number, tensor in enumerate(main.tensors)}
    found = [(x, graph.computed(x)) for operator in main.operators for x in operator.outputs]
    return [InnerTensor(numbers[x], each[1], each[0]) for x, each in found if each]


def _translated(content: bytes, label: str) -> tuple[onnx.ModelProto, Graph]:
    subgraphs = read(content, label)
    graph = Graph(Shared(subgraphs, _fill))
    try:
        main, own = _main_graph(graph)
    except ModelError as error:
        raise ModelError(f"{label} is not valid: {error}") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"{label} is not supported: {error}") from error
    kinds = {operator.kind for each in subgraphs for operator in each.operators}
    imports = [helper.make_opsetid("", _OPSET)]
    imports += [] if kinds <= set(TRANSLATIONS) else [helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(
        main, opset_imports=imports, ir_version=_IR_VERSION, producer_name="tensorkiln"
    )
    helper.set_model_props(model, as_metadata(own))
    return model, graph


def _main_graph(graph: Graph) -> tuple[onnx.GraphProto, dict[str, OwnState]]:
    shared = graph.shared
    main = shared.subgraphs[0]
    inputs = [(shared.fresh(tensor.name or "input"), tensor) for tensor in main.inputs]
    outputs = [(shared.fresh(tensor.name or "output"), tensor) for tensor in main.outputs]
    # States have the first claim to a name, since options refer to them by it.
    taken = {x.name for x in main.tensors if x.is_variable}
    taken |= {variable_name(each) for each in main.operators if each.kind == "VAR_HANDLE"}
    inner = [x for each in main.operators for x in each.outputs if x not in main.outputs]
    shared.titles = {x: shared.fresh(x.name) for x in inner if x.name and x.name not in taken}
    for name, tensor in inputs:
        graph.define(tensor, name)
    _fill(graph, main)
    own = {}
    for tensor, name in shared.states.items():
        own[name] = OwnState(shared.fresh(f"{name}_next"), _first_value(shared, tensor))
        inputs.append((name, tensor))
        outputs.append((own[name].source, tensor))
    for name, tensor in outputs:
        graph.expose(graph.stored(graph.aliases.get(tensor, tensor)), name)
    for name, tensor in (*inputs, *outputs):
        graph.annotate(name, tensor)
    return graph.finish(
        [_declared(name, tensor, is_input=True) for name, tensor in inputs],
        [_declared(name, tensor, is_input=False) for name, tensor in outputs],
    ), own


def _first_value(shared: Shared, state: Tensor) -> Array:
    if shared.variables.get(state.name) is state and state.name in shared.initial:
        return shared.initial[state.name]
    # LiteRT fills an int8 state with its zero point, and a state of any other type with zeros.
    shifted = state.quantization if state.kind == "INT8" else None
    return np.array(shifted.zero_point[0] if shifted else 0, state.dtype)


def _declared(name: str, tensor: Tensor, is_input: bool) -> onnx.ValueInfoProto:
    def size(axis: int) -> int | str | None:
        if axis not in tensor.varying:
            return tensor.shape[axis]
        return None if not is_input else f"{name}_{axis}" if axis else "batch"

    # The file cannot tell a scalar result from one whose rank the converter did not know.
    shape = [size(axis) for axis in range(tensor.rank)] if is_input or tensor.rank else None
    return helper.make_tensor_value_info(name, type_code(tensor), shape)


def _fill(graph: Graph, subgraph: Subgraph) -> None:
    for operator in subgraph.operators:
        inputs = tuple(x and graph.aliases.get(x, x) for x in operator.inputs)
        graph.operator = dataclasses.replace(operator, inputs=inputs)
        where = operator.kind + (f" {operator.outputs[0].name!r}" if operator.outputs else "")
        try:
            _apply(graph, TRANSLATIONS.get(operator.kind, _AS_IT_IS))
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"in {where}, {error}") from error
        # A translation takes the right number and ranks of tensors for granted.
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{where} has tensors or options that do not fit it") from error


def _apply(graph: Graph, translation: Translation) -> None:
    operator = graph.operator
    graph.order = _order(graph, translation.channels)
    graph.raw = _takes_stored_numbers(operator, translation.numbers)
    wanted = inspect.signature(translation.function).parameters
    options = {key: value for key, value in operator.options.items() if key in wanted}
    results = translation.function(graph, *operator.inputs, **options)
    values = [results] if isinstance(results, str) else results
    # A translation that gives nothing has defined its results itself.
    for tensor, value in zip(operator.outputs, values, strict=bool(values)):
        if _ACTIVATION not in wanted and translation is not _AS_IT_IS:
            value = graph.activated(value, operator.options.get(_ACTIVATION, 0))
        stored = value if graph.raw else graph.quantized(value, tensor, graph.order)
        graph.define(tensor, stored, graph.order)


def _order(graph: Graph, channels: Channels) -> Order | None:
    if channels is Channels.LAST:
        return None
    rank = graph.result.rank
    if channels is Channels.EITHER:
        computed = [x for x in graph.operator.inputs if x is not None and x.data is None]
        alike = all(tensor.rank == rank for tensor in computed)
        if not alike or not any(map(graph.has_channels_first, computed)):
            return None
    return channels_first(rank)


def _takes_stored_numbers(operator: Operator, numbers: Numbers) -> bool:
    if numbers is not Numbers.MOVED:
        return numbers is Numbers.STORED
    tensors = [x for x in (*operator.inputs, *operator.outputs) if x and x.quantization]
    alike = len({(tensor.kind, tensor.quantization) for tensor in tensors}) <= 1
    return alike and not operator.options.get(_ACTIVATION)


def _foreign(g: Graph, *inputs: Tensor | None) -> list[str]:
    options = {key: value for key, value in g.operator.options.items() if _is_attribute(value)}
    return g.ops(g.operator.kind, len(g.operator.outputs), *inputs, domain=_DOMAIN, **options)


def _is_attribute(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | str)


_AS_IT_IS = Translation(_foreign, Channels.LAST, Numbers.REAL)
