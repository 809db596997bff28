"""When two results count as the same, and how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, is_float, type_info
from tensorkiln.tools.peers import Values

# An error may be the first number times the element's scale, plus the second.
TOLERANCES = {
    "float64": (1e-7, 1e-12),
    "float32": (1e-4, 1e-6),
    "float16": (1e-2, 1e-4),
    "bfloat16": (6e-2, 1e-3),
}
# A magnitude is huge if it lies above a gap of this ratio, or this far above the lower quartile.
# The second is five standard deviations of a normal distribution.
_GAP, _SPREAD = 100, 16
# Inputs are nudged by about so many ULP. An error may be so many times what that changes.
_NUDGE_ULP, _NUDGES, _SENSITIVITY = 2, 2, 64
# Of the standard deviation: the root mean square and the largest of the errors that spread from
# values near a tie, which may round either way.
_NOISE_RMS, _NOISE_PEAK = 0.05, 0.25
# Rounding alone does not move so many different codes this far in one direction, on average.
_FEWEST_CODES, _MOST_BIAS = 16, 0.375


@dataclass(frozen=True)
class Precision:
    """What a value went through."""

    coarsest: str = "float64"
    # It is computed from a quantized value, so a tie may have gone either way before it.
    quantized: bool = False
    # It is a quantized tensor itself, whose elements count steps.
    steps: bool = False
    random: bool = False


@dataclass(frozen=True)
class Difference:
    name: str
    passed: bool
    rule: str
    # What is wrong beyond the figures: a type, a shape, a misplaced NaN.
    problem: str = ""
    # The error that is the largest beside its limit, and that limit.
    max_error: float | None = None
    limit: float | None = None
    cosine: float | None = None
    max_ulp: int | None = None
    worst_at: list[int] | None = None
    # The root mean square of the errors, over that of the oracle's values.
    rms_error: float | None = None

    @property
    def explanation(self) -> str:
        return self.problem or f"differs by {self.max_error:.2g}"

    @property
    def is_disputed(self) -> bool:
        """Whether it fails, or passes only because a quantized value may have rounded otherwise."""
        return not self.passed or (self.rule not in TOLERANCES and bool(self.max_error))

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.passed, (self.max_error or 0) / (self.limit or 1)


def nudged(inputs: Values) -> Iterator[dict[str, Any]]:
    """Copies whose floats differ in the last bits. Whole numbers stay, as they may be counts."""
    random = np.random.default_rng(0)

    def nudge(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.name not in TOLERANCES:
            return value
        if np.array_equal(value, np.round(value)):
            return value
        spread = _NUDGE_ULP * float(type_info(value.dtype).eps)
        with np.errstate(over="ignore"):
            return np.asarray(value * random.normal(1, spread, value.shape)).astype(value.dtype)

    return ({name: nudge(value) for name, value in inputs.items()} for _ in range(_NUDGES))


def compare_all(
    got: Values,
    want: Values,
    precisions: Mapping[str, Precision],
    nearby: Callable[[], Sequence[Values]] = tuple,
) -> list[Difference]:
    """Compare what both have. `nearby` gives the oracle's results for `nudged` inputs."""

    def compare_one(name: str) -> list[Difference]:
        precision = precisions.get(name, Precision())
        return compare(name, got[name], want[name], precision, lambda: [x[name] for x in nearby()])

    return [difference for name in got if name in want for difference in compare_one(name)]


def compare(
    name: str, got: Any, want: Any, precision: Precision, nearby: Callable[[], list[Any]] = list
) -> list[Difference]:
    """One difference for a tensor, and one for each element of a sequence."""
    if _structure(got) != _structure(want):
        return [Difference(name, False, "exact", f"is {_structure(got)}, not {_structure(want)}")]

    def alike() -> list[Any]:
        return [each for each in nearby() if _structure(each) == _structure(want)]

    def compare_item(n: int) -> list[Difference]:
        return compare(f"{name}[{n}]", got[n], want[n], precision, lambda: [x[n] for x in alike()])

    if isinstance(want, np.ndarray):
        return [_compare_arrays(name, got, want, precision, alike)]
    found = [each for n in range(len(want or ())) for each in compare_item(n)]
    return found or [Difference(name, True, "exact")]


def _structure(value: Any) -> str:
    if isinstance(value, np.ndarray):
        kind = "string" if value.dtype.kind in "OU" else value.dtype.name
        return f"{kind}{list(value.shape)}"
    return "absent" if value is None else f"a sequence of {len(value)}"


def coarser(a: str, b: str) -> str:
    return max(a, b, key=lambda name: TOLERANCES[name])


def simple_limits(want: Array, precision: Precision) -> tuple[float, float]:
    """For a check with no oracle at hand: an error may be the first, or the second times its value.

    Only the values above a gap, such as a mask's, are kept from raising the limit of the others.
    """
    if want.dtype.name not in TOLERANCES:
        return float(precision.steps), 0
    relative, absolute = TOLERANCES[coarser(want.dtype.name, precision.coarsest)]
    wide = want.astype(np.float64)
    return relative * float(_below_gap(wide[np.isfinite(wide)]).max(initial=0)) + absolute, relative


def _compare_arrays(
    name: str, got: Array, want: Array, precision: Precision, nearby: Callable[[], list[Array]]
) -> Difference:
    floating = is_float(want.dtype)
    if not want.size or not (floating or precision.steps):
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
    ulps = np.where(finite, _ulp_distances(got, want), 0) if floating else None

    problem = ""
    if want.dtype.name in TOLERANCES:
        rule = coarser(want.dtype.name, precision.coarsest)
        limits = float_limits(b, rule)
        disputed, most = errors > limits, limits.max()
        # After a quantization, a nudge may move a value by a whole step.
        if disputed.any() and errors.max() <= most and not precision.quantized:
            limits = limits.clip(_SENSITIVITY * _movement(b, nearby(), disputed), most)
    elif ulps is None:
        rule, limits = "one step", np.ones_like(b)
        problem = "" if precision.quantized else _bias(a, b)
    else:
        rule, errors, limits = "one ULP", ulps.astype(np.float64), np.ones_like(b)
    if precision.quantized and not problem and (errors > limits).any():
        rule, errors, deviation = "quantized", np.abs(a - b), float(b[_is_ordinary(b)].std())
        limits = np.maximum(limits * (want.dtype.name in TOLERANCES), _NOISE_PEAK * deviation)
        if math.sqrt(np.mean(errors**2)) > _NOISE_RMS * deviation:
            problem = f"the RMS error is over {_NOISE_RMS:.0%} of the standard deviation"

    with np.errstate(over="ignore", divide="ignore"):
        worst = int(np.divide(errors, limits, where=errors > 0, out=np.zeros_like(b)).argmax())
    error, limit = float(errors[worst]), float(limits[worst])
    if misplaced.any():
        problem = f"NaN or infinity differs in {misplaced.sum()} places"
        worst = int(misplaced.argmax())
    place = [int(x) for x in np.unravel_index(worst, want.shape)] if error or problem else None
    ulp = None if ulps is None else int(ulps.max())
    passed = error <= limit and not problem
    return Difference(
        name, passed, rule, problem, error, limit, _cosine(a, b), ulp, place, _rms_error(a, b)
    )


def float_limits(want: Array, rule: str) -> Array:
    """A small element may be what is left of terms as large as the tensor's ordinary elements."""
    relative, absolute = TOLERANCES[rule]
    scale = np.abs(want[_is_ordinary(want)]).max()
    limits: Array = relative * np.maximum(np.abs(want), scale) + absolute
    return limits


def _is_ordinary(values: Array) -> Array:
    """Which elements are not huge beside the rest, as a mask's -1e9 is. None up to 1 is huge."""
    below = _below_gap(values)
    largest = min(below[-1], max(_SPREAD * float(np.quantile(below, 0.25)), 1))
    ordinary: Array = np.abs(values) <= largest
    return ordinary


def _below_gap(values: Array) -> Array:
    """The magnitudes up to the first gap. Each counts once, since one may fill most of a tensor."""
    distinct = np.unique(np.abs(values))
    gaps = np.flatnonzero(distinct[1:] / _GAP > np.maximum(distinct[:-1], 1))
    return distinct[: gaps[0] + 1] if gaps.size else distinct


def _movement(want: Array, nearby: Sequence[Array], where: Array) -> float:
    """How far the oracle's own results move there, which is far if large terms cancel."""
    moves = (np.abs(x.astype(np.float64).ravel()[where] - want[where]) for x in nearby)
    return max((float(x[np.isfinite(x)].max(initial=0)) for x in moves), default=0)


def _bias(got: Array, want: Array) -> str:
    """Each code counts once, since equal values all round the same way."""
    _, groups, counts = np.unique(want, return_inverse=True, return_counts=True)
    bias = float((np.bincount(groups, got - want) / counts).mean())
    biased = len(counts) >= _FEWEST_CODES and abs(bias) > _MOST_BIAS
    return f"the codes are {bias:+.2f} steps off on average" if biased else ""


def _ulp_distances(got: Array, want: Array) -> Array:
    """How many values of the type lie between each pair."""
    info = type_info(want.dtype)
    sign = np.uint64(1 << (info.bits - 1) if float(info.min) < 0 else 0)
    a, b = (x.reshape(-1).view(f"u{x.itemsize}").astype(np.uint64) for x in (got, want))
    opposite = (a & sign) != (b & sign)
    a, b = a & ~sign, b & ~sign
    return np.where(opposite, a + b, np.maximum(a, b) - np.minimum(a, b))


def _rms_error(a: Array, b: Array) -> float | None:
    if not (peak := np.abs(b).max()):
        return None
    with np.errstate(over="ignore"):
        ratio = float(np.linalg.norm(a / peak - b / peak) / np.linalg.norm(b / peak))
    return ratio if math.isfinite(ratio) else None


def _cosine(a: Array, b: Array) -> float:
    if not a.any() or not b.any():
        return float(np.array_equal(a, b))
    a, b = a / np.abs(a).max(), b / np.abs(b).max()
    return min(float((a * b).sum()) / math.sqrt((a * a).sum() * (b * b).sum()), 1.0)
