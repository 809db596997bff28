"""Operators on strings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INT32, INT64, DType, from_utf8, utf8
from tensorkiln.errors import Bound
from tensorkiln.loops import Builder, Procedure
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.broadcasting import broadcast_shapes, elementwise, read
from tensorkiln.lower.ops.regex import compile_pattern
from tensorkiln.lower.ops.regex.characters import CASED_CODE_POINTS
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.searching import count_up_to, find
from tensorkiln.te import Expr, Status, Tensor, strings


def vocabulary(words: Iterable[str], dtype: DType) -> list[str]:
    """In the order that searching needs, and without those that are too long to occur."""
    distinct = sorted(set(map(utf8, words)))
    return [from_utf8(word) for word in distinct if len(word) <= dtype.max_string]


def _too_long(dtype: DType) -> str:
    return f"a result must have at most {dtype.max_string} bytes; raise --max-string"


@contextmanager
def _characters(code: Builder, text: Expr) -> Iterator[Expr]:
    """Loop over the code points."""
    at = code.variable("at", 0)
    with code.while_(at < strings.length(text)):
        character = code.let("character", strings.character(text, at))
        code.assign(at, at + strings.width(character))
        yield character


@operator("StringConcat")
def string_concat(a: Tensor, b: Tensor) -> Tensor:
    def fits(*i: Expr) -> Expr:
        return strings.length(read(a, i)) + strings.length(read(b, i)) <= a.dtype.max_string

    te.require_all(
        broadcast_shapes(a.shape, b.shape), fits, _too_long(a.dtype), Status.CAPACITY, Bound.STRING
    )
    return elementwise(strings.concat, a, b)


@operator("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    automaton = compile_pattern(from_utf8(pattern))
    starts, kinds = te.constant(automaton.starts, INT32), te.constant(automaton.kinds, INT32)
    moves, accepts = te.constant(automaton.moves, "uint16"), te.constant(automaton.accepts, BOOL)
    code = Procedure()
    y = code.tensor(x.shape, BOOL)
    with code.grid(x.shape) as i:
        state = code.variable("state", 0)
        with _characters(code, code.let("text", x[i])) as character:
            code.assign(state, moves[state, kinds[count_up_to(code, starts, character) - 1]])
        code.store(y[i], accepts[state])
    return y


def _is_blank(byte: Expr) -> Expr:
    return te.equal(byte, ord(" ")) | ((byte >= ord("\t")) & (byte <= ord("\r")))


@operator("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    mark = utf8(delimiter)
    most = x.dtype.max_string // len(mark) + 1 if mark else (x.dtype.max_string + 1) // 2
    most = most if maxsplit < 0 else min(most, maxsplit + 1)
    code = Procedure()
    pieces, counts = code.tensor((*x.shape, most), x.dtype), code.tensor(x.shape, INT64)
    with code.grid(x.shape) as i:
        text = code.let("text", x[i])
        at, end = code.variable("at", 0), code.variable("end", strings.length(text))
        count = code.variable("count", 0)

        def separates(position: Expr) -> Expr:
            if not mark:
                return _is_blank(strings.byte(text, position))
            found = [strings.byte(text, position + k) for k in range(len(mark))]
            return te.all_of(list(map(te.equal, found, mark)))

        if not mark:
            with code.while_(separates(end - 1)):
                code.assign(end, end - 1)
        with code.while_(at <= end):
            if not mark:
                with code.while_(separates(at)):
                    code.assign(at, at + 1)
                code.break_if(at >= end)
            start = code.let("start", at)
            with code.while_((at < end) & (~separates(at) | te.equal(count, most - 1))):
                code.assign(at, at + 1)
            code.store(pieces[*i, count], strings.substring(text, start, at))
            code.assign(count, count + 1)
            code.assign(at, at + max(len(mark), 1))
        code.store(counts[i], count)
    axes = [te.reduce_axis(size) for size in x.shape]
    longest = te.compute((), lambda: te.maximum(te.max(counts[axes], axes), 0))
    shape = (*x.shape, te.size(longest[()], most, "pieces"))
    empty = te.const("", x.dtype)
    return te.compute(shape, lambda *i: te.where(i[-1] < counts[i[:-1]], pieces[i], empty)), counts


@functools.cache
def _case_table(change: Callable[[str], str]) -> dict[int, int]:
    """Characters that change into one other; "ß" has none in upper case."""
    changed = {point: change(chr(point)) for point in range(CASED_CODE_POINTS)}
    return {old: ord(new) for old, new in changed.items() if len(new) == 1 and ord(new) != old}


def _recased(x: Tensor, change: Callable[[str], str]) -> Tensor:
    table = _case_table(change)
    olds, news = te.constant(list(table), INT32), te.constant(list(table.values()), INT32)
    code = Procedure()
    y = code.tensor(x.shape, x.dtype)
    with code.grid(x.shape) as i:
        result = code.variable("result", te.const("", x.dtype))
        with _characters(code, code.let("text", x[i])) as character:
            place = find(code, olds, character)
            new = code.let("changed", te.where(place >= 0, news[place], character))
            fits = strings.length(result) + strings.width(new) <= x.dtype.max_string
            code.check(fits, _too_long(x.dtype), Status.CAPACITY, Bound.STRING)
            code.assign(result, strings.append(result, new))
        code.store(y[i], result)
    return y


@operator("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    """Case follows Unicode's own table, whatever the locale."""
    changes = {"NONE": None, "LOWER": str.lower, "UPPER": str.upper}
    require_choice(case_change_action, changes, "case_change_action")
    te.require(x.rank in (1, 2) and x.shape[:-1] in ((), (1,)), "the input must be [C] or [1, C]")
    row, change = (0,) * (x.rank - 1), changes[case_change_action]
    words = x if change is None else _recased(x, change)
    if not stopwords and te.lower(x.size) > 0:
        return words
    compared = x
    if not is_case_sensitive:
        compared = words if change is str.lower else _recased(x, str.lower)
        stopwords = [from_utf8(word).translate(_case_table(str.lower)) for word in stopwords]
    stops = te.constant(vocabulary(stopwords, x.dtype), x.dtype)
    room = max(x.capacity, 1)
    code = Procedure()
    kept, total = code.tensor([room], x.dtype), code.tensor((), INT64)
    code.store(kept[0], te.const("", x.dtype))
    count = code.variable("count", 0)
    with code.loop(x.size) as i, code.if_(find(code, stops, compared[*row, i]) < 0):
        code.store(kept[count], words[*row, i])
        code.assign(count, count + 1)
    code.store(total[()], te.maximum(count, 1))
    return te.compute((*x.shape[:-1], te.size(total[()], room, "words")), lambda *i: kept[i[-1]])
