"""Lowering a whole model: its inputs, its graph, and its outputs with their sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from tensorkiln import dtypes, limits, te
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.naming import dimension_name
from tensorkiln.graph.signatures import opset_of, schema_of
from tensorkiln.graph.traits import is_quantized
from tensorkiln.importers import ranges
from tensorkiln.loops.program import Port, Program
from tensorkiln.loops.statements import Assign
from tensorkiln.lower import containers
from tensorkiln.lower.bindings import Binder, Bindings
from tensorkiln.lower.caches import state_advice
from tensorkiln.lower.flow import Region, Value
from tensorkiln.lower.flow.values import content_of
from tensorkiln.lower.graphs import Lowering
from tensorkiln.lower.integers import Integers, float_nodes
from tensorkiln.lower.learned import learned_values
from tensorkiln.lower.ops.registry import OLDEST_OPSET
from tensorkiln.lower.ports import as_stored, receive
from tensorkiln.lower.states import States
from tensorkiln.te import Dim, Size, Tensor
from tensorkiln.te.tensor import Constant

_NODES_NAMED = 12


def lower(
    model: ir.Model, bindings: Bindings, note: Callable[[str], None], exact: bool = False
) -> Program:
    _refuse_old_opsets(model)
    with dtypes.strings_of(bindings.max_string), limits.rationing_tables():
        return _lower(model, bindings, note, exact)


def _lower(
    model: ir.Model, bindings: Bindings, note: Callable[[str], None], exact: bool
) -> Program:
    graph = model.graph
    integers = Integers(exact) if is_quantized(graph) else None
    lowering = Lowering(
        model.opset_imports, bindings.max_size, bindings.max_sequence, integers, exact
    )
    if bindings.replaceable:
        lowering.values.update(learned_values(graph))
    region = lowering.region
    states = States(model, bindings, region)
    inputs: list[Port] = []

    def argument(value: ir.Value, tensor: Tensor) -> Value:
        if isinstance(tensor, Constant):
            return tensor
        if value.name in states:
            return states.receive(tensor)
        optional, sequence, _ = containers.unwrapped(value.type)
        port, received = (
            containers.receive(region, tensor, optional=optional, sequence=sequence)
            if optional or sequence
            else receive(region, tensor)
        )
        inputs.append(port)
        return received

    binder = Binder(
        graph, bindings, note, ranges.recorded(model), lambda: state_advice(graph, states)
    )
    arguments = [argument(*pair) for pair in binder.tensors.items()]
    results, outputs = {}, []
    for value, result in zip(graph.outputs, lowering.main_graph(graph, arguments), strict=True):
        name = value.name or ""
        if value.type is not None and not isinstance(value.type, ir.OptionalType):
            with region.on_behalf_of(f"the output {name!r}"):
                result = content_of(result)
        results[name] = result
        if name not in states.sources:
            outputs.append((name, result, [dimension_name(size) for size in value.shape or ()]))
    program = finish(region, inputs, outputs, states.ports, states.next_sizes(results))
    states.update(results)
    floating = float_nodes(region.block) if integers else ()
    if floating:
        others = len(floating) - _NODES_NAMED
        rest = f", and {others} more under float_nodes in the .json file" * (others > 0)
        note(f"computed in floating point: {', '.join(floating[:_NODES_NAMED])}{rest}")
    return dataclasses.replace(program, body=region.block, float_nodes=floating)


def finish(
    region: Region,
    inputs: Sequence[Tensor | Port],
    outputs: Sequence[tuple[str, Value, Sequence[str | None]]],
    states: Sequence[Port] = (),
    next_sizes: Mapping[Size, Dim] | None = None,
) -> Program:
    """Make a program of a region. Each output has a name, and maybe names for its sizes."""
    arguments = tuple(x if isinstance(x, Port) else Port(x.name, x, x.shape) for x in inputs)
    sizes = (size for port in (*states, *arguments) for size in port.shape)
    given = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Size)))
    reported: dict[Dim, Size] = {}
    updated = {size: Size(f"next_{size.name}", size.lo, size.hi) for size in next_sizes or {}}
    for size, value in (next_sizes or {}).items():
        region.add(Assign(updated[size], te.as_index(value)))

    def dimension(size: Dim, *wishes: str | None) -> Dim:
        if isinstance(size, int) or (size in given and size not in updated):
            return size
        if size not in reported:
            taken = {each.name for each in (*given, *reported.values())}
            name = next(wish for wish in wishes if wish and wish not in taken)
            reported[size] = Size(name, max(size.lo, 0), size.hi)
            region.add(Assign(reported[size], size))
        return reported[size]

    ports = []
    for name, result, declared in outputs:
        if not isinstance(result, Tensor):
            ports.append(containers.send(region, name, result))
            continue
        stored = as_stored(result)
        destination = te.placeholder(stored.shape, stored.dtype, name)
        region.write(destination, stored)
        shape = tuple(
            dimension(size, *declared[axis : axis + 1], f"{name}_dim{axis}", f"dim{len(reported)}")
            for axis, size in enumerate(result.shape)
        )
        ports.append(Port(name, destination, shape, None if stored is result else result.dtype))
    return Program(
        inputs=arguments,
        outputs=tuple(ports),
        input_dims=given,
        output_dims=tuple(reported.values()),
        body=region.block,
        states=tuple(states),
        updated_dims=updated,
        context=tuple(Port(field, tensor, ()) for field, tensor in region.context.items()),
    )


def _refuse_old_opsets(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain or (opset := opset_of(node, model.opset_imports)) >= OLDEST_OPSET:
            continue
        # An operator that has not changed since means the same.
        schema = schema_of("", node.op_type, OLDEST_OPSET)
        if schema is None or schema.since_version > opset:
            raise UnsupportedError(
                f"the model uses opset {opset}, and the oldest supported is {OLDEST_OPSET}",
                "Convert it with onnx.version_converter.",
            )
