"""Timing several callables against each other on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

# Long enough to warm the caches for a small model, and short beside any drift.
_TURN_SECONDS = 0.01
# The clock of a running thread advances only with the scheduler's tick.
_TICK_SECONDS = 0.01
_MOST_TICKS_WAITED = 30
_NEGLIGIBLE_SECONDS = 1e-4


def time_interleaved(
    callables: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 5
) -> dict[str, float]:
    """The median seconds of a call of each. They take turns for at least `seconds` and `rounds`."""
    times: dict[str, list[float]] = {name: [] for name in callables}
    for call in callables.values():
        _take_turn(call)
    end, finished = time.perf_counter() + seconds, 0
    while callables and (finished < max(rounds, 1) or time.perf_counter() < end):
        for name, call in callables.items():
            times[name] += _take_turn(call)
        finished += 1
    return {name: statistics.median(each) for name, each in times.items()}


def medians_of(read: Callable[[], Sequence[float]], seconds: float, calls: int) -> list[float]:
    """The median of each figure that a call gives, over at least `seconds` and `calls`."""
    readings: list[Sequence[float]] = []
    end = time.perf_counter() + seconds
    while len(readings) < calls or time.perf_counter() < end:
        readings.append(read())
    return [statistics.median(figures) for figures in zip(*readings, strict=True)]


def _take_turn(call: Callable[[], object]) -> list[float]:
    elsewhere = _seconds_of_other_threads()
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    _let_workers_fall_asleep(elsewhere)
    return times


def _let_workers_fall_asleep(before: float) -> None:
    """Thread pools spin for a while after their work, which would slow whoever is timed next."""
    for _ in range(_MOST_TICKS_WAITED):
        now = _seconds_of_other_threads()
        if now - before < _NEGLIGIBLE_SECONDS:
            return
        before = now
        time.sleep(_TICK_SECONDS)


def _seconds_of_other_threads() -> float:
    return time.process_time() - time.thread_time()
