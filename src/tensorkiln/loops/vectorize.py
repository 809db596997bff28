"""Turning an expression into the vector of its values at neighbouring points of one axis.

Vectors add three operations: `load(element, count)` reads `count` elements in a row and zeroes
the other lanes, `pack(*scalars)` builds a vector, and `lane(vector, number)` takes one apart.
Whatever has no vector form is computed lane by lane, so every expression can be vectorized.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from tensorkiln.loops.buffers import Argument, Scratch, Weights
from tensorkiln.loops.promotion import SMALL_INTEGERS, promoted
from tensorkiln.loops.statements import If, Statement, Store
from tensorkiln.te import Axis, Dim, Expr, fixed, index, narrow, semantics
from tensorkiln.te.expr import Apply, Const, Load, Reduce, is_op
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import COMPARISONS, apply, binary
from tensorkiln.te.traverse import loads, replace, substitute, unguarded, walk

VECTOR_TYPES = (FLOAT32, INT32, UINT32)

_SHORT_VECTOR = 4
# Sixteen times as much still fits into an int32.
_SMALL_INDEX = 1 << 26
_VECTOR_CASTS = ({INT32, FLOAT32}, {FLOAT16, FLOAT32}, {UINT8, UINT32}, {UINT16, UINT32})
_COMMON = {"add", "sub", "mul", "min", "max", "lt", "le", "eq", "bitcast"}
_BITWISE = {"and", "or", "xor", "not"}
_FLOAT = {"div", "rem", "neg", "abs", "smaller", "larger", "multiply_add", "encode"}
_FLOAT |= {"exp_of_nonpositive"}
_VECTOR_OPERATIONS: dict[DType, set[str]] = {
    FLOAT32: _COMMON | _FLOAT | set(semantics.LIBRARY),
    INT32: _COMMON
    | _BITWISE
    | {"decode", "rescale", "round_shift", "scale_down", "saturate", "pairs"},
    UINT32: _COMMON | _BITWISE,
    BOOL: _BITWISE,
    FLOAT64: {"add", "sub", "mul", "div"},
}


@dataclass(frozen=True)
class Span:
    """`count` points of `axis` from `start` on, in a vector of `lanes` lanes."""

    axis: Axis
    start: Dim
    count: Dim
    lanes: int
    # Whether there are so few lanes that doubles fit into a vector too.
    has_doubles: bool = False

    def holds(self, dtype: DType) -> bool:
        return dtype in VECTOR_TYPES or (self.has_doubles and dtype is FLOAT64)

    def at(self, expr: Expr, number: int) -> Expr:
        """The scalar in one lane. Lanes past the count repeat the last one, which is in bounds."""
        return substitute(expr, {self.axis: self.start + index.minimum(number, self.count - 1)})

    def contiguous(self, load: Load, overread: bool = False) -> Expr | None:
        """The vector load that `load` becomes, if its elements are neighbours in memory."""
        moves = self.holds(load.dtype) or is_converted(load.dtype)
        if self.lanes == 1 or not moves or len(load.args) != 1:
            return None
        offset, step = load.args[0], self.axis
        if index.stride(offset, step) == 1:
            start = self.start
        else:
            # Within the span it may still be, as a remainder is between its wraps.
            start, step = 0, Axis("lane", self.count)
            offset = substitute(offset, {self.axis: self.start + step})
            if index.stride(offset, step) != 1 and step.hi:
                return None
        first = Load(load.tensor, [substitute(offset, {step: start})])
        count = te.as_index(self.lanes if overread else self.count)
        return Apply("load", (first, count), load.dtype, self.lanes)


def vector_at(first: Expr, lanes: int) -> Expr:
    """A full vector of the elements from `first` on. With one lane it is that element."""
    return first if lanes == 1 else Apply("load", (first, te.as_index(lanes)), first.dtype, lanes)


def pack(scalars: Sequence[Expr]) -> Expr:
    if all(scalar is scalars[0] for scalar in scalars):
        return scalars[0]
    return Apply("pack", scalars, scalars[0].dtype, len(scalars))


def lane(vector: Expr, number: int) -> Expr:
    if vector.lanes == 1:
        return vector
    if is_op(vector, "pack"):
        return vector.args[number]
    if is_op(vector, "saturate"):
        return fixed.saturate(lane(vector.args[0], number), vector.dtype)
    return Apply("lane", (vector, te.as_index(number)), vector.dtype)


def vectorize(root: Expr, span: Span) -> Expr:
    return vectorize_all([root], [span])[0]


def vectorize_all(roots: Sequence[Expr], spans: Sequence[Span]) -> list[Expr]:
    """Each root in each span. What the roots have in common is vectorized once."""
    if spans[0].lanes == 1:
        return [span.at(root, 0) for root in roots for span in spans]
    visitors = [_vectorizer(span) for span in spans]
    widened = (promoted(narrow.spelled_out(root)) for root in roots)
    return [visit(root) for root in widened for visit in visitors]


def _vectorizer(span: Span) -> Callable[[Expr], Expr]:
    numbers = range(span.lanes)

    def is_vector_sum(node: Expr) -> bool:
        if not isinstance(node, Reduce) or span.axis not in node.free:
            return False
        return span.holds(node.dtype) and _in_step(node, span.axis)

    def scalarized(node: Expr) -> Expr:
        """Lane by lane, but for the reductions inside it, which are nearly all of its work."""
        inside = (x for x in unguarded(node) if is_vector_sum(x) and x.free <= node.free)
        sums = {x: vector for x in inside if (vector := visit(x)).lanes > 1}

        def scalar(number: int) -> Expr:
            filled = index.minimum(number, span.count - 1)
            picked = {x: Apply("lane", (vector, filled), x.dtype) for x, vector in sums.items()}
            return span.at(replace(node, picked) if picked else node, number)

        return pack([scalar(number) for number in numbers])

    @functools.cache
    def visit(node: Expr) -> Expr:
        if span.axis not in node.free:
            return node
        if isinstance(node, Load):
            vector = span.contiguous(node, overread=isinstance(node.tensor, Weights | Scratch))
            vector = _strided(node, span) if vector is None else vector
            return gathered(node) if vector is None else vector
        if (counted := _on_lane_numbers(node, span)) is not None:
            return counted
        if isinstance(node, Apply) and node.op in ("dot", "short_dot"):
            return _dot_across(node, span)
        if is_vector_sum(node):
            return node.rebuild([visit(arg) for arg in node.args])
        if not isinstance(node, Apply) or goes_lane_by_lane(node, span):
            return scalarized(node)
        args = [visit(arg) for arg in node.args]
        if _has_vector_form(node, args) and (span.has_doubles or node.dtype is not FLOAT64):
            return apply(node.op, args, node.dtype, max(arg.lanes for arg in args))
        return pack([node.rebuild([lane(arg, number) for arg in args]) for number in numbers])

    def gathered(load: Load) -> Expr:
        """A code that is looked up in a table is still computed as a vector."""
        if (code := _looked_up_code(load)) is None:
            return scalarized(load)
        vector = visit(promoted(te.cast(code.args[0], INT32)))
        filled = (index.minimum(number, span.count - 1) for number in numbers)
        found = [te.as_index(Apply("lane", (vector, number), INT32)) for number in filled]
        return pack([span.at(replace(load, {code: x}), n) for n, x in enumerate(found)])

    return visit


def goes_lane_by_lane(node: Expr, span: Span) -> bool:
    """Whether each lane computes the whole of it, arguments and all."""
    if isinstance(node, Load):
        forms = (span.contiguous(node), _strided(node, span), _looked_up_code(node))
        return all(form is None for form in forms)
    if _on_lane_numbers(node, span) is not None:
        return False
    is_on_indices = not node.args or INDEX in (node.dtype, node.args[0].dtype)
    return is_on_indices or (isinstance(node, Apply) and _guards_loads(node, span.axis))


def _strided(load: Load, span: Span) -> Expr | None:
    """Elements that lie backwards or two apart are shuffled out of whole vectors."""
    lanes = span.lanes
    if load.dtype not in VECTOR_TYPES or len(load.args) != 1 or span.count != lanes or lanes % 4:
        return None
    match index.stride(load.args[0], span.axis):
        case -1:
            whole = vector_at(span.at(load, lanes - 1), lanes)
            return pack([lane(whole, number) for number in reversed(range(lanes))])
        case 2:
            # The second vector ends at the last element that is wanted.
            first = span.at(load, 0)
            second = Load(load.tensor, [first.args[0] + lanes - 1])
            low, high = vector_at(first, lanes), vector_at(second, lanes)
            # x86 shuffles two vectors quickly only within groups of four lanes.
            picks = ((low, 0), (low, 2), (high, 1), (high, 3))
            mixed = pack([lane(x, group + n) for group in range(0, lanes, 4) for x, n in picks])
            order = (
                group + half + n for half in (0, 2) for group in range(0, lanes, 4) for n in (0, 1)
            )
            return (
                Apply(
                    "pack",
                    [Apply("lane", (mixed, te.as_index(n)), load.dtype) for n in order],
                    load.dtype,
                    lanes,
                )
                if lanes > 4
                else mixed
            )
    return None


def _on_lane_numbers(node: Expr, span: Span) -> Expr | None:
    """A comparison or a conversion of indices that grow evenly from lane to lane."""
    is_cast = is_op(node, "cast") and node.dtype in (INT32, FLOAT32)
    if not (is_cast or is_op(node, *COMPARISONS)) or node.args[0].dtype is not INDEX:
        return None
    value = node.args[0] if is_cast else node.args[0] - node.args[1]
    stride = index.stride(value, span.axis)
    if not isinstance(stride, int) or max(-value.lo, value.hi, abs(stride)) > _SMALL_INDEX:
        return None
    ramp = pack([te.const(number * stride, INT32) for number in range(span.lanes)])
    vector = ramp + te.cast(span.at(value, 0), INT32)
    assert isinstance(node, Apply)
    return te.cast(vector, node.dtype) if is_cast else binary(node.op, vector, 0)


def _looked_up_code(load: Load) -> Expr | None:
    codes = [x for x in walk(load) if x.dtype is INDEX and is_op(x, "cast")]
    return codes[0] if len(codes) == 1 and is_op(codes[0].args[0], "saturate") else None


def _dot_across(dot: Apply, span: Span) -> Expr:
    a, b, *start = dot.args
    return Apply(dot.op, [a, weights_across(b, span), *start], INT32, span.lanes)


def weights_across(b: Expr, span: Span) -> Expr:
    """A dot product's second operands at neighbouring points, which lie side by side."""
    weights = vector_at(span.at(loads(b)[0], 0), b.lanes * span.lanes)
    if isinstance(b, Apply) and b.op in ("nibbles", "unsigned_nibbles"):
        return Apply(b.op, [weights, b.args[1]], b.dtype, weights.lanes)
    return weights


def store(target: Load, value: Expr, span: Span) -> list[Statement]:
    """The statements that write a vectorized value where `target` says."""
    vector = span.contiguous(target)
    if vector is not None:
        return [Store(vector, value)]
    writes: list[Statement] = []
    for number in range(te.upper(span.count)):
        write = Store(span.at(target, number), lane(value, number))
        always = number < te.lower(span.count)
        writes.append(write if always else If(te.as_index(span.count) > number, (write,)))
    return writes


def across_lanes(reduction: Reduce, lanes: int, ways: int) -> Expr:
    """The same reduction, with its innermost axis spread over `ways` vectors of partial results."""
    *outer, axis = reduction.axes
    identity = neutral(reduction.op, reduction.dtype)
    partial: list[Expr] = []

    def accumulate(term: Expr, axes: Sequence[Axis]) -> None:
        partial.append(Reduce(reduction.op, term, identity, axes) if axes else term)

    done: Dim = 0
    for width in dict.fromkeys((ways, 1)):
        step = Axis("k", (axis.extent - done) // (width * lanes))
        for way in range(width if step.extent != 0 else 0):
            start = done + (step * width + way) * lanes
            accumulate(vectorize(reduction.body, Span(axis, start, lanes, lanes)), [*outer, step])
        done = te.as_dim(done + step.extent * width * lanes)
    results = []
    if partial:
        results.append(horizontal(reduction.op, _combined(reduction.op, partial), lanes))
    if (rest := Axis("k", axis.extent % lanes)).extent != 0:
        term = substitute(reduction.body, {axis: axis.extent - rest.extent + rest})
        results.append(Reduce(reduction.op, term, identity, [*outer, rest]))
    return _combined(reduction.op, [reduction.initial, *results])


def horizontal(op: str, vector: Expr, lanes: int) -> Expr:
    """The lanes combined into a scalar. Not every target with short vectors can shuffle them."""
    width = lanes
    while width > 1 and lanes > _SHORT_VECTOR:
        width //= 2
        exchanged = pack([lane(vector, number ^ width) for number in range(lanes)])
        vector = binary(op, vector, exchanged)
    return _combined(op, [lane(vector, number) for number in range(width)])


def _combined(op: str, terms: Sequence[Expr]) -> Expr:
    """As a tree, so that the halves can be computed side by side."""
    if len(terms) == 1:
        return terms[0]
    return binary(op, _combined(op, terms[::2]), _combined(op, terms[1::2]))


def _in_step(reduction: Reduce, axis: Axis) -> bool:
    """Whether every point of `axis` has the same number of terms."""
    return all(axis not in te.as_index(each.extent).free for each in reduction.axes)


def is_converted(dtype: DType) -> bool:
    """Whether vectors of it are read and written, though they are computed in a wider type."""
    return (dtype.is_float and dtype.is_narrow) or dtype in SMALL_INTEGERS


def _has_vector_form(node: Apply, vectors: Sequence[Expr]) -> bool:
    source = node.args[0].dtype
    if node.op in ("where", "masked"):
        return node.dtype in VECTOR_TYPES
    if node.op == "cast":
        widens = source in SMALL_INTEGERS and node.dtype is INT32 and is_op(vectors[0], "load")
        return widens or {source, node.dtype} in _VECTOR_CASTS
    if node.op == "bitcast" and (source.is_narrow or node.dtype.is_narrow):
        return source.is_float or node.dtype.is_float
    if node.op in ("shl", "shr"):
        return source in VECTOR_TYPES and isinstance(vectors[1], Const)
    return node.op in _VECTOR_OPERATIONS.get(source, ())


def _guards_loads(node: Apply, axis: Axis) -> bool:
    """A vector `where` computes both sides, so it must not be what keeps a load in bounds."""
    if node.op != "where" or axis not in node.args[0].free:
        return False
    read_anyway = unguarded(node.args[0])
    guarded = [x for x in loads(*node.args[1:]) if x not in read_anyway and not _is_inside(x)]
    if any(position.reads_memory for load in guarded for position in load.args):
        return True
    return bool(guarded) and any(
        isinstance(test, Apply) and test.dtype is not INDEX and test.args[0].dtype is INDEX
        for test in walk(node.args[0])
    )


def _is_inside(load: Load) -> bool:
    """Whether it is in bounds at every point. A varying size may make its buffer smaller."""
    if len(load.args) != 1 or not (offset := load.args[0]).is_linear:
        return False
    if isinstance(load.tensor, Argument) and load.tensor.varies:
        return False
    return offset.lo >= 0 and offset.hi < load.tensor.capacity
