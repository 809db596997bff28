"""Sets of characters, as ascending ranges of code points that include both ends."""

from __future__ import annotations

import functools
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

Characters: TypeAlias = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
# No later plane of Unicode has letters with a case.
CASED_CODE_POINTS = 0x20000


def union(*sets: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(itertools.chain(*sets)):
        if merged and first <= merged[-1][1] + 1:
            first, earlier = merged.pop()
            last = max(last, earlier)
        merged.append((first, last))
    return tuple(merged)


def complement(ranges: Characters) -> Characters:
    gaps = itertools.pairwise([(-1, -1), *ranges, (LAST + 1, LAST + 1)])
    return tuple((a + 1, b - 1) for (_, a), (b, _) in gaps if a + 1 < b)


def contains(ranges: Characters, point: int) -> bool:
    return any(first <= point <= last for first, last in ranges)


def _spans(ends: str) -> Characters:
    return union(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True))


POSIX = {
    name: _spans(ends)
    for name, ends in {
        "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ",
        "cntrl": "\0\x1f\x7f\x7f", "digit": "09", "graph": "!~", "lower": "az", "print": " ~",
        "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ", "word": "09AZ__az",
        "xdigit": "09AFaf",
    }.items()
}  # fmt: skip
PERL = {"d": POSIX["digit"], "s": _spans("\t\n\f\r  "), "w": POSIX["word"]}
NEWLINE = _spans("\n\n")
ANY = ((0, LAST),)


@functools.cache
def categories() -> dict[str, Characters]:
    """Unicode's general categories, such as L and Lu."""
    table: dict[str, list[tuple[int, int]]] = defaultdict(list)
    first = 0
    for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(LAST + 1)))):
        last = first + sum(1 for _ in run) - 1
        for key in () if name == "Cn" else (name, name[0]):
            table[key].append((first, last))
        first = last + 1
    return {"Any": ANY} | {name: union(ranges) for name, ranges in table.items()}


@functools.cache
def _case_families() -> list[list[int]]:
    families: dict[str, list[int]] = defaultdict(list)
    for point in range(CASED_CODE_POINTS):
        folded = chr(point).casefold()
        families[folded if len(folded) == 1 else chr(point).lower()].append(point)
    return [family for family in families.values() if len(family) > 1]


def in_any_case(ranges: Characters) -> Characters:
    met = (family for family in _case_families() if any(contains(ranges, x) for x in family))
    return union(ranges, ((point, point) for family in met for point in family))
