"""Transposing a square of elements in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln import te
from tensorkiln.dtypes import DType
from tensorkiln.loops import tiles
from tensorkiln.loops.builder import Builder
from tensorkiln.loops.statements import If
from tensorkiln.loops.vectorize import VECTOR_TYPES, is_converted, lane, pack, vector_at
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Const
from tensorkiln.te.traverse import substitute

# Most shuffles work within groups of so many bytes.
_GROUP_BYTES = 16
_PAGE_BYTES = 4096


def side_of(dtype: DType, lanes: int) -> int:
    """The side of the squares in which elements of this type are transposed, or else 1."""
    if lanes > 1 and is_converted(dtype):
        return _GROUP_BYTES // dtype.size
    return lanes if dtype in VECTOR_TYPES else 1


def copy_transposed(
    code: Builder, target: Expr, source: Expr, y: Axis, x: Axis, lanes: int
) -> None:
    """Copy at every point of two axes. The source runs along `y`, and the target along `x`."""
    side = side_of(source.dtype, lanes)
    is_large = (te.as_index(y.extent) >= side) & (te.as_index(x.extent) >= side)
    m, n = (Axis("square", te.ceildiv(axis.extent, side)) for axis in (x, y))
    # Rows that lie a multiple of a page apart share cache sets, so few can be read at a time.
    pitch = index.stride(source.args[0], x)
    rows_collide = isinstance(pitch, int) and pitch * source.dtype.size % _PAGE_BYTES == 0
    with code.collecting() as squares, code.nested([m, n] if rows_collide else [n, m]):
        # The last square along each axis overlaps the one before it.
        left, top = (
            code.let("corner", te.maximum(te.minimum(number * side, axis.extent - side), 0))
            for number, axis in ((m, x), (n, y))
        )
        rows = [substitute(source, {x: left + number, y: top}) for number in range(side)]
        _transpose(
            code, rows, [substitute(target, {x: left, y: top + number}) for number in range(side)]
        )
    with code.collecting() as elements, code.nested([x, y]):
        code.store(target, source)
    if isinstance(is_large, Const):
        code.add(*(squares if is_large else elements))
    else:
        code.add(If(is_large, tuple(squares), tuple(elements)))


def _transpose(code: Builder, rows: Sequence[Expr], columns: Sequence[Expr]) -> None:
    """Each row and each column is given by the first of its elements."""
    side = len(rows)
    group = min(_GROUP_BYTES // rows[0].dtype.size, side)
    vectors = tiles.named(code, [vector_at(row, side) for row in rows])
    for _ in range(group.bit_length() - 1):
        vectors = tiles.named(code, list(_interleaved(vectors, group)))
    while group < side:
        vectors = tiles.named(code, list(_exchanged(vectors, group)))
        group *= 2
    for column, vector in zip(columns, vectors, strict=True):
        code.store(vector_at(column, side), vector)


def _interleaved(vectors: Sequence[Expr], group: int) -> Iterator[Expr]:
    """A perfect shuffle of each square of `group` lanes. After log2(group), each is transposed."""
    for row in range(len(vectors)):
        first = row // group * group + row % group // 2
        pair, start = (vectors[first], vectors[first + group // 2]), row % 2 * group // 2
        numbers = range(len(vectors))
        yield pack(
            [lane(pair[n % 2], n // group * group + start + n % group // 2) for n in numbers]
        )


def _exchanged(vectors: Sequence[Expr], size: int) -> Iterator[Expr]:
    """In each two by two squares of this size, those off the diagonal change places."""
    for row in range(len(vectors)):
        sources = ((row & ~size | n & size, n & ~size | row & size) for n in range(len(vectors)))
        yield pack([lane(vectors[source], number) for source, number in sources])
