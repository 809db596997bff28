"""When two results count as the same, and how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, is_float, type_info

# The largest error is the first number times the largest magnitude wanted, plus the second.
TOLERANCES = {
    "float64": (1e-7, 1e-12),
    "float32": (1e-4, 1e-6),
    "float16": (1e-2, 1e-4),
    "bfloat16": (6e-2, 1e-3),
}
# Of the standard deviation. A value that lies between two steps may round to either, and the
# layers after it spread that step.
QUANTIZED_NOISE = 0.05


@dataclass(frozen=True)
class Precision:
    """What a value went through: the coarsest float type, and whether anything quantized it."""

    coarsest: str = "float64"
    quantized: bool = False
    # The value is a quantized tensor itself, whose elements count steps.
    steps: bool = False
    random: bool = False


@dataclass(frozen=True)
class Difference:
    name: str
    passed: bool
    rule: str
    # What is wrong beyond the figures: a type, a shape, a misplaced NaN.
    problem: str = ""
    max_error: float | None = None
    limit: float | None = None
    cosine: float | None = None
    max_ulp: int | None = None
    worst_at: list[int] | None = None


def compare_all(
    got: Mapping[str, Any], want: Mapping[str, Any], precisions: Mapping[str, Precision]
) -> list[Difference]:
    return [
        difference
        for name in got
        for difference in compare(name, got[name], want[name], precisions.get(name, Precision()))
    ]


def compare(name: str, got: Any, want: Any, precision: Precision) -> list[Difference]:
    """One difference for a tensor, and one for each element of a sequence."""
    if _structure(got) != _structure(want):
        return [Difference(name, False, "exact", f"is {_structure(got)}, not {_structure(want)}")]
    if isinstance(want, np.ndarray):
        return [_compare_arrays(name, got, want, precision)]
    items = enumerate(zip(got or (), want or (), strict=True))
    found = [each for n, pair in items for each in compare(f"{name}[{n}]", *pair, precision)]
    return found or [Difference(name, True, "exact")]


def _structure(value: Any) -> str:
    if isinstance(value, np.ndarray):
        kind = "string" if value.dtype.kind in "OU" else value.dtype.name
        return f"{kind}{list(value.shape)}"
    return "absent" if value is None else f"a sequence of {len(value)}"


def coarser(a: str, b: str) -> str:
    return max(a, b, key=lambda name: TOLERANCES[name])


def error_limit(want: Array, precision: Precision) -> float:
    """The largest error that any one element may have."""
    if want.dtype.name not in TOLERANCES:
        return float(precision.steps)
    relative, absolute = TOLERANCES[coarser(want.dtype.name, precision.coarsest)]
    wide = want.astype(np.float64)
    return relative * float(np.abs(wide[np.isfinite(wide)]).max(initial=0)) + absolute


def _compare_arrays(name: str, got: Array, want: Array, precision: Precision) -> Difference:
    floating = is_float(want.dtype)
    if not floating and not precision.steps:
        wrong = np.argwhere(np.atleast_1d(got != want))
        if not len(wrong):
            return Difference(name, True, "exact")
        problem = f"{len(wrong)} of {want.size} elements differ"
        return Difference(name, False, "exact", problem, worst_at=wrong[0][: want.ndim].tolist())

    a, b = (array.astype(np.float64).ravel() for array in (got, want))
    finite = np.isfinite(a) & np.isfinite(b)
    misplaced = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    with np.errstate(over="ignore"):
        errors = np.abs(a - b)
    max_error = float(errors.max(initial=0))
    ulp = int(_ulp_distances(got, want)[finite].max(initial=0)) if floating else None

    limit: float | None
    if floating and want.dtype.name not in TOLERANCES:
        rule, limit, close = "one ULP", None, (ulp or 0) <= 1
    else:
        rule = coarser(want.dtype.name, precision.coarsest) if floating else "one step"
        limit = error_limit(want, precision)
        close = max_error <= limit
    if not close and precision.quantized:
        rule, limit = "quantized", None
        close = math.sqrt(np.mean(errors**2)) <= QUANTIZED_NOISE * float(b.std())

    problem = ""
    if misplaced.any():
        problem, errors = f"NaN or infinity differs in {misplaced.sum()} places", misplaced
    worst = np.unravel_index(errors.argmax(), want.shape) if errors.any() else None
    place = None if worst is None else [int(index) for index in worst]
    passed = close and not problem
    return Difference(name, passed, rule, problem, max_error, limit, _cosine(a, b), ulp, place)


def _ulp_distances(got: Array, want: Array) -> Array:
    """How many values of the type lie between each pair."""
    info = type_info(want.dtype)
    sign = np.uint64(1 << (info.bits - 1) if float(info.min) < 0 else 0)
    a, b = (x.reshape(-1).view(f"u{x.itemsize}").astype(np.uint64) for x in (got, want))
    opposite = (a & sign) != (b & sign)
    a, b = a & ~sign, b & ~sign
    return np.where(opposite, a + b, np.maximum(a, b) - np.minimum(a, b))


def _cosine(a: Array, b: Array) -> float:
    if not a.any() or not b.any():
        return float(np.array_equal(a, b))
    a, b = a / np.abs(a).max(), b / np.abs(b).max()
    return min(float((a * b).sum()) / math.sqrt((a * a).sum() * (b * b).sum()), 1.0)
