"""Times single operators and small groups beside ONNX Runtime, and prints the losses first.

python benchmarks/operators.py [REGEX]
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import tempfile
from dataclasses import dataclass

import tensorkiln as tk
from layers import LAYERS, Layer
from tensorkiln.tools.bench.timing import time_interleaved
from tensorkiln.tools.peers import onnxruntime_session
from tensorkiln.tools.verify.comparison import Precision, compare_all


@dataclass(frozen=True)
class Result:
    name: str
    ours: float
    theirs: float
    schedules: str
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def measure(layer: Layer, seconds: float) -> Result:
    proto, inputs = layer.build()
    model = tk.compile(proto, dims=layer.ranges)
    session = onnxruntime_session(proto.SerializeToString(), threads=1, optimized=True)
    got = model.run(inputs)
    want = dict(zip(got, session.run(None, inputs), strict=True))
    # A code that is near a tie may round either way.
    rounding = Precision(quantized=layer.is_quantized, steps=layer.is_quantized)
    differences = compare_all(got, want, dict.fromkeys(got, rounding))
    calls = {"ours": lambda: model.run(inputs), "theirs": lambda: session.run(None, inputs)}
    times = time_interleaved(calls, seconds, rounds=3)
    kinds = dict.fromkeys(kernel.schedule.split()[0] for kernel in model.manifest.kernels)
    agrees = all(each.passed for each in differences)
    return Result(layer.name, times["ours"], times["theirs"], ", ".join(kinds), agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", metavar="REGEX")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing, for each row")
    arguments = parser.parse_args()
    chosen = [layer for layer in LAYERS if re.search(arguments.pattern, layer.name)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        results = [measure(layer, arguments.seconds) for layer in chosen]
    print("| Layer | Ratio | Ours, µs | ONNX Runtime, µs | Schedules |\n|---|--:|--:|--:|---|")
    for x in sorted(results, key=lambda result: result.ratio):
        times = f"{x.ratio:.2f} | {x.ours * 1e6:.0f} | {x.theirs * 1e6:.0f}"
        print(f"| {x.name} | {times} | {x.schedules} |" + " DIFFERS" * (not x.agrees))
    ratios = [result.ratio for result in results]
    behind = sum(ratio < 1 for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"\n{len(ratios)} rows, {behind} under 1. Geometric mean {mean:.2f}")
    return not all(result.agrees for result in results)


if __name__ == "__main__":
    raise SystemExit(main())
