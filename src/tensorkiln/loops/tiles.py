"""Schedule steps that make loops: strips with their tails, and tiles held in registers."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INT32
from tensorkiln.loops import steps, vectorize
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.builder import Builder
from tensorkiln.loops.sharing import share
from tensorkiln.loops.statements import Assign, Block, Let, Nest, Statement, Store, map_expressions
from tensorkiln.loops.vectorize import VECTOR_TYPES, Span
from tensorkiln.te import Axis, Dim, Expr
from tensorkiln.te.expr import Apply, Load, Reduce, Var, is_op
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary
from tensorkiln.te.traverse import find, rewrite, substitute, unguarded, walk

# The most terms in one running total, and the length of the runs that a longer sum is cut into.
# A tile of products has no registers to spare for a second total, so its runs are longer.
_RUNS, _PRODUCT_RUNS = (128, 64), (1024, 256)
# The operations of a formula that is written out for each lane.
_LARGEST_IN_A_LANE = 16


def strips(
    code: Builder, extent: Dim, widths: Sequence[int], name: str, parallel: bool = False
) -> Iterator[tuple[Expr, int]]:
    """Cover `extent` with as many strips of each width as still fit, in a loop for each width.

    Yields a strip's start and width while that loop is open.
    """
    left = extent
    for width in widths:
        count = te.as_dim(left // width)
        if te.upper(count) > 0:
            with code.over(Axis(name, count), parallel) as number:
                yield extent - left + number * width, width
        left = te.as_dim(left % width)


def even_strips(extent: int, widest: int) -> list[tuple[int, int]]:
    """The fewest strips that cover `extent`, as alike as can be: pairs of count and width."""
    count = -(-extent // widest)
    narrow, wider = divmod(extent, count)
    return [pair for pair in ((wider, narrow + 1), (count - wider, narrow)) if pair[0]]


def balanced_strips(
    code: Builder, extent: Dim, widest: int, name: str, parallel: bool = False
) -> Iterator[tuple[Expr, int]]:
    """Like `strips`, but a constant extent leaves no thin tail."""
    if not isinstance(extent, int):
        tails = [width for width in (4, 2, 1) if width < widest]
        yield from strips(code, extent, [widest, *tails], name, parallel)
        return
    start = 0
    for count, width in even_strips(extent, widest) if extent else []:
        with code.over(Axis(name, count), parallel) as number:
            yield start + number * width, width
        start += count * width


def spans(axis: Axis, start: Dim, count: int, lanes: int) -> list[Span]:
    """The vectors that cover `count` points. Only the last one may be partly filled."""
    return [Span(axis, start + k, min(count - k, lanes), lanes) for k in range(0, count, lanes)]


def vector_strips(code: Builder, axis: Axis, lanes: int, vectors: int) -> Iterator[list[Span]]:
    """Cover an axis with strips of several vectors. Only the very last may be partly filled."""
    extent, width = axis.extent, lanes * vectors
    for start, _ in strips(code, extent, [width], "n", parallel=True):
        yield spans(axis, start, width, lanes)
    yield from last_strips(code, axis, lanes, vectors)


def last_strips(code: Builder, axis: Axis, lanes: int, vectors: int) -> Iterator[list[Span]]:
    """Cover what the whole strips leave of an axis."""
    extent, width = axis.extent, lanes * vectors
    left = te.as_dim(extent % width)
    start = te.as_index(extent // width * width)
    if isinstance(left, int):
        if left:
            with code.over(Axis("n", 1), parallel=True):
                yield spans(axis, start, left, lanes)
        return
    with code.over(Axis("n", te.ceildiv(left, lanes)), parallel=True) as number:
        count = te.minimum(left - number * lanes, lanes)
        yield [Span(axis, start + number * lanes, te.as_dim(te.maximum(count, 1)), lanes)]


def register_tile(
    code: Builder,
    nest: Nest,
    points: Sequence[Mapping[Axis, Dim]] = ({},),
    vectors: Sequence[Span] = (),
    unroll: int = 1,
    beside: Sequence[Statement] = (),
) -> None:
    """Compute the nest at each point and in each vector, all at once (unroll and jam).

    `unroll` bounds the steps of a reduction that are written out, and `beside` goes into the
    innermost loop that is left.
    """
    parts = [steps.at(nest, point) for point in points]
    if not vectors:
        results = expand_reductions(code, [part.value for part in parts], unroll, beside)
        for part, result in zip(parts, results, strict=True):
            code.store(part.target, result)
        return
    parts = [_with_lane_loops(code, part, vectors) for part in parts]
    cells = list(itertools.product(parts, vectors))
    values = vectorize.vectorize_all([part.value for part in parts], vectors)
    results = expand_reductions(code, values, unroll, beside)
    writes: list[Statement] = []
    for (part, span), result in zip(cells, results, strict=True):
        if (place := span.contiguous(part.target)) is not None:
            writes.append(Store(place, result))
            continue
        if span.lanes > 1:
            result = code.let("result", result) if result.dtype in VECTOR_TYPES else result
        writes += vectorize.store(part.target, result, span)
    code.add(*share(writes))


def _with_lane_loops(code: Builder, nest: Nest, vectors: Sequence[Span]) -> Nest:
    """Compute each large formula that has no vector form in a loop, not once for each lane."""
    axis, start, lanes = vectors[0].axis, vectors[0].start, vectors[0].lanes
    if lanes == 1 or nest.value.tree_size < _LARGEST_IN_A_LANE:
        return nest
    if any(span.start != start + number * lanes for number, span in enumerate(vectors)):
        return nest
    lane = Axis("lane", sum(span.count for span in vectors))

    def looped(node: Expr) -> Expr | None:
        if axis not in node.free or isinstance(node, Reduce):
            return node
        if not vectorize.goes_lane_by_lane(node, vectors[0]):
            return None
        size = sum(axis in each.free for each in walk(node))
        is_large = size >= _LARGEST_IN_A_LANE and node.dtype in (*VECTOR_TYPES, BOOL)
        if not is_large or find(Reduce, node) or node not in unguarded(nest.value):
            return node
        scratch = Scratch(len(vectors) * lanes, node.dtype, "lanes")
        with code.over(lane) as position:
            code.store(scratch[position], substitute(node, {axis: start + position}))
        return Load(scratch, [axis - start])

    return dataclasses.replace(nest, value=rewrite(nest.value, looped))


def named(code: Builder, values: Sequence[Expr]) -> list[Expr]:
    """Compute values now, and what they have in common once."""
    lets = [Let(Var("t", value.dtype, lanes=value.lanes), value) for value in values]
    code.add(*share(lets))
    return [let.variable for let in lets]


def expand_reductions(
    code: Builder, values: Sequence[Expr], unroll: int = 1, beside: Sequence[Statement] = ()
) -> list[Expr]:
    """Write the loops of the reductions in `values`, and give the values in terms of the totals.

    Reductions over the same axes share their loops.
    """
    values = list(values)
    if find(Reduce, *values):
        values = [_move_guards_inside(value) for value in values]
    while reductions := find(Reduce, *values):
        bound = {axis for reduction in reductions for axis in reduction.axes}
        ready = [reduction for reduction in reductions if reduction.free.isdisjoint(bound)]
        inner = set(find(Reduce, *(arg for reduction in ready for arg in reduction.args)))
        ready = [reduction for reduction in ready if reduction in inner] or ready
        group = [reduction for reduction in ready if reduction.axes == ready[0].axes]
        totals = _accumulate(code, group, unroll, beside)
        done: dict[Expr, Expr] = dict(zip(group, totals, strict=True))
        values = [rewrite(value, _unless_reducing, done) for value in values]
    return values


def _unless_reducing(node: Expr) -> Expr | None:
    return None if node.reduces else node


def _accumulate(
    code: Builder, group: Sequence[Reduce], unroll: int, beside: Sequence[Statement]
) -> list[Var]:
    if length := min(filter(None, map(_run_length, group)), default=None):
        runs = steps.Runs.of(group[0].axes, length)
        # Cutting a sum of sums may rename the inner axes, which the hints could not follow.
        hints = () if group[0].body.reduces else beside
        hints = map_expressions(hints, lambda expr: substitute(expr, runs.positions))
        return _accumulate(code, [runs.nested(each) for each in group], unroll, hints)
    looped, unrolled = unrolling(group[0].axes, unroll)
    points = [
        dict(zip(unrolled, position, strict=True))
        for position in itertools.product(*[range(te.upper(axis.extent)) for axis in unrolled])
    ]
    if points and not looped and all(map(_can_start_at_a_term, group)):
        first = points.pop(0)
        initials = named(code, [substitute(each.body, first) for each in group])
    else:
        initials = expand_reductions(code, [reduction.initial for reduction in group])
    totals = [
        code.variable("acc", initial, lanes=reduction.lanes)
        for reduction, initial in zip(group, initials, strict=True)
    ]

    def updates(terms: Sequence[Expr]) -> list[Statement]:
        cells = zip(group, totals, terms, strict=True)
        factors = Counter(x for term in terms for x in term.args if x.lanes < term.lanes)
        is_wide = max(factors.values(), default=0) > 1
        return [Assign(total, _step(each.op, term, total, is_wide)) for each, total, term in cells]

    bodies = [reduction.body for reduction in group]
    if find(Reduce, *bodies):
        with code.nested(group[0].axes):
            code.add(*share(updates(expand_reductions(code, bodies, unroll, beside))))
        return totals
    with code.nested(looped):
        written_out = []
        for point in points:
            written_out += updates([substitute(body, point) for body in bodies])
        code.add(*beside, *share(written_out))
    return totals


def _can_start_at_a_term(reduction: Reduce) -> bool:
    """Compilers drop an addition of zero, but not one in assembly, nor a maximum with the least."""
    is_plain = reduction.op in ("add_shorts", "max", "min") and not reduction.body.reduces
    return is_plain and reduction.initial is neutral(reduction.op, reduction.dtype)


def unrolling(axes: Sequence[Axis], most: int) -> tuple[list[Axis], list[Axis]]:
    """The axes that stay loops, and the innermost ones whose at most `most` points are unrolled."""
    looped, unrolled = list(axes), list[Axis]()
    while looped and isinstance(looped[-1].extent, int) and looped[-1].extent <= most:
        most //= max(looped[-1].extent, 1)
        unrolled.insert(0, looped.pop())
    return looped, unrolled


def _run_length(reduction: Reduce) -> int | None:
    """If a float sum is too long for one running total: how many terms each partial sum takes.

    The error of a running total grows with its terms, and that of nested sums with their depth.
    """
    if reduction.op != "add" or not reduction.dtype.is_float:
        return None
    longest, run = _PRODUCT_RUNS if is_op(reduction.body, "mul") else _RUNS
    return run if te.upper(reduction.count) > longest else None


def _step(op: str, term: Expr, total: Expr, is_wide: bool) -> Expr:
    """`is_wide` is for a tile of several vectors to a row, which has no registers to spare."""
    if op == "add" and is_op(term, "mul") and term.dtype.is_float:
        return Apply(
            "accumulate" if is_wide else "multiply_add",
            (*term.args, total),
            total.dtype,
            total.lanes,
        )
    if op == "add" and is_op(term, "mul") and term.dtype is INT32 and total.lanes == 1:
        return Apply("accumulate", (*term.args, total), INT32)
    if op == "add" and is_op(term, "pairs"):
        return Apply("accumulate_pairs", (*term.args, total), total.dtype, total.lanes)
    if op == "add_shorts":
        return Apply("accumulate_short_dot", (*term.args, total), total.dtype, total.lanes)
    return binary(op, term, total)


def _move_guards_inside(root: Expr) -> Expr:
    """A reduction's loop runs before the `where` around it, so its terms take the guard along."""
    if not any(is_op(node, "where") for node in walk(root, where=lambda node: node.reduces)):
        return root
    always = unguarded(root)

    def guarded(branch: Expr, condition: Expr) -> Expr:
        def visit(node: Expr) -> Expr | None:
            if node in always:
                return node
            if not isinstance(node, Reduce):
                return None
            body = te.where(condition, rewrite(node.body, visit), neutral(node.op, node.dtype))
            return node.rebuild([body, te.where(condition, node.initial, 0)])

        return rewrite(rewrite(branch, select), visit)

    def select(node: Expr) -> Expr | None:
        if not is_op(node, "where") or always.issuperset(find(Reduce, node)):
            return None
        condition = rewrite(node.args[0], select)
        yes, no = guarded(node.args[1], condition), guarded(node.args[2], ~condition)
        return te.where(condition, yes, no)

    return rewrite(root, select)


def expand_block(block: Block) -> Block:
    """Give plain loops to every nest and reduction in hand-built statements."""
    code = Builder()
    for statement in block:
        if isinstance(statement, Nest):
            with code.nested(statement.axes):
                register_tile(code, statement)
        else:
            flat = statement.with_expressions(lambda expr: expand_reductions(code, [expr])[0])
            code.add(flat.with_blocks(expand_block))
    return code.block
