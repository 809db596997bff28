"""Covering a range of sizes with traces.

A trace holds only at the sizes that satisfy its guards. So the module is traced again at a size
that is left, until none is. Traces that compute the same make one case, the model chooses among
its cases by `If`, and it fails at any size that none of them covers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tensorkiln.dtypes import Array
from tensorkiln.errors import Error, ModelError
from tensorkiln.importers.pytorch import patches, tensors
from tensorkiln.importers.pytorch.conditions import Condition, evaluate
from tensorkiln.importers.pytorch.domain import Domain, Grid, Point
from tensorkiln.importers.pytorch.fingerprints import Numbering
from tensorkiln.importers.ranges import Range

_MOST_TRACES = 24
# Each case has code of its own.
_MOST_CASES = 8
# Of the points at which the sizes in two traces are compared.
_LEAST_SAMPLES = 4096


def user_inputs(program: Any) -> list[fx.Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


@dataclass(eq=False)
class Trace:
    """One run of a module on symbolic sizes, which gave a program or an error."""

    program: ExportedProgram | None = None
    error: Error | None = None
    # Whether the module itself raises the error, so also on sizes that are plain numbers.
    is_invalid: bool = False
    shape_env: ShapeEnv | None = None
    # What each of PyTorch's symbols stands for, in the variables of the domain.
    variables: dict[sympy.Basic, sympy.Expr] = field(default_factory=dict)
    # The conditions that are not among PyTorch's guards.
    assumed: list[Condition] = field(default_factory=list)
    # The constant tensors that it writes to.
    written: set[str] = field(default_factory=set)
    # How many guards there were before any came from translating it.
    traced_guards: int | None = None

    def in_variables(self, formula: sympy.Basic) -> sympy.Basic:
        """Any other symbol with a known value is a stride or an offset of an example."""
        known = self.shape_env.backed_var_to_val if self.shape_env else {}
        values = {symbol: known[symbol] for symbol in formula.free_symbols & known.keys()}
        return sympy.sympify(formula.xreplace(values | self.variables))

    def size_formula(self, formula: sympy.Basic) -> sympy.Basic | None:
        """None if data decides it."""
        known = self.shape_env.backed_var_to_val if self.shape_env else {}
        is_backed = formula.free_symbols <= {*known, *self.variables}
        return self.in_variables(formula) if is_backed else None

    @property
    def guard_count(self) -> int:
        return len(self.shape_env.guards) if self.shape_env else 0

    def conditions(self) -> list[Condition]:
        found = list(self.assumed)
        for guard in self.shape_env.guards if self.shape_env else ():
            if (formula := self.size_formula(guard.expr)) is not None:
                found.append(Condition(formula, patches.line_of(guard)))
        return [each for each in dict.fromkeys(found) if each.formula is not sympy.true]

    def condition_on(self, variable: sympy.Symbol) -> Condition | None:
        """The last that was asked of a variable. Nothing is asked once it is fixed."""
        asked = [each for each in self.conditions() if variable in each.formula.free_symbols]
        return asked[-1] if asked else None

    def substitute(self, variable: sympy.Symbol, formula: sympy.Basic) -> None:
        change = {variable: formula}
        self.variables = {key: each.xreplace(change) for key, each in self.variables.items()}
        self.assumed = [Condition(x.formula.xreplace(change), x.line) for x in self.assumed]


@dataclass(frozen=True)
class Case:
    trace: Trace
    # Each is the conditions of one trace that computes the same.
    alternatives: list[list[Condition]]

    @property
    def program(self) -> ExportedProgram:
        assert self.trace.program is not None
        return self.trace.program

    @property
    def formula(self) -> sympy.Basic:
        return sympy.Or(*(sympy.And(*(x.formula for x in each)) for each in self.alternatives))


@dataclass(frozen=True)
class Cover:
    """The cases, most general first, and the ranges outside which none holds."""

    domain: Domain
    cases: list[Case]
    ranges: dict[sympy.Symbol, Range]
    # Whether some case is known to hold at every size within the ranges.
    is_complete: bool
    warnings: list[str]


class Cases:
    def __init__(
        self,
        domain: Domain,
        asked: Mapping[str, tuple[int, int]],
        example: Point,
        traces: list[Trace],
        trace_at: Callable[[Point], Trace] | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        self._domain, self._asked, self._example = domain, asked, example
        self._traces, self._trace_at, self._warnings = traces, trace_at, warnings
        self._guards = 0

    def has_new_guards(self) -> bool:
        """Translating a program can add guards, where PyTorch decomposes an operator."""
        return self._guards != sum(len(trace.conditions()) for trace in self._traces)

    def cover(self) -> Cover:
        while True:
            conditions = {trace: trace.conditions() for trace in self._traces}
            formulas = {x.formula for each in conditions.values() for x in each}
            grid = Grid(self._domain, formulas, self._example)
            regions = {t: grid.where(x.formula for x in each) for t, each in conditions.items()}
            left = ~functools.reduce(np.logical_or, regions.values())
            if not self._trace_at or not left.any() or self._is_hopeless(grid, regions, left):
                break
            self._traces.append(self._trace_at(grid.most_general(left)))
        self._guards = sum(map(len, conditions.values()))
        for trace in self._traces:
            if trace.traced_guards is None:
                trace.traced_guards = trace.guard_count

        groups = self._groups(grid, regions)
        covered = functools.reduce(np.logical_or, (regions[x] for each in groups for x in each))
        self._refuse_fixed_sizes(grid, regions, groups, covered, left)
        ranges = grid.hull(covered)
        ranges |= {x: self._domain.ranges[x] for x in ranges if x.name in self._asked}
        inside = grid.inside(ranges)

        settles = functools.cache(functools.partial(grid.settles, ranges=ranges))

        @functools.cache
        def matters(condition: Condition) -> bool:
            holds = grid.where([condition.formula])[inside].all()
            return not (holds and settles(condition.formula))

        cases = [Case(x[0], [[*filter(matters, conditions[t])] for t in x]) for x in groups]
        is_complete = covered[inside].all() and all(
            settles(x.formula) for case in cases for each in case.alternatives for x in each
        )
        failing = (regions[trace] for trace in regions if trace.is_invalid)
        lost = ~functools.reduce(np.logical_or, failing, covered)
        warnings = list(self._warnings)
        if self._trace_at and lost.any():
            point = grid.most_general(lost)
            warnings.append(
                f"the model fails at some sizes, as at {_text(point)}: {self._why(point)}"
            )
        return Cover(self._domain, cases, ranges, bool(is_complete), warnings)

    def _is_hopeless(self, grid: Grid, regions: Mapping[Trace, Array], left: Array) -> bool:
        """Whether tracing on would only give a case for one size after another."""
        for variable in self._domain.ranges:
            singles = sum(
                trace.program is not None and len(sizes) == 1 and sizes[0] > 1
                for trace, region in regions.items()
                for sizes in [grid.values(variable, region)]
            )
            if singles > 2 and len(grid.values(variable, left)) > _MOST_CASES:
                return True
        return len(regions) >= _MOST_TRACES

    def _groups(self, grid: Grid, regions: Mapping[Trace, Array]) -> list[list[Trace]]:
        """The first trace of a group computes what the others do, at their sizes."""
        traced = [trace for trace in regions if trace.program and regions[trace].any()]
        if not traced:
            raise ModelError("the program's guards contradict the ranges of its sizes")
        # The example decides what the model returns.
        traced = [trace for trace in traced if _interface(trace) == _interface(traced[0])]
        traced.sort(key=lambda trace: -int(regions[trace].sum()))
        groups: list[list[Trace]] = []
        for trace in traced:
            points = grid.points(regions[trace])
            if group := next((x for x in groups if self._serves(x[0], trace, points)), None):
                group.append(trace)
            elif len(groups) < _MOST_CASES:
                groups.append([trace])
        return groups

    def _serves(self, general: Trace, other: Trace, points: Mapping[sympy.Symbol, Array]) -> bool:
        if general.guard_count != general.traced_guards:
            return False
        # A variable that this trace asks nothing of may have any value.
        guarded = {x for each in other.conditions() for x in each.formula.free_symbols}
        count = max(*map(len, points.values()), _LEAST_SAMPLES)
        random = np.random.default_rng(0)
        sizes = {
            x: np.resize(points[x], count)
            if x in guarded
            else random.integers(lo, (hi or lo + count) + 1, count)
            for x, (lo, hi) in self._domain.ranges.items()
        }

        def fingerprint(trace: Trace) -> Hashable:
            def size_key(size: sympy.Basic) -> Hashable | None:
                if (formula := trace.size_formula(size)) is None:
                    return None
                return hash(np.broadcast_to(evaluate(formula, sizes), count).tobytes())

            return trace.program and numbering.of(trace.program, size_key)

        numbering = Numbering()
        return fingerprint(general) == fingerprint(other)

    def _refuse_fixed_sizes(
        self,
        grid: Grid,
        regions: Mapping[Trace, Array],
        groups: list[list[Trace]],
        covered: Array,
        left: Array,
    ) -> None:
        for variable in self._domain.ranges:
            count = len(grid.values(variable, covered))
            if count == len(grid.values(variable)):
                continue
            # Cases of one size each, and too many sizes for that.
            is_listed = all(len(grid.values(variable, regions[x[0]])) == 1 for x in groups)
            if count == 1 or (is_listed and (left.any() or len(groups) == _MOST_CASES)):
                asking = (x.condition_on(variable) for x in self._traces)
                cause = next((x for x in asking if x and x.line), None)
                raise ModelError(
                    f"the size {variable.name!r} should vary, but the module's code fixes it: "
                    f"{cause or groups[0][0].condition_on(variable)}",
                    "Keep it a number, or write that line without a Python int or a loop over it.",
                )

    def _why(self, point: Point) -> str:
        sizes = {x: np.asarray(size) for x, size in point.items()}
        general = next(trace for trace in self._traces if trace.program)
        broken = next((x for x in general.conditions() if not evaluate(x.formula, sizes)), None)
        for trace in self._traces:
            if all(evaluate(x.formula, sizes) for x in trace.conditions()):
                if trace.error:
                    return str(trace.error)
                if _interface(trace) != _interface(general):
                    return f"its outputs have other ranks or types unless {broken}"
        return f"it would take more than {_MOST_CASES} cases to do without {broken}"


def _text(point: Point) -> str:
    return ", ".join(f"{variable} = {size}" for variable, size in point.items())


def _interface(trace: Trace) -> Hashable:
    """What the cases of one model must agree in."""
    assert trace.program is not None
    specs = trace.program.graph_signature.output_specs
    results = trace.program.graph.output_node().args[0]
    examples = [x.meta.get("val") if isinstance(x, fx.Node) else x for x in results]
    return str(trace.program.call_spec.out_spec), *(
        (
            spec.target if spec.kind != OutputKind.USER_OUTPUT else None,
            x.dtype if isinstance(x, torch.Tensor) else x is None or tensors.type_of(x),
            len(tensors.dims_of(x)),
        )
        for spec, x in zip(specs, examples, strict=True)
    )
