"""Translating a whole file, one operator after another."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers.tflite.file import Operator, Subgraph, Tensor, read
from tensorkiln.importers.tflite.graph import Graph, Order, Shared, channels_first, type_code
from tensorkiln.importers.tflite.registry import TRANSLATIONS, Channels, Numbers, Translation

_DOMAIN = "tflite"
_OPSET, _IR_VERSION = 21, 10
_ACTIVATION = "fused_activation_function"


def translate(content: bytes, label: str) -> onnx.ModelProto:
    subgraphs = read(content, label)
    try:
        graph = _main_graph(Shared(subgraphs, _fill))
    except ModelError as error:
        raise ModelError(f"{label} is not valid: {error}") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"{label} is not supported: {error}") from error
    kinds = {operator.kind for each in subgraphs for operator in each.operators}
    imports = [helper.make_opsetid("", _OPSET)]
    imports += [] if kinds <= set(TRANSLATIONS) else [helper.make_opsetid(_DOMAIN, 1)]
    return helper.make_model(
        graph, opset_imports=imports, ir_version=_IR_VERSION, producer_name="tensorkiln"
    )


def _main_graph(shared: Shared) -> onnx.GraphProto:
    graph, main = Graph(shared), shared.subgraphs[0]
    inputs = [(shared.fresh(tensor.name or "input"), tensor) for tensor in main.inputs]
    outputs = [(shared.fresh(tensor.name or "output"), tensor) for tensor in main.outputs]
    for name, tensor in inputs:
        graph.define(tensor, name)
    _fill(graph, main)
    inputs += [(name, tensor) for tensor, name in shared.states.items()]
    outputs += [(shared.fresh(f"{name}_next"), tensor) for tensor, name in shared.states.items()]
    for key, first in shared.initial.items():
        if (state := shared.variables.get(key)) in shared.states and not _is_zero(first):
            outputs.append((shared.fresh(f"{shared.states[state]}_initial"), first))
    for name, tensor in outputs:
        graph.expose(graph.stored(graph.aliases.get(tensor, tensor)), name)
    return graph.finish(
        [_declared(name, tensor, is_input=True) for name, tensor in inputs],
        [_declared(name, tensor, is_input=False) for name, tensor in outputs],
    )


def _is_zero(constant: Tensor) -> bool:
    zero = constant.quantization.zero_point[0] if constant.quantization else 0
    return bool(np.all(constant.data == zero))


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
