"""Lowering a whole model: its inputs, its graph, and its outputs with their sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tensorkiln import dtypes, te
from tensorkiln.errors import UnsupportedError
from tensorkiln.flow import Region
from tensorkiln.loops.statements import Assign
from tensorkiln.lower.bindings import Binder, Bindings, dimension_name
from tensorkiln.lower.graphs import Lowering
from tensorkiln.lower.nodes import opset_of
from tensorkiln.lower.ports import as_stored, receive
from tensorkiln.ops.registry import OLDEST_OPSET
from tensorkiln.program import Port, Program
from tensorkiln.te import Dim, Size, Tensor
from tensorkiln.te.tensor import Constant


def lower(model: ir.Model, bindings: Bindings, note: Callable[[str], None]) -> Program:
    _refuse_old_opsets(model)
    with dtypes.strings_of(bindings.max_string):
        return _lower(model, bindings, note)


def _lower(model: ir.Model, bindings: Bindings, note: Callable[[str], None]) -> Program:
    binder = Binder(model.graph, bindings, note)
    lowering = Lowering(model.opset_imports, bindings.max_size)
    inputs, arguments = [], []
    for tensor in binder.tensors.values():
        if not isinstance(tensor, Constant):
            port, tensor = receive(lowering.region, tensor)
            inputs.append(port)
        arguments.append(tensor)
    results = lowering.main_graph(model.graph, arguments)
    outputs = [
        (value.name or "", result, [dimension_name(size) for size in value.shape or ()])
        for value, result in zip(model.graph.outputs, results, strict=True)
    ]
    return finish(lowering.region, inputs, outputs)


def finish(
    region: Region,
    inputs: Sequence[Tensor | Port],
    outputs: Sequence[tuple[str, Tensor, Sequence[str | None]]],
) -> Program:
    """Close a region into a program. Each output has a name, and maybe names for its sizes."""
    arguments = tuple(x if isinstance(x, Port) else Port(x.name, x, x.shape) for x in inputs)
    sizes = (size for port in arguments for size in port.shape)
    given = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Size)))
    reported: dict[Dim, Size] = {}

    def dimension(size: Dim, *wishes: str | None) -> Dim:
        if isinstance(size, int) or size in given:
            return size
        if size not in reported:
            taken = {each.name for each in (*given, *reported.values())}
            name = next(wish for wish in wishes if wish and wish not in taken)
            reported[size] = Size(name, max(size.lo, 0), size.hi)
            region.add(Assign(reported[size], size))
        return reported[size]

    ports = []
    for name, result, declared in outputs:
        stored = as_stored(result)
        destination = te.placeholder(stored.shape, stored.dtype, name)
        region.write(destination, stored)
        shape = tuple(
            dimension(size, *declared[axis : axis + 1], f"{name}_dim{axis}", f"dim{len(reported)}")
            for axis, size in enumerate(result.shape)
        )
        ports.append(Port(name, destination, shape, None if stored is result else result.dtype))
    return Program(arguments, tuple(ports), given, tuple(reported.values()), region.block)


def _refuse_old_opsets(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if not node.domain and (opset := opset_of(node, model.opset_imports)) < OLDEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {opset}, and the oldest supported is {OLDEST_OPSET}. "
                "Convert it with onnx.version_converter."
            )
