"""Translating a whole file, one operator after another."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import onnx
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import GraphBuilder, Names, infer
from tensorkiln.graph.naming import Origin
from tensorkiln.importers.states import OwnState, as_metadata
from tensorkiln.importers.tflite.control import first_values, variable_name
from tensorkiln.importers.tflite.file import Operator, Subgraph, Tensor, read, signatures
from tensorkiln.importers.tflite.graph import (
    CLAMPS,
    OPSET,
    RELU,
    Graph,
    Order,
    Shared,
    channels_first,
    type_code,
)
from tensorkiln.importers.tflite.integers import Integers
from tensorkiln.importers.tflite.registry import (
    KERNELS,
    TRANSLATIONS,
    Channels,
    Numbers,
    Result,
    Translation,
)

_DOMAIN = "tflite"
_ACTIVATION = "fused_activation_function"
_ACTIVATION_NAMES = {1: "Relu", 2: "Clip", 3: "Relu6", 4: "Tanh"}

_Ports: TypeAlias = list[tuple[str, Tensor]]


class InnerTensor(NamedTuple):
    """Where a tensor of the file's main graph is in the translated graph."""

    # Its place among the file's tensors, which is what LiteRT's `get_tensor` takes.
    number: int
    value: str
    # The value is the file's tensor transposed by this permutation.
    order: Order


def translate(
    content: bytes,
    label: str,
    signature: str | None = None,
    standard: bool = False,
    replaceable: bool = False,
) -> onnx.ModelProto:
    """The file's first graph, or that of a signature, whose ports then have its names.

    A resource variable is a state of the same name in the graphs of all signatures. A `standard`
    graph has quantized operators in QDQ form, which other tools read but which rounds otherwise.
    A `replaceable` one takes no short cuts that other scales would rule out.
    """
    return ir.to_proto(_translated(content, label, signature, standard, replaceable)[0])


def inner_tensors(content: bytes, label: str, standard: bool = False) -> list[InnerTensor]:
    """The results of the main graph's operators, in the order that they are computed."""
    graph = _translated(content, label, None, standard)[1]
    main = graph.shared.subgraphs[0]
    numbers = {tensor: number for number, tensor in enumerate(main.tensors)}
    found = [(x, graph.computed(x)) for operator in main.operators for x in operator.outputs]
    alive = [(x, *each) for x, each in found if each and each[1].graph is not None]
    return [InnerTensor(numbers[x], value.name or "", order) for x, order, value in alive]


def _translated(
    content: bytes, label: str, signature: str | None, standard: bool, replaceable: bool = False
) -> tuple[ir.Model, Graph]:
    # Of two ports that the file calls `a`, the second is `a_2`.
    builder = GraphBuilder(OPSET, names=Names(first_suffix=2))
    graph = Graph(Shared(read(content, label), _fill, standard, replaceable), builder)
    entry = _entry(graph.shared, content, label, signature)
    try:
        model = builder.model(as_metadata(_main_graph(graph, *entry)))
        _check_types(graph.shared, model)
    except ModelError as error:
        error.locate(f"{label} is not valid")
        raise
    except UnsupportedError as error:
        error.locate(f"{label} is not supported")
        raise
    return model, graph


def _entry(
    shared: Shared, content: bytes, label: str, key: str | None
) -> tuple[Subgraph, _Ports, _Ports]:
    if key is None:
        main = shared.subgraphs[0]
        return main, [(x.name, x) for x in main.inputs], [(x.name, x) for x in main.outputs]
    known = signatures(content, label)
    if key not in known:
        remedy = f"Choose from {', '.join(known)}." if known else ""
        raise ModelError(f"{label} has no signature {key!r}", remedy)
    chosen = known[key]
    shared.signature, shared.callers = key, [chosen.subgraph]
    shared.port_names = {name for x in known.values() for name, _ in (*x.inputs, *x.outputs)}
    main = shared.subgraphs[chosen.subgraph]
    inputs, outputs = (
        [(name, main.tensors[number]) for name, number in side]
        for side in (chosen.inputs, chosen.outputs)
    )
    return main, inputs, outputs


def _main_graph(graph: Graph, main: Subgraph, taken: _Ports, given: _Ports) -> dict[str, OwnState]:
    shared, builder, fresh = graph.shared, graph.builder, graph.builder.names.fresh
    inputs = [(builder.value(name or "input"), tensor) for name, tensor in taken]
    results = [(fresh(name or "output"), tensor) for name, tensor in given]
    shared.initial = first_values(shared)
    # States have the first claim to a name, since options refer to them by it.
    states = {x.name for x in main.tensors if x.is_variable}
    states |= {variable_name(shared, x) for x in main.operators if x.kind == "VAR_HANDLE"}
    inner = [x for each in main.operators for x in each.outputs if x not in main.outputs]
    shared.titles = {x: fresh(x.name) for x in inner if x.name and x.name not in states}
    for value, tensor in inputs:
        graph.define(tensor, value)
    _fill(graph, main)
    own = {}
    for tensor, value in shared.states.items():
        state = OwnState(fresh(f"{value.name}_next"), _first_value(shared, tensor))
        own[value.name or ""] = state
        inputs.append((value, tensor))
        results.append((state.source, tensor))
    outputs = []
    for name, tensor in results:
        value = graph.op("Identity", graph.stored(graph.aliases.get(tensor, tensor)))
        value.name = name
        outputs.append((value, tensor))
    builder.finish(
        [_declared(graph, *port, is_input=True) for port in inputs],
        [_declared(graph, *port, is_input=False) for port in outputs],
    )
    return own


def _check_types(shared: Shared, model: ir.Model) -> None:
    """A kernel that gives another type than its translation does means something else."""
    facts = infer(model)
    for operator, tensor, value in shared.defined:
        found = facts[value].dtype
        if operator.kind and found is not None and found != type_code(tensor):
            raise UnsupportedError(
                f"{operator.kind} {tensor.name!r} has a result of type {tensor.kind}, which is "
                "not translated for its inputs",
                "Convert the model with other types.",
            )


def _first_value(shared: Shared, state: Tensor) -> Array:
    if shared.variables.get(state.name) is state and state.name in shared.initial:
        return shared.initial[state.name]
    # LiteRT fills an int8 state with its zero point, and a state of any other type with zeros.
    shifted = state.quantization if state.kind == "INT8" else None
    return state.code(shifted.zero_point[0] if shifted else 0)


def _declared(graph: Graph, port: ir.Value, tensor: Tensor, is_input: bool) -> ir.Value:
    def size(axis: int) -> int | str | None:
        if axis not in tensor.varying:
            return tensor.shape[axis]
        return None if not is_input else f"{port.name}_{axis}" if axis else "batch"

    if is_input or not tensor.may_lack_rank:
        port.shape = ir.Shape(map(size, range(tensor.rank)))
    port.dtype = type_code(tensor)
    graph.annotate(port, tensor)
    return port


def _fill(graph: Graph, subgraph: Subgraph) -> None:
    for operator in subgraph.operators:
        inputs = tuple(x and graph.aliases.get(x, x) for x in operator.inputs)
        graph.operator = dataclasses.replace(operator, inputs=inputs)
        where = operator.kind + (f" {operator.outputs[0].name!r}" if operator.outputs else "")
        try:
            _apply(graph, TRANSLATIONS.get(operator.kind, _AS_IT_IS))
        except (ModelError, UnsupportedError) as error:
            node = operator.outputs[0].name if operator.outputs else None
            raise error.kind(f"in {where}, {error.cause}", error.remedy, node=node) from error
        # A translation takes the right number and ranks of tensors for granted.
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{where} has tensors or options that do not fit it") from error
        for made in itertools.takewhile(lambda x: not Origin.of(x), reversed(graph.builder.graph)):
            _origin(operator).mark(made)


def _origin(operator: Operator) -> Origin:
    """For reports: CONV_2D with a fused RELU is Conv2D + Relu."""
    fused = _ACTIVATION_NAMES.get(operator.options.get(_ACTIVATION, 0))
    title = operator.kind.title().replace("_", "") + (f" + {fused}" if fused else "")
    return Origin(title, operator.outputs[0].name if operator.outputs else "")


def _apply(graph: Graph, translation: Translation) -> None:
    operator = graph.operator
    graph.order = _order(graph, translation.channels)
    if not graph.shared.standard and (codes := _in_integers(graph)) is not None:
        graph.define(graph.result, _value(codes), graph.order)
        return
    graph.raw = _takes_stored_numbers(operator, translation.numbers)
    wanted = inspect.signature(translation.function).parameters
    results = _call(graph, translation.function)
    values = [_value(x) for x in (results if isinstance(results, list) else [results])]
    # A translation that gives nothing has defined its results itself.
    for tensor, value in zip(operator.outputs, values, strict=bool(values)):
        if _ACTIVATION not in wanted and translation is not _AS_IT_IS:
            value = graph.activated(value, operator.options.get(_ACTIVATION, 0))
        stored = value if graph.raw else graph.quantized(value, tensor, graph.order)
        graph.define(tensor, stored, graph.order)


def _call(graph: Graph, function: Callable[..., Any]) -> Any:
    wanted = inspect.signature(function).parameters
    options = {key: value for key, value in graph.operator.options.items() if key in wanted}
    return function(graph, *graph.operator.inputs, **options)


def _value(result: Result) -> ir.Value:
    return result.in_graph if isinstance(result, Integers) else result


def _in_integers(graph: Graph) -> Result | None:
    """The result of TensorFlow Lite Micro's kernel, if it has one for these tensors."""
    operator = graph.operator
    if (kernel := KERNELS.get(operator.kind)) is None or not kernel.takes(operator):
        return None
    is_own = _ACTIVATION in inspect.signature(kernel.function).parameters
    if not is_own and operator.options.get(_ACTIVATION, 0) not in (0, RELU, *CLAMPS):
        return None
    graph.raw = True
    codes: Result | None = _call(graph, kernel.function)
    return codes


def _order(graph: Graph, channels: Channels) -> Order | None:
    if channels is Channels.LAST:
        return None
    rank = graph.result.rank
    if channels is Channels.EITHER:
        computed = [x for x in graph.operator.inputs if x is not None and not x.is_constant]
        alike = all(tensor.rank == rank for tensor in computed)
        if not alike or not any(map(graph.has_channels_first, computed)):
            return None
    return channels_first(rank)


def _takes_stored_numbers(operator: Operator, numbers: Numbers) -> bool:
    if numbers is not Numbers.MOVED:
        return numbers is Numbers.STORED
    if any(x and x.blocks for x in operator.inputs):
        return False
    tensors = [x for x in (*operator.inputs, *operator.outputs) if x and x.quantization]
    alike = len({(tensor.kind, tensor.quantization) for tensor in tensors}) <= 1
    return alike and not operator.options.get(_ACTIVATION)


def _foreign(g: Graph, *inputs: Tensor | None) -> list[ir.Value]:
    options = {key: value for key, value in g.operator.options.items() if _is_attribute(value)}
    return g.ops(g.operator.kind, len(g.operator.outputs), *inputs, domain=_DOMAIN, **options)


def _is_attribute(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | str)


_AS_IT_IS = Translation(_foreign, Channels.LAST, Numbers.REAL)
