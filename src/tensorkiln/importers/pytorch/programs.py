"""An exported program as a model: its inputs, weights, states and outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers import ranges, states
from tensorkiln.importers.pytorch import mutation, tensors
from tensorkiln.importers.pytorch.builder import Builder
from tensorkiln.importers.pytorch.tracing import tracing
from tensorkiln.importers.pytorch.values import Complex, Value, building
from tensorkiln.importers.pytorch.walking import Walker


@dataclass(frozen=True)
class Exported:
    model: ir.Model
    # For each buffer that the module changes: from its output to its input, and its value now.
    states: dict[str, str]
    initial: dict[str, Array]


def translate(
    program: ExportedProgram,
    opset: int,
    size_names: Mapping[str, str],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> Exported:
    if mutation.needs_functionalizing(program.graph_module):
        program = _functionalized(program)
    builder = Builder(opset)
    token = building.set(builder)
    try:
        exported = _Translation(program, builder).run(input_names, output_names)
    finally:
        building.reset(token)
    _name_sizes(exported.model, program, size_names)
    return exported


def _functionalized(program: ExportedProgram) -> ExportedProgram:
    try:
        with tracing():
            return cast(ExportedProgram, program.run_decompositions({}))
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot remove the in-place operators: {error}") from error


class _Translation:
    def __init__(self, program: ExportedProgram, builder: Builder) -> None:
        self._program, self._builder = program, builder
        self._signature = program.graph_signature
        self._weights: dict[Any, Value | Complex] = {}
        self._stored = {**program.state_dict, **program.constants}
        self._inputs: dict[str, Value] = {}
        self._buffers: dict[str, Value] = {}

    def run(self, input_names: Sequence[str], output_names: Sequence[str]) -> Exported:
        nodes = self._program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, self._signature.input_specs, strict=True))
        given = [x for x, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        varying = [
            x for x in given if isinstance(x.meta.get("val"), (torch.Tensor, *tensors.SYMBOLIC))
        ]
        names = _chosen([x.name for x in varying], input_names, "input")
        for node, name in zip(varying, names, strict=True):
            self._inputs[node.name] = self._input(name, node.meta["val"])
        returned = self._returned()
        names = _chosen(list(returned.values()), output_names, "output")
        if clash := {*output_names} & {x.onnx.name for x in self._inputs.values()}:
            raise ModelError(f"{min(clash)!r} cannot name both an input and an output")
        returned = dict(zip(returned, map(self._builder.fresh_name, names), strict=True))

        walker = Walker(self._builder)
        results = walker.run(self._program.graph_module, [*map(self._argument, specs.values())])
        walker.failures.check()
        self._builder.place = ""
        outputs = [self._output(results[index], name) for index, name in returned.items()]
        seen = [results[index] for index in returned]
        pairs = {}
        for spec, result in zip(self._signature.output_specs, results, strict=True):
            if spec.target in self._buffers:
                name = self._buffers[spec.target].onnx.name or ""
                outputs.append(self._output(result, self._builder.fresh_name(f"{name}_next")))
                pairs[outputs[-1].onnx.name or ""] = name
            elif spec.kind == OutputKind.USER_INPUT_MUTATION and result not in seen:
                name = self._inputs[spec.target or ""].onnx.name or ""
                outputs.append(self._output(result, self._builder.fresh_name(f"{name}_next")))
        if not outputs:
            raise ModelError("the module returns no tensor, so there is nothing to export")
        initial = {
            x.onnx.name or "": tensors.to_array(self._stored[target]).copy()
            for target, x in self._buffers.items()
        }
        inputs = [*self._inputs.values(), *self._buffers.values()]
        model = self._builder.finish(inputs, outputs)
        own = {name: states.OwnState(source, initial[name]) for source, name in pairs.items()}
        model.metadata_props.update(states.as_metadata(own))
        return Exported(model, pairs, initial)

    def _input(self, name: str, example: Any) -> Value:
        try:
            return self._builder.input(name, tensors.type_of(example), tensors.dims_of(example))
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {name!r} cannot be exported: {error}") from None

    def _output(self, result: Any, name: str) -> Value:
        return self._builder.output(tensors.as_value(result), name)

    def _argument(self, spec: InputSpec) -> Any:
        if spec.kind == InputKind.USER_INPUT:
            return self._inputs.get(spec.arg.name, getattr(spec.arg, "value", None))
        stored = self._stored.get(spec.target or "")
        if spec.target is None or not isinstance(stored, torch.Tensor):
            return stored
        if any(spec.target == output.target for output in self._signature.output_specs):
            self._buffers[spec.target] = self._input(spec.target, stored)
            return self._buffers[spec.target]
        # Tied weights are stored once.
        try:
            tensors.type_of(tensors.real_example(stored))
            key = (stored.data_ptr(), stored.dtype, stored.shape, stored.stride())
            if key not in self._weights:
                self._weights[key] = tensors.constant(stored, spec.target)
        except UnsupportedError as error:
            raise UnsupportedError(f"{spec.target} cannot be exported: {error}") from None
        return self._weights[key]

    def _returned(self) -> dict[int, str]:
        """The place among the graph's results of each that the module returns, and its name."""
        specs = self._signature.output_specs
        places = [index for index, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
        paths = _paths(self._program.call_spec.out_spec)
        return {
            index: "_".join(path if path and not path[0].isdigit() else ["output", *path])
            for index, path in zip(places, paths, strict=True)
            if isinstance(getattr(specs[index].arg, "value", 0), int | float)
        }


def _paths(structure: pytree.TreeSpec) -> list[list[str]]:
    """The keys that lead to each leaf of nested tuples, dicts and dataclasses."""
    if structure.is_leaf():
        return [[]]
    keys = getattr(structure.context, "_fields", structure.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]
    if not isinstance(keys, list | tuple) or len(keys) != structure.num_children:
        keys = range(structure.num_children)
    pairs = zip(keys, structure.children(), strict=True)
    return [[str(key), *path] for key, child in pairs for path in _paths(child)]


def _chosen(defaults: list[str], given: Sequence[str], kind: str) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise ModelError(f"{kind}_names must be a list of names")
    if len(given) > len(defaults) or len({*given}) < len(given):
        raise ModelError(f"{kind}_names must be at most {len(defaults)} different names")
    return [*given, *defaults[len(given) :]]


def _name_sizes(model: ir.Model, program: ExportedProgram, given: Mapping[str, str]) -> None:
    """Give PyTorch's symbols the user's names, and record the ranges that the program holds for."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value is not None:
                default = re.sub(r"\W", "_", f"{value.name}_dim{axis}")
                names.setdefault(size.value, given.get(size.value, default))
    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None and not value.shape.is_static():
                sizes = [x if isinstance(x, int) else names.get(x.value or "") for x in value.shape]
                value.shape = ir.Shape(sizes)
    ranges.record(
        model,
        {
            names[str(symbol)]: (max(int(x.lower), 0), int(x.upper) if x.upper.is_Integer else None)
            for symbol, x in program.range_constraints.items()
            if str(symbol) in names
        },
    )
