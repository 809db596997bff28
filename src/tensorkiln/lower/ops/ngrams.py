"""Counting n-grams of words or numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, INT64, from_utf8
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.searching import find
from tensorkiln.lower.ops.text import vocabulary
from tensorkiln.te import Expr, Tensor


def _grams(pool: Sequence[Any], starts: Sequence[int]) -> Iterator[Sequence[Any]]:
    """The pool holds those of one item, then those of two, and so on."""
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % length == 0
        te.require(fits, "ngram_counts must divide the pool into whole n-grams")
        yield from (pool[at : at + length] for at in range(start, end, length))


def _trie(columns: Mapping[tuple[int, ...], int], tokens: int) -> tuple[Tensor, Tensor]:
    """The edges as `node * tokens + token`, ascending, and the column or -1 where each ends.

    The root is node 0, and edge `e` leads to node `e + 1`.
    """
    prefixes = {gram[:length] for gram in columns for length in range(1, len(gram) + 1)}
    paths = sorted(prefixes, key=lambda path: (len(path), path))
    nodes = {path: number for number, path in enumerate([(), *paths])}
    edges = [nodes[path[:-1]] * tokens + path[-1] for path in paths]
    return te.constant(edges, INT64), te.constant([columns.get(path, -1) for path in paths], INT32)


def _token_numbers(x: Tensor, known: Sequence[Any]) -> Tensor:
    keys = te.constant(known, x.dtype if x.dtype.is_string else INT64)
    code = Procedure()
    numbers = code.tensor(x.shape, INT64)
    with code.grid(x.shape) as i:
        code.store(numbers[i], find(code, keys, te.cast(x[i], keys.dtype)))
    return numbers


def _counted(
    tokens: Tensor, count: int, columns: Mapping[tuple[int, ...], int], width: int, skips: int
) -> Tensor:
    edges, ends = _trie(columns, count)
    *rows, length = tokens.shape
    code = Procedure()
    counts = code.copy(te.full((*rows, width), 0, FLOAT32))
    with code.grid((*rows, min(skips + 1, te.upper(length)), length)) as (*row, skip, start):
        node, at = code.variable("node", 0), code.variable("at", start)
        with code.while_(at < length):
            token = code.let("token", tokens[*row, at])
            code.break_if(token < 0)
            edge = find(code, edges, te.cast(node, INT64) * count + token)
            code.break_if(edge < 0)
            column = code.let("column", ends[edge])
            # A single item is the same n-gram whatever is skipped.
            with code.if_((column >= 0) & ((node > 0) | te.equal(skip, 0))):
                code.store(counts[*row, column], counts[*row, column] + 1)
            code.assign(node, edge + 1)
            code.assign(at, at + skip + 1)
    return counts


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    require_choice(mode, ("TF", "IDF", "TFIDF"), "mode")
    te.require(x.rank in (1, 2), "the input must be [C] or [N, C]")
    te.require(max_skip_count >= 0, "max_skip_count cannot be negative")
    pool: Sequence[Any] = list(map(from_utf8, pool_strings)) if x.dtype.is_string else pool_int64s
    grams = list(_grams(pool, ngram_counts))
    fits = len(grams) == len(ngram_indexes) and min(ngram_indexes, default=-1) >= 0
    te.require(fits, "ngram_indexes must have a column for each n-gram of the input's kind")
    width = max(ngram_indexes) + 1
    te.require(len(weights) in (0, len(grams)), "weights must have one for each n-gram")
    known = vocabulary(pool, x.dtype) if x.dtype.is_string else sorted(set(pool))
    numbers = {token: number for number, token in enumerate(known)}
    columns = {
        tuple(numbers[token] for token in gram): column
        for gram, column in zip(grams, ngram_indexes, strict=True)
        if min_gram_length <= len(gram) <= max_gram_length and all(t in numbers for t in gram)
    }
    if not columns:
        return te.full((*x.shape[:-1], width), 0, FLOAT32)
    counts = _counted(_token_numbers(x, known), len(known), columns, width, max_skip_count)
    by_column = dict(zip(ngram_indexes, weights, strict=False))
    factors = te.constant([by_column.get(column, 0) for column in range(width)], FLOAT32)

    def element(*i: Expr) -> Expr:
        count = te.minimum(counts[i], 1) if mode == "IDF" else counts[i]
        return count * factors[i[-1]] if weights and mode != "TF" else count

    return te.compute(counts.shape, element)
