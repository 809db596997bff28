"""The traces of a module as one model: its inputs, weights, states, cases and outputs."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers import ranges, states
from tensorkiln.importers.pytorch import conditions, tensors
from tensorkiln.importers.pytorch.attributes import state_name
from tensorkiln.importers.pytorch.builder import Builder
from tensorkiln.importers.pytorch.cases import Case, Cases, Cover, user_inputs
from tensorkiln.importers.pytorch.conditions import Condition
from tensorkiln.importers.pytorch.domain import Place, default_name, range_of
from tensorkiln.importers.pytorch.values import Complex, Dims, Value, building, op, reshape, tensor
from tensorkiln.importers.pytorch.walking import Walker

log = logging.getLogger("tensorkiln")


def translate(
    cases: Cases,
    opset: int,
    input_names: Sequence[str],
    output_names: Sequence[str],
    variables: Collection[str],
) -> ir.Model:
    while True:
        cover, builder = cases.cover(), Builder(opset)
        token = building.set(builder)
        try:
            model = _Translation(cover, builder, variables).run(input_names, output_names)
        except UnsupportedError:
            if any(case.trace.error for case in cover.cases):
                continue
            raise
        finally:
            building.reset(token)
        if not cases.has_new_guards():
            break
    for warning in cover.warnings:
        log.warning("%s", warning)
    return model


class _Translation:
    def __init__(self, cover: Cover, builder: Builder, variables: Collection[str]) -> None:
        self._cover, self._builder, self._variables = cover, builder, variables
        # All cases have the inputs and the outputs of the first.
        self._program = cover.cases[0].program
        self._weights: dict[Any, Value | Complex] = {}
        # By their place among the flat arguments.
        self._inputs: dict[int, Value] = {}
        self._buffers: dict[str, Value] = {}
        self._size_names: dict[sympy.Expr, str] = {}

    def run(self, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
        builder, signature = self._builder, self._program.graph_signature
        self._declare_inputs(input_names)
        returned = self._returned()
        names = _chosen(list(returned.values()), output_names, "output")
        if clash := {*output_names} & {x.onnx.name for x in self._inputs.values()}:
            raise ModelError(f"{min(clash)!r} cannot name both an input and an output")
        wanted = dict(zip(returned, map(builder.fresh_name, names), strict=True))

        own = {}
        leaves = {node.name: leaf for leaf, node in enumerate(user_inputs(self._program))}
        seen = {signature.output_specs[index].arg.name for index in returned}
        for index, spec in enumerate(signature.output_specs):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                first = _stored(self._program, spec.target)
                state = self._input(state_name(spec.target), first, tensors.dims_of(first))
                self._buffers[spec.target] = state
                wanted[index] = builder.fresh_name(f"{state.onnx.name}_next")
                first = tensors.to_array(first).copy()
                own[state.onnx.name or ""] = states.OwnState(wanted[index], first)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION and spec.arg.name not in seen:
                changed = self._inputs[leaves[spec.target]]
                wanted[index] = builder.fresh_name(f"{changed.onnx.name}_next")
        for target in (spec.target for spec in signature.input_specs if spec.target):
            if state_name(target) in self._variables and target not in self._buffers:
                first = _stored(self._program, target)
                self._buffers[target] = self._input(
                    state_name(target), first, tensors.dims_of(first)
                )
        if not wanted:
            raise ModelError("the module returns no tensor, so there is nothing to export")

        variables = self._checked_variables()
        results = builder.checked(self._choice(self._cover.cases, variables, list(wanted)))
        outputs = [builder.output(*pair) for pair in zip(results, wanted.values(), strict=True)]
        model = builder.finish([*self._inputs.values(), *self._buffers.values()], outputs)
        model.metadata_props.update(states.as_metadata(own))
        bounds = {x: range_of(f, self._cover.ranges) for f, x in self._size_names.items()}
        ranges.record(model, bounds)
        return model

    def _declare_inputs(self, given_names: Sequence[str]) -> None:
        domain = self._cover.domain
        nodes = {
            leaf: node
            for leaf, node in enumerate(user_inputs(self._program))
            if isinstance(node.meta.get("val"), (torch.Tensor, *tensors.SYMBOLIC))
            or Place(leaf, None) in domain.sizes
        }
        names = _chosen([node.name for node in nodes.values()], given_names, "input")
        for (leaf, node), name in zip(nodes.items(), names, strict=True):
            dims = list(tensors.dims_of(node.meta["val"]))
            for axis in range(len(dims)):
                if (formula := domain.sizes.get(Place(leaf, axis))) is not None:
                    default = default_name(name, Place(leaf, axis))
                    size_name = formula.name if formula in domain.named else default
                    dims[axis] = self._size_names.setdefault(formula, size_name)
                elif isinstance(dims[axis], str):
                    # PyTorch keeps the symbol of a size that it has found to be 1.
                    dims[axis] = node.meta["val"].shape[axis].node.hint
            self._builder.size_names = {x: x for x in self._size_names.values()}
            self._inputs[leaf] = self._input(name, node.meta["val"], tuple(dims))

    def _input(self, name: str, example: Any, dims: Dims) -> Value:
        try:
            return self._builder.input(name, tensors.type_of(example), dims)
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {name!r} cannot be exported: {error}") from None

    def _checked_variables(self) -> dict[sympy.Symbol, Value]:
        """The variables of the domain, with checks of what names and ranges cannot say."""
        cover, domain = self._cover, self._cover.domain
        sizes = {}
        for place in domain.sizes:
            x = self._inputs[place.leaf]
            sizes[place] = x if place.axis is None else tensor(x.size(place.axis))
        variables: dict[sympy.Symbol, Value] = domain.solved(sizes)

        def require(condition: Condition) -> None:
            holds = conditions.as_nodes(condition.formula, variables)
            self._builder.require(holds, condition.text, condition.line)

        for place, formula in domain.sizes.items():
            if variables.get(formula) is not sizes[place]:
                size = sympy.Symbol(self._size_names.get(formula, str(formula)) + " ")
                variables[size] = sizes[place]
                require(Condition(sympy.Eq(size, formula)))
            if place.axis is None:
                lo, hi = range_of(formula, cover.ranges)
                require(Condition((formula >= lo) & (hi is None or formula <= hi)))
        if not cover.is_complete:
            first, *others = (each for case in cover.cases for each in case.alternatives)
            lines = (x.line for x in first if x.line)
            either = Condition(sympy.Or(*(case.formula for case in cover.cases)), next(lines, None))
            for condition in [either] if others else first:
                require(condition)
        return variables

    def _choice(
        self, cases: Sequence[Case], variables: dict[sympy.Symbol, Value], wanted: list[int]
    ) -> list[Value]:
        """The most general case comes first, and is what remains when no other holds."""
        *others, last = cases
        if not others:
            return self._case(last, wanted)
        arms = {
            "then_branch": self._builder.subgraph([], lambda: self._case(last, wanted)),
            "else_branch": self._builder.subgraph(
                [], lambda: self._choice(others, variables, wanted)
            ),
        }
        results = op.several(
            "If", len(wanted), conditions.as_nodes(last.formula, variables), **arms
        )
        for result, *arm_results in zip(results, *(x.outputs for x in arms.values()), strict=True):
            pairs = zip(*(x.shape or () for x in arm_results), strict=True)
            result.known_as(tuple(a if a == b and isinstance(a, int) else None for a, b in pairs))
        return results

    def _case(self, case: Case, wanted: list[int]) -> list[Value]:
        builder, program = self._builder, case.program
        nodes = program.graph.find_nodes(op="placeholder")
        given = {node: self._inputs.get(leaf) for leaf, node in enumerate(user_inputs(program))}
        arguments = []
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                arguments.append(self._weight(program, spec))
            elif (value := given[node]) is None:
                arguments.append(getattr(spec.arg, "value", None))
            else:
                arguments.append(self._as_traced(value, tensors.dims_of(node.meta["val"])))
        walker = Walker(builder)
        results = walker.run(program.graph_module, arguments)
        if error := walker.failures.as_error():
            # The model can do without any case but the first, and fail at its sizes.
            if case is not self._cover.cases[0]:
                case.trace.program, case.trace.error = None, error
            raise error
        builder.place = ""
        return [tensors.as_value(results[index]) for index in wanted]

    def _as_traced(self, value: Value, dims: Dims) -> Value:
        """An input with the sizes of one case, where those are PyTorch's symbols or numbers."""
        pairs = list(zip(dims, value.dims, strict=True))
        self._builder.size_names |= {
            a: b for a, b in pairs if isinstance(a, str) and isinstance(b, str)
        }
        if any(isinstance(traced, int) and traced != declared for traced, declared in pairs):
            sizes = [x if isinstance(x, int) else value.size(axis) for axis, x in enumerate(dims)]
            value = reshape(value, sizes)
        return self._builder.alias(value, dims)

    def _weight(self, program: ExportedProgram, spec: InputSpec) -> Any:
        stored = _stored(program, spec.target)
        if spec.target is None or not isinstance(stored, torch.Tensor):
            return stored
        if spec.target in self._buffers:
            return self._buffers[spec.target]
        # Tied weights are stored once.
        try:
            tensors.type_of(tensors.real_example(stored))
            layout = (
                stored.dtype,
                stored.shape,
                stored.stride(),
                stored.is_conj(),
                stored.is_neg(),
            )
            key = (stored.data_ptr(), *layout)
            if key not in self._weights:
                self._weights[key] = tensors.constant(stored, state_name(spec.target))
        except UnsupportedError as error:
            raise UnsupportedError(f"{spec.target} cannot be exported: {error}") from None
        return self._weights[key]

    def _returned(self) -> dict[int, str]:
        """The place among the graph's results of each that the module returns, and its name."""
        specs = self._program.graph_signature.output_specs
        places = [index for index, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
        paths = _paths(self._program.call_spec.out_spec)
        return {
            index: "_".join(path if path and not path[0].isdigit() else ["output", *path])
            for index, path in zip(places, paths, strict=True)
            if isinstance(getattr(specs[index].arg, "value", 0), int | float)
        }


def _stored(program: ExportedProgram, target: str | None) -> Any:
    return program.state_dict.get(target or "", program.constants.get(target or ""))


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
