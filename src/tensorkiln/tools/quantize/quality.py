"""Scoring a quantized model against the float model, and against labels."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.tools.data.samples import Spool
from tensorkiln.tools.quantize.running import Run


@dataclass
class Noise:
    """Sums over pairs of tensors. What is not finite in the float tensor does not count."""

    signal: float = 0.0
    error: float = 0.0
    overlap: float = 0.0

    def add(self, want: Array, got: Array) -> None:
        want, finite = want.astype(np.float64), np.isfinite(want)
        # Where quantizing changes how many results there are, all of them count as lost.
        got = got if got.shape == want.shape else np.zeros_like(want)
        want, got = want[finite], got[finite].astype(np.float64)
        with np.errstate(all="ignore"):
            self.signal += float(want @ want)
            self.error += float(np.square(got - want).sum())
            self.overlap += float(want @ got)

    @property
    def sqnr_db(self) -> float:
        if self.error == 0:
            return math.inf
        ratio = self.signal / self.error
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def cosine(self) -> float:
        norms = self.signal * (self.error - self.signal + 2 * self.overlap)
        return min(self.overlap / math.sqrt(norms), 1.0) if norms > 0 else float(self.error == 0)


@dataclass(frozen=True)
class OutputQuality:
    name: str
    # None if the output is not float. Infinite if it is exact.
    sqnr_db: float | None
    # The percentage of equal answers, if the output is scores of classes, or whole numbers.
    top1_agreement: float | None


@dataclass(frozen=True)
class Quality:
    samples: int
    outputs: list[OutputQuality]
    # Percentages, if there are labels.
    accuracy_before: float | None = None
    accuracy_after: float | None = None

    @property
    def worst_sqnr_db(self) -> float:
        return min((x.sqnr_db for x in self.outputs if x.sqnr_db is not None), default=math.inf)

    @property
    def drop(self) -> float | None:
        """The accuracy lost, in points. Without labels, the share of answers that changed."""
        if self.accuracy_before is not None and self.accuracy_after is not None:
            return self.accuracy_before - self.accuracy_after
        agreements = [x.top1_agreement for x in self.outputs if x.top1_agreement is not None]
        return 100 - min(agreements) if agreements else None


class Judge:
    """Stores the float model's results, and compares quantized models with them."""

    def __init__(self, run: Run, samples: Spool, labels: Array | None = None) -> None:
        self._samples, self._wanted = samples, Spool()
        answers: dict[str, int] = defaultdict(int)
        for results in run(samples):
            outputs = {name: x for name, x in results.items() if _is_numeric(x)}
            self._wanted.append(outputs)
            for name, x in outputs.items():
                answers[name] += 0 if (given := _answers(x)) is None else given.size
        self._labels = labels
        self._labelled = None if labels is None else _labelled_output(answers, labels)
        if labels is not None and self._labelled is not None:
            classes = _classes(next(iter(self._wanted))[self._labelled])
            if classes and labels.max() >= classes:
                raise InputError(
                    f"there is a label {labels.max()}, but {self._labelled!r} scores the classes "
                    f"from 0 to {classes - 1}"
                )

    def assess(self, run: Run, most: int | None = None) -> Quality:
        """On all the samples, or on at most `most` of them, which leaves out accuracy."""
        chosen = self._samples.chosen(most)
        inputs, targets = (
            itertools.islice(each, 0, chosen.stop, chosen.step)
            for each in (self._samples, self._wanted)
        )
        noises: dict[str, Noise] = defaultdict(Noise)
        agreements: dict[str, _Share] = defaultdict(_Share)
        before, after = _Share(), _Share()
        wanted: Mapping[str, Array] = {}
        for results, wanted in zip(run(inputs), targets, strict=True):
            for name, want in wanted.items():
                if want.dtype.kind == "f":
                    noises[name].add(want, results[name])
                if (expected := _answers(want)) is None:
                    continue
                answers = _answers(results[name])
                agreements[name].add(expected, answers)
                if name == self._labelled and self._labels is not None and most is None:
                    truth = self._labels[before.count : before.count + expected.size]
                    before.add(truth, expected)
                    after.add(truth, answers)
        outputs = [
            OutputQuality(name, noises[name].sqnr_db if name in noises else None, share.percent)
            for name in wanted
            for share in [agreements[name]]
        ]
        return Quality(len(chosen), outputs, before.percent, after.percent)


@dataclass
class _Share:
    equal: int = 0
    count: int = 0

    def add(self, want: Array, got: Array | None) -> None:
        self.count += want.size
        if got is not None and got.shape == want.shape:
            self.equal += int((got == want).sum())

    @property
    def percent(self) -> float | None:
        return 100 * self.equal / self.count if self.count else None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _answers(output: Array) -> Array | None:
    """Each sample's top-1 class. An integer output is taken for classes already."""
    if output.dtype.kind != "f":
        return output.ravel()
    classes = _classes(output)
    return np.asarray(output.reshape(-1, classes).argmax(1)) if classes else None


def _classes(output: Array) -> int:
    """The number of classes if the shape is [batch, classes], ignoring unit axes. Else 0."""
    sizes = [size for size in output.shape[output.ndim > 1 :] if size != 1]
    return sizes[0] if len(sizes) == 1 and output.dtype.kind == "f" else 0


def _labelled_output(answers: Mapping[str, int], labels: Array) -> str:
    for name, count in answers.items():
        if count == labels.size:
            return name
    if counts := [count for count in answers.values() if count]:
        raise InputError(
            f"there are {labels.size} labels for {counts[0]} samples",
            "Give one class for each sample that is scored, in the same order.",
        )
    raise InputError("labels need an output of scores [batch, classes], and the model has none")
