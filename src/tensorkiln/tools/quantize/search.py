"""Choices that are made by trying: the method of calibration, and the layers to raise."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import rewrite
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.tools.data.samples import Samples, Spool
from tensorkiln.tools.quantize import qdq
from tensorkiln.tools.quantize.placement import Group
from tensorkiln.tools.quantize.planning import Planner, Precisions
from tensorkiln.tools.quantize.quality import Judge, Quality
from tensorkiln.tools.quantize.running import Runner, evaluated
from tensorkiln.tools.quantize.settings import Precision, Settings

# Ranking runs the model once for each layer, and a ratio of energies needs few samples.
_RANKING_SAMPLES = 32
# Beyond this, compiling a trial takes less time than evaluating it.
_MOST_EVALUATED = 256
# Lets a drop that equals the limit pass despite floating-point rounding.
_SLACK = 1e-9
# Methods of calibration are compared on as many samples as touch about this many values. A model
# too large for the least number keeps the first method, as does one that gains under the margin.
_METHODS = ("mse", "percentile", "minmax")
_AFFORDABLE_VALUES = 1 << 24
_LEAST_SAMPLES, _MOST_SAMPLES = 16, 128
_MARGIN_DB = 0.5


@dataclass
class Trials:
    """Scores the model under any mixture of precisions."""

    planner: Planner
    judge: Judge
    runner: Runner
    # What the judge scores on.
    samples: Samples

    def simulated(self, precisions: Precisions, most: int | None = None) -> Quality:
        if (most or len(self.samples)) > _MOST_EVALUATED:
            return self.compiled(precisions)
        model = qdq.quantized(self.planner.model, self.planner.plan(precisions))
        return self.judge.assess(evaluated(model), most)

    def compiled(self, precisions: Precisions) -> Quality:
        model = qdq.quantized(self.planner.model, self.planner.plan(precisions))
        return self.judge.assess(self.runner.compiled(model, self.samples))


def choose_calibration(planner: Planner, precisions: Precisions, samples: Samples) -> None:
    """Pick the method by the outputs' SQNR, which the least error per tensor does not ensure."""
    cost = planner.values_seen // len(samples) + rewrite.stored_bytes(planner.model) // 4
    count = min(_AFFORDABLE_VALUES // max(cost, 1), len(samples), _MOST_SAMPLES)
    if count < _LEAST_SAMPLES:
        return
    some, chosen = Spool(), samples.chosen(count)
    for inputs in itertools.islice(samples, 0, chosen.stop, chosen.step):
        some.append(inputs)
    try:
        judge = Judge(evaluated(planner.model), some)
    except UnsupportedError:
        return
    scores = {}
    for method in _METHODS:
        planner.choose_ranges_by(method)
        model = qdq.quantized(planner.model, planner.plan(precisions))
        scores[method] = judge.assess(evaluated(model)).worst_sqnr_db
    scores[_METHODS[0]] += _MARGIN_DB
    planner.choose_ranges_by(max(scores, key=scores.__getitem__))


def sensitivities(trials: Trials, precisions: Precisions) -> dict[Group, float]:
    """The worst output's SQNR when each group alone is quantized, the most harmful first."""
    trials.runner.observer.progress(f"Trying each of {len(precisions)} layers alone")
    found = {
        group: trials.simulated({group: precision}, _RANKING_SAMPLES).worst_sqnr_db
        for group, precision in precisions.items()
    }
    return dict(sorted(found.items(), key=lambda entry: entry[1]))


def meets(quality: Quality, settings: Settings) -> bool:
    if settings.min_sqnr is not None and quality.worst_sqnr_db < settings.min_sqnr:
        return False
    if settings.max_drop is None:
        return True
    if quality.drop is None:
        raise ModelError("--max-drop needs an output of scores [batch, classes]", "Use --min-sqnr.")
    return quality.drop <= settings.max_drop + _SLACK


def raise_to_floor(
    trials: Trials, precisions: Precisions, ranking: list[Group], settings: Settings
) -> tuple[Precisions, Quality]:
    """Precisions that meet the floor as compiled C, or the highest that are allowed."""
    steps = settings.higher_precisions

    def is_enough(raised: Precisions) -> bool:
        trials.runner.observer.progress(f"Trying with {len(raised)} of the layers raised")
        return meets(trials.simulated({**precisions, **raised}), settings)

    raised = fewest(ranking, steps, is_enough) if steps else {}
    # The simulation may be a step away from the integer kernels, so check the compiled model.
    while not meets(quality := trials.compiled({**precisions, **raised}), settings):
        left = [group for group in ranking if steps and raised.get(group) != steps[-1]]
        if not left:
            break
        raised[left[0]] = steps[steps.index(raised[left[0]]) + 1 if left[0] in raised else -1]
    return {**precisions, **raised}, quality


def fewest(
    ranking: list[Group], steps: list[Precision], is_enough: Callable[[Precisions], bool]
) -> dict[Group, Precision]:
    """Raise the most harmful groups all the way, and then lower each as far as it can go.

    Noise powers roughly add, so the first n of the ranking are the best n to raise.
    """

    def head(count: int) -> dict[Group, Precision]:
        return dict.fromkeys(ranking[:count], steps[-1])

    count = bisect.bisect_left(range(len(ranking) + 1), True, key=lambda n: is_enough(head(n)))
    raised = head(count)
    if count > len(ranking):
        return raised
    # The bisection has shown that the last one is needed.
    for group in reversed(ranking[: max(count - 1, 0)]):
        if is_enough(others := {each: step for each, step in raised.items() if each is not group}):
            raised = others
    for group in reversed(raised):
        lower = (step for step in steps[:-1] if is_enough(raised | {group: step}))
        raised[group] = next(lower, steps[-1])
    return raised
