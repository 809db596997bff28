"""Getting `ExportedProgram`s: from a module by `torch.export`, or from a .pt2 file."""

from __future__ import annotations

import contextlib
import copy
import io
import math
import os
import re
import traceback
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export import dynamic_shapes as specifications
from torch.export.pt2_archive._package import load_pt2
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_bool
from torch.utils import _pytree as pytree

from tensorkiln import plugins
from tensorkiln.errors import Error, ModelError, UnsupportedError
from tensorkiln.importers.pytorch import conditions, mutation, patches
from tensorkiln.importers.pytorch.attributes import Attributes
from tensorkiln.importers.pytorch.cases import Cases, Trace, user_inputs
from tensorkiln.importers.pytorch.conditions import Condition, formula_of
from tensorkiln.importers.pytorch.domain import (
    Domain,
    Place,
    Point,
    default_name,
    places_in,
    range_of,
)
from tensorkiln.importers.pytorch.failures import users_line
from tensorkiln.importers.pytorch.fingerprints import Numbering
from tensorkiln.importers.pytorch.rehearsal import rehearsed
from tensorkiln.importers.ranges import Range

_DATA_DEPENDENT = (
    "the module's Python code branches on the values of a tensor. "
    "Use torch.cond or torch.where, or state the fact with torch._check."
)


@contextlib.contextmanager
def cases_of(
    source: object,
    args: object,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    asked: Mapping[str, tuple[int, int]],
) -> Iterator[Cases]:
    """`asked` has the ranges that will be compiled, by the names of the sizes."""
    if isinstance(source, torch.nn.Module):
        if args is None and kwargs is None:
            raise ModelError("a PyTorch module needs example inputs", "Give args=(x, ...).")
        positional = () if args is None else args if isinstance(args, tuple | list) else (args,)
        examples = tuple(positional), dict(kwargs or {})
        module = after_own_eval(source)
        # A closure in a copy still reaches the original.
        with in_eval_mode(source), in_eval_mode(module):
            yield _Tracer(module, examples, dynamic_shapes, asked).cases()
        return
    program = program_of(source)
    if any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise ModelError("an exported program has its inputs already", "Give it no examples.")
    yield _only_case(program, asked)


def program_of(source: object) -> ExportedProgram:
    if not isinstance(source, ExportedProgram | str | os.PathLike | bytes):
        raise ModelError(
            "a PyTorch model is a torch.nn.Module, an ExportedProgram or a .pt2 file, "
            f"not {type(source).__name__}"
        )
    return source if isinstance(source, ExportedProgram) else _load(source)


def _load(source: str | os.PathLike[str] | bytes) -> ExportedProgram:
    label = "the model" if isinstance(source, bytes) else os.fspath(source)
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source)
    if isinstance(file, Path) and not file.is_file():
        raise ModelError(f"{label} is not a file", "Check the path.")
    if not zipfile.is_zipfile(file):
        raise ModelError(f"{label} is damaged or no .pt2 file", "Write it with torch.export.save.")
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith("models/model.json"):
                    used = re.findall(r"torch\.ops\.(\w+)\.", archive.read(name).decode())
                    plugins.load_torch_libraries(used)
        with patches.tracing():
            # `torch.export.load` calls this too, and hides why it fails.
            stream = io.BytesIO(source) if isinstance(source, bytes) else label
            return load_pt2(stream).exported_programs["model"]
    except Exception as error:
        raise ModelError(
            f"{label} cannot be read by PyTorch {torch.__version__}: {_summary(error)}\n"
            "Write it with this version's torch.export.save, and load any library of operators "
            "that it uses with --plugin."
        ) from error


def _only_case(program: ExportedProgram, asked: Mapping[str, tuple[int, int]]) -> Cases:
    """A program cannot be traced again, so all that it relies on is checked."""
    stated = program.range_constraints
    guards, signature = program._guards_code, program.module_call_graph[0].signature
    program = mutation.functionalized(program)
    nodes = user_inputs(program)
    inputs = [node.meta.get("val") for node in nodes]
    domain, trace = Domain(), Trace(program=program)
    point: Point = {}
    for place in places_in(inputs):
        size = place.of(inputs)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
            trace.shape_env = size.node.shape_env
            for symbol in size.node.expr.free_symbols - trace.variables.keys():
                variable = _variable(default_name(nodes[place.leaf].name, place), trace)
                bounds = stated.get(symbol) or size.node.shape_env.var_to_range[symbol]
                domain.ranges[variable] = _range(bounds.lower, bounds.upper)
                hint = size.node.shape_env.backed_var_to_val.get(symbol, bounds.lower)
                trace.variables[symbol], point[variable] = variable, max(int(hint), 0)
            domain.sizes[place] = trace.in_variables(size.node.expr)
    if domain.sizes:
        arguments = _by_name(program, inputs, signature and signature.forward_arg_names)
        with patches.symbolic_sizes():
            found = [conditions.parse(code, arguments) for code in guards]
            found += _squeezes(program)
        trace.assumed += [Condition(trace.in_variables(x.formula), x.line) for x in found]
    return Cases(domain, asked, point, [trace])


def _variable(name: str, trace: Trace) -> sympy.Symbol:
    taken = {str(each) for each in trace.variables.values()}
    return _variable(f"{name}_", trace) if name in taken else sympy.Symbol(name, integer=True)


def _range(lo: Any, hi: Any) -> Range:
    return int(max(lo or 0, 0)), int(hi) if sympy.sympify(hi or sympy.oo).is_Integer else None


def _by_name(program: ExportedProgram, inputs: list[Any], names: Sequence[str] | None) -> Any:
    """The arguments, under each name that a guard may have for them."""
    args, kwargs = program.call_spec.in_spec.unflatten(inputs)
    named = dict(zip(names or (), args, strict=False))
    starred: dict[str, dict[int, Any]] = {}
    for name, argument in named.items():
        if match := re.fullmatch(r"(.+)_(\d+)", name):
            starred.setdefault(match[1], {})[int(match[2])] = argument
    return {"flat_args": inputs, "kwargs": kwargs, **starred, **named, **kwargs}


def _squeezes(program: ExportedProgram) -> Iterator[Condition]:
    """PyTorch leaves no guard where it takes a squeezed size not to be 1."""
    for node in program.graph.nodes:
        examples = torch.fx.map_arg(node.args, lambda each: each.meta.get("val"))
        for size in patches.squeezed_sizes(node.target, examples):
            if isinstance(size, torch.SymInt) and size.node.hint not in (None, 1):
                line = users_line(node.meta.get("stack_trace") or "")
                yield Condition(sympy.Ne(size.node.expr, 1), line)


def after_own_eval(module: torch.nn.Module) -> torch.nn.Module:
    """A module's own `train` may change anything, even the weights, so a copy takes that call."""
    if not any(each.training and _has_own_modes(each) for each in module.modules()):
        return module
    try:
        evaluating = copy.deepcopy(module)
        evaluating.eval()
    except Exception as error:
        raise ModelError(
            f"the module is in training mode, and a copy cannot leave it: {_summary(error)}",
            "Call its eval() first.",
        ) from error
    return evaluating


@contextlib.contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    training = [each for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True


def _has_own_modes(module: torch.nn.Module) -> bool:
    methods = type(module).train, type(module).eval
    return any(not method.__module__.startswith("torch.") for method in methods)


def _summary(error: Exception) -> str:
    """PyTorch's message without its advice on logging."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return "\n".join(x for x in lines if x.strip() and not x.startswith("The error above occurred"))


def _explained(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    line = users_line("".join(traceback.format_tb(error.__traceback__)))
    where = f"\n  at {line}" if line else ""
    explained = (
        UnsupportedError(f"{_DATA_DEPENDENT}{where}")
        if type(error).__name__ == "GuardOnDataDependentSymNode"
        else ModelError(f"torch.export cannot capture the module: {_summary(error)}{where}")
    )
    explained.__cause__ = error
    return explained


class _Tracer:
    """Traces a module at any point of the domain that `dynamic_shapes` describes."""

    def __init__(
        self,
        module: torch.nn.Module,
        examples: tuple[tuple[Any, ...], dict[str, Any]],
        dynamic_shapes: Any,
        asked: Mapping[str, tuple[int, int]],
    ) -> None:
        self._module, self._asked, self._attributes = module, asked, Attributes(module)
        self._domain = Domain()
        # The variables of `Dim.AUTO` and `Dim.DYNAMIC`, and those of the first alone.
        self._unnamed: set[sympy.Symbol] = set()
        self._automatic: set[sympy.Symbol] = set()
        leaves, self._structure = pytree.tree_flatten(examples)
        # Tracing takes one tensor that is given twice for one input.
        leaves = pytree.tree_map_only(np.ndarray, torch.tensor, leaves)
        self._leaves = pytree.tree_map_only(torch.Tensor, torch.detach, leaves)
        try:
            if hasattr(dynamic_shapes, "dynamic_shapes"):
                dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *examples)
            if dynamic_shapes:
                with patches.quietly():
                    self._describe(dynamic_shapes)
        except Exception as error:
            raise _explained(error) from error

    def _describe(self, dynamic_shapes: Any) -> None:
        wrapper = specifications._IntWrapper
        marked = [wrapper(x) if type(x) is int else x for x in self._leaves]
        leaf_of = {id(leaf): index for index, leaf in enumerate(marked)}
        inputs = specifications._combine_args(self._module, *self._structure.unflatten(marked))
        dynamic_shapes = pytree.tree_map_only(str, _named_dim, dynamic_shapes)
        specifications._check_dynamic_shapes(inputs, dynamic_shapes)

        def describe(path: Any, leaf: Any, shape: Any) -> None:
            keys = [re.sub(r"\W+", "_", str(key)).strip("_") for key in path]
            name = "_".join(
                keys if isinstance(dynamic_shapes, dict) else [names[path[0].idx], *keys[1:]]
            )
            if isinstance(leaf, wrapper):
                self._add(Place(leaf_of[id(leaf)], None), shape, name)
            elif isinstance(leaf, torch.Tensor) and shape:
                for axis, dim in shape.items() if isinstance(shape, dict) else enumerate(shape):
                    self._add(Place(leaf_of[id(leaf)], axis % leaf.ndim), dim, name)

        names = list(inputs)
        if not isinstance(dynamic_shapes, dict):
            inputs = type(dynamic_shapes)(inputs.values())
        specifications._tree_map_with_path(describe, inputs, dynamic_shapes, tree_name="inputs")

    def _add(self, place: Place, dim: Any, input_name: str) -> None:
        domain = self._domain
        if isinstance(dim, int) and dim != place.of(self._leaves):
            raise ModelError(f"{default_name(input_name, place)} is not {dim} in the example")
        if isinstance(dim, Dim) and not isinstance(dim, specifications._StaticDim):
            root = getattr(dim, "root", dim)
            variable = sympy.Symbol(root.__name__, integer=True)
            domain.named.add(variable)
            formula, bounds = getattr(dim, "fn", lambda x: x)(variable), _range(root.min, root.max)
        elif isinstance(dim, type(Dim.AUTO)) and dim.type != Dim.STATIC.type:
            formula = variable = sympy.Symbol(default_name(input_name, place), integer=True)
            bounds = _range(dim.min, dim.max)
            if variable.name not in self._asked:
                self._unnamed.add(variable)
                if dim.type == Dim.AUTO.type:
                    self._automatic.add(variable)
        else:
            return
        if variable.name in self._asked:
            (lo, hi), (least, most) = self._asked[variable.name], bounds
            # A range that `dims` may not have is reported when the model is compiled.
            if least <= lo <= hi <= (hi if most is None else most):
                bounds = lo, hi
        if domain.ranges.setdefault(variable, bounds) != bounds:
            raise ModelError(f"the dimension {variable.name!r} is given two different ranges")
        domain.sizes[place] = sympy.sympify(formula)

    def cases(self) -> Cases:
        domain = self._domain
        given = {place: place.of(self._leaves) for place in domain.sizes}
        example = domain.solved(given)
        for place, formula in domain.sizes.items():
            if formula.xreplace(example) != given[place]:
                raise ModelError(f"the example's size {given[place]} does not fit {formula}")

        def nearest(least: int) -> Point:
            return {
                x: _clamped(size if x in self._automatic else max(size, least), domain.ranges[x])
                for x, size in example.items()
            }

        # A trace at sizes above 1 is the likeliest to hold for the others.
        point = nearest(2)
        traces = [self._trace(point, fixed_below=0)]
        if traces[0].error and min(nearest(0).values(), default=2) < 2:
            point = nearest(0)
            traces.append(self._trace(point))
        if error := traces[-1].error:
            raise error
        notes = self._adopt_equalities(traces, point)
        return Cases(domain, self._asked, point, traces, self._trace, notes)

    def _adopt_equalities(self, traces: list[Trace], point: Point) -> list[str]:
        """A size without a name may turn out to follow from others, or with `Dim.AUTO` be fixed."""
        domain, trace, notes = self._domain, traces[-1], []
        while equality := next(self._equalities(trace), None):
            variable, formula = equality
            if formula.is_number:
                notes.append(f"the module fixes {variable}: {trace.condition_on(variable)}")
            domain.sizes = {p: x.xreplace({variable: formula}) for p, x in domain.sizes.items()}
            del domain.ranges[variable], point[variable]
            for each in traces:
                each.substitute(variable, formula)
        for place, formula in list(domain.sizes.items()):
            if formula.is_number:
                self._leaves[place.leaf] = _resized(self._leaves, {place: int(formula)}, place.leaf)
                del domain.sizes[place]
        return notes

    def _equalities(self, trace: Trace) -> Iterator[tuple[sympy.Symbol, sympy.Expr]]:
        inputs = [node.meta.get("val") for node in user_inputs(trace.program)]
        sizes = self._domain.sizes.items()
        pairs = [(x, trace.in_variables(formula_of(place.of(inputs)))) for place, x in sizes]
        for condition in trace.conditions():
            if isinstance(equation := condition.formula, sympy.Eq):
                pairs += [x for x in (equation.args, equation.args[::-1]) if x[1].is_number]
        for variable, formula in pairs:
            candidates = self._automatic if formula.is_number else self._unnamed
            if variable in candidates and variable not in formula.free_symbols:
                yield variable, formula

    def _trace(self, point: Point, fixed_below: int = 2) -> Trace:
        """Sizes of 0 and 1 are plain numbers by default, so that all goes as in eager mode."""
        trace = self._attempt(point, fixed_below)
        while trace.program and self._attributes.find_states(trace.program, trace.written):
            trace = self._attempt(point, fixed_below)
        if trace.error and trace.variables and fixed_below:
            trace.is_invalid = self._attempt(point, math.inf).error is not None
        else:
            trace.is_invalid = trace.error is not None
        if trace.written:
            raise UnsupportedError(
                "`forward` writes to a tensor that is no attribute of the module",
                "If that is a state, give it to register_buffer.",
            )
        if trace.program and (changed := sorted(self._attributes.changed)):
            second = self._attempt(point, fixed_below, is_second_call=True)
            if isinstance(second.error, UnsupportedError):
                raise second.error
            numbering = Numbering()
            first_results, second_results = (
                each.program and numbering.of(each.program, each.size_formula, assertions=False)
                for each in (trace, second)
            )
            if first_results != second_results:
                self._attributes.refuse(changed)
        return trace

    def _attempt(self, point: Point, fixed_below: float, is_second_call: bool = False) -> Trace:
        trace = Trace()
        try:
            program = self._export(trace, point, fixed_below, is_second_call)
            trace.written = mutation.written_constants(program)
            trace.program = program if trace.written else mutation.functionalized(program)
        except Exception as error:
            trace.error = _explained(error)
        return trace

    def _export(
        self, trace: Trace, point: Point, fixed_below: float, is_second_call: bool
    ) -> ExportedProgram:
        """It notes its symbols and assumptions in `trace`, also if it fails."""
        domain = self._domain
        integers = {x for p, f in domain.sizes.items() if p.axis is None for x in f.free_symbols}
        fixed = {
            x: sympy.Integer(size)
            for x, size in point.items()
            if x not in integers and (size < fixed_below or domain.ranges[x] == (size, size))
        }
        trace.assumed += [Condition(sympy.Eq(x, size)) for x, size in fixed.items()]
        formulas = {place: x.xreplace(fixed) for place, x in domain.sizes.items()}
        varying = {place: x for place, x in formulas.items() if not x.is_number}
        sizes = {place: int(x.subs(point)) for place, x in formulas.items()}
        leaves = [_resized(self._leaves, sizes, index) for index in range(len(self._leaves))]
        shapes = cast(Any, ShapesCollection)()
        for place, formula in varying.items():
            if place.axis is None:
                leaves[place.leaf] = specifications._IntWrapper(leaves[place.leaf])
                shapes[leaves[place.leaf]] = Dim.AUTO
            else:
                lo, hi = range_of(formula, domain.ranges)
                name = f"size_{place.leaf}_{place.axis}"
                shapes[leaves[place.leaf]][place.axis] = Dim(name, min=lo, max=hi)
        args, kwargs = self._structure.unflatten(leaves)

        def on_inputs(shape_env: ShapeEnv, inputs: Sequence[Any]) -> None:
            trace.shape_env = shape_env
            first: dict[sympy.Expr, Any] = {}
            for place, formula in varying.items():
                trace.variables[formula_of(place.of(inputs))] = formula
            for place, formula in varying.items():
                guard_bool(place.of(inputs) == first.setdefault(formula, place.of(inputs)))

        def export() -> ExportedProgram:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._attributes.states_as_buffers())
                if is_second_call:
                    stack.enter_context(self._attributes.after_a_call())
                return patches.export(
                    self._module,
                    args,
                    kwargs,
                    shapes if varying else None,
                    on_inputs=on_inputs,
                    around_call=self._attributes.watching,
                )

        return rehearsed(export, self._rehearse)

    def _rehearse(self) -> None:
        args, kwargs = self._structure.unflatten(self._leaves)
        self._module(*args, **kwargs)


def _named_dim(name: str) -> Dim:
    if not name.isidentifier():
        raise ModelError(f"the name of a dimension must be an identifier, not {name!r}")
    return Dim(name)


def _clamped(size: int, bounds: Range) -> int:
    lo, hi = bounds
    return max(size if hi is None else min(size, hi), lo)


def _resized(leaves: Sequence[Any], sizes: Mapping[Place, int], index: int) -> Any:
    """Tracing sees no values, so an input that varies is a dense tensor of any content."""
    leaf = leaves[index]
    own = {place.axis: size for place, size in sizes.items() if place.leaf == index}
    if not own or not isinstance(leaf, torch.Tensor):
        return own.get(None, leaf)
    return leaf.new_empty([own.get(axis, size) for axis, size in enumerate(leaf.shape)])
