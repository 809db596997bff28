"""Schedule steps that rearrange the axes of a nest. Each is a pure function."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Reduce, is_op
from tensorkiln.te.reductions import neutral
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import rewrite, substitute, walk


def at(nest: Nest, values: Mapping[Axis, Dim]) -> Nest:
    """The part of the nest in which some axes have the given values."""
    axes = tuple(axis for axis in nest.axes if axis not in values)
    moved = nest.with_expressions(lambda expr: substitute(expr, values))
    return dataclasses.replace(moved, axes=axes)


def split(nest: Nest, axis: Axis, factor: Dim) -> tuple[Nest, Axis, Axis]:
    """Replace an axis by an outer and an inner one. `factor` must divide its extent."""
    count = index.exact_quotient(axis.extent, factor)
    assert count is not None
    outer, inner = Axis(axis.name, count), Axis(axis.name, factor)
    return _reindex(nest, {axis: outer * factor + inner}, [outer, inner]), outer, inner


def fuse(nest: Nest, axes: Sequence[Axis], name: str | None = None) -> tuple[Nest, Axis]:
    """Replace axes by one that runs through them in row-major order."""
    extents = [axis.extent for axis in axes]
    fused = Axis(name or axes[-1].name, te.product(extents))
    if not axes:
        return nest, fused
    return _reindex(nest, dict(zip(axes, te.unravel(fused, extents), strict=True)), [fused]), fused


def reorder(nest: Nest, key: Callable[[Axis], float]) -> Nest:
    """Sort the nest's axes, and those of each reduction, from outermost to innermost."""
    return _map_axes(nest, lambda axes: sorted(axes, key=key))


def linearize(nest: Nest) -> Nest:
    """Split axes until the divisions and remainders that reshapes left in the indices are gone."""
    divisions = _divisions(nest)
    axes = {*nest.axes, *(axis for reduction in nest.reductions for axis in reduction.axes)}
    for division in divisions:
        dividend, divisor = division.args
        for axis in sorted(axes & dividend.free, key=lambda axis: axis.serial):
            assert isinstance(axis, Axis)
            stride = index.stride(dividend, axis)
            factor = None if stride is None else index.exact_quotient(divisor, stride)
            if factor is None or te.upper(factor) < 2 or factor == axis.extent:
                continue
            if index.exact_quotient(axis.extent, factor) is not None:
                candidate = split(nest, axis, factor)[0]
                if len(_divisions(candidate)) < len(divisions):
                    return linearize(candidate)
    return nest


def coalesce(nest: Nest, keep: Sequence[Axis] = ()) -> Nest:
    """Fuse neighbouring axes wherever every access runs straight through both."""
    allowed = len(_divisions(nest))
    for axes in (nest.axes, *(reduction.axes for reduction in nest.reductions)):
        for pair in itertools.pairwise(axes):
            if _bound_alike(nest, pair) and set(pair).isdisjoint(keep):
                candidate = fuse(nest, pair)[0]
                if len(_divisions(candidate)) <= allowed and not is_divided(nest, pair):
                    return coalesce(candidate, keep)
    return nest


def drop_unit_axes(nest: Nest) -> Nest:
    return at(nest, {axis: 0 for axis in nest.axes if axis.extent == 1})


@dataclass(frozen=True)
class Runs:
    """Axes cut into runs: `outer` counts them, and `inner` runs through one."""

    outer: Sequence[Axis]
    inner: Sequence[Axis]
    # If an axis had to be split: its value in terms of the new ones.
    positions: Mapping[Axis, Expr]

    @classmethod
    def of(cls, axes: Sequence[Axis], length: int) -> Runs:
        """Runs of between half and twice `length` points, but for a shorter last one."""
        first = next(n for n in range(1, len(axes) + 1) if points(axes[n:]) <= 2 * length)
        (*outer, axis), inner = axes[:first], axes[first:]
        if 2 * points(inner) >= length:
            return cls(axes[:first], inner, {})
        wanted = length // points(inner)
        near = sorted(range(wanted // 2, 2 * wanted + 1), key=lambda size: abs(size - wanted))
        whole = (size for size in near if size % 4 == 0 and index.exact_quotient(axis.extent, size))
        size = next(whole, wanted) if isinstance(axis.extent, int) else wanted
        run = Axis("run", te.ceildiv(axis.extent, size))
        within = Axis(axis.name, te.minimum(axis.extent - run * size, size))
        return cls([*outer, run], [within, *inner], {axis: run * size + within})

    def nested(self, reduction: Reduce) -> Reduce:
        """The reduction over the results of each run."""
        op, term = reduction.op, substitute(reduction.body, self.positions)
        run = Reduce(op, term, neutral(op, reduction.dtype), self.inner)
        return Reduce(op, run, reduction.initial, self.outer)


def _bound_alike(nest: Nest, pair: tuple[Axis, Axis]) -> bool:
    return all((pair[0] in each.axes) == (pair[1] in each.axes) for each in nest.reductions)


def _divisions(nest: Nest) -> list[Expr]:
    return [node for node in walk(nest.target, nest.value) if is_op(node, "floordiv", "mod")]


def is_divided(nest: Nest, axes: Sequence[Axis]) -> bool:
    """Whether some index takes a quotient or a remainder of one of the axes."""
    return any(not division.free.isdisjoint(axes) for division in _divisions(nest))


def _reindex(nest: Nest, values: Mapping[Axis, Expr], new: Sequence[Axis]) -> Nest:
    """Wherever the axes in `values` are bound, bind `new` instead, in the last one's place."""
    last = list(values)[-1]

    def exchange(axes: Sequence[Axis]) -> list[Axis]:
        groups = (new if axis is last else [] if axis in values else [axis] for axis in axes)
        return list(itertools.chain.from_iterable(groups))

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, Reduce) and last in node.axes:
            return Reduce(node.op, substitute(node.body, values), node.initial, exchange(node.axes))
        return None

    if last in nest.axes:
        return dataclasses.replace(at(nest, values), axes=tuple(exchange(nest.axes)))
    return dataclasses.replace(nest, value=rewrite(nest.value, visit))


def _map_axes(nest: Nest, change: Callable[[Sequence[Axis]], Sequence[Axis]]) -> Nest:
    def visit(node: Expr) -> Expr | None:
        if isinstance(node, Reduce):
            return Reduce(node.op, rewrite(node.body, visit), node.initial, change(node.axes))
        return None

    value = rewrite(nest.value, visit)
    return dataclasses.replace(nest, axes=tuple(change(nest.axes)), value=value)
