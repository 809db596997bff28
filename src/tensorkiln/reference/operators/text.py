"""Operators on strings."""

from __future__ import annotations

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
