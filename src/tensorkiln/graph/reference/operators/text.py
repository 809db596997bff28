"""Operators on strings."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, from_utf8, utf8
from tensorkiln.graph.reference.registry import operator

_BLANKS = " \t\n\v\f\r"


def _letter_by_letter(change: Callable[[str], str]) -> Callable[[str], str]:
    """As in ONNX Runtime, a letter never becomes several, and its neighbours do not matter."""
    return lambda word: "".join(change(x) if len(change(x)) == 1 else x for x in word)


@operator("StringSplit", widens=False)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> Any:
    """Without a delimiter, the last piece loses its trailing blanks too."""

    def split(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit)
        pieces = utf8(text.strip(_BLANKS)).split(None, maxsplit)
        return [from_utf8(piece) for piece in pieces]

    rows = [split(text) for text in x.flat]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
    counts = np.array([len(row) for row in rows], np.int64)
    return padded.reshape(*x.shape, width), counts.reshape(x.shape)


@operator("StringNormalizer", widens=False)
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Any:
    """Whole elements are dropped, accents stay, and the process's locale is left alone."""
    lower, upper = _letter_by_letter(str.lower), _letter_by_letter(str.upper)
    fold = str if is_case_sensitive else lower
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": lower, "UPPER": upper}
    stops = set(map(fold, stopwords))
    words = [changes[case_change_action](word) for word in x.flat if fold(word) not in stops]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Array,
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
) -> Any:
    """A weight belongs to an n-gram of the pool, not to a column of the result."""
    pool = tuple(pool_strings or pool_int64s)
    bounds = enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
    grams = [pool[at : at + n] for n, (start, end) in bounds for at in range(start, end, n)]
    y = np.zeros((*x.shape[:-1], max(ngram_indexes) + 1), np.float32)
    for row in np.ndindex(x.shape[:-1]):
        items = tuple(x[row].tolist())
        seen = Counter(
            items[start : start + n * step : step]
            for n in range(min_gram_length, max_gram_length + 1)
            for step in range(1, 2 if n == 1 else min(max_skip_count, len(items)) + 2)
            for start in range(len(items) - (n - 1) * step)
        )
        for number, (gram, column) in enumerate(zip(grams, ngram_indexes, strict=True)):
            count = min(seen[gram], 1) if mode == "IDF" else seen[gram]
            y[row][column] += count * (weights[number] if weights and mode != "TF" else 1)
    return y
