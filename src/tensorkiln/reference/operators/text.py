"""Operators on strings."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.reference.registry import operator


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
    fold = str if is_case_sensitive else str.lower
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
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
