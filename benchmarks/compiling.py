"""Times compiling, the C compiler included: the benchmark set, and chains of equal convolutions.

python benchmarks/compiling.py [ROW ...]
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from typing import Any

import tensorkiln as tk
from layers import Layer
from suites import SUITES

REPEATS = 2


def seconds_for(model: Any, **options: Any) -> float:
    def once() -> float:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TENSORKILN_CACHE"] = cache
            start = time.perf_counter()
            _ = tk.compile(model, **options).code
            return time.perf_counter() - start

    return min(once() for _ in range(REPEATS))


def chain(count: int) -> Any:
    names = ["x", *(f"t{n}" for n in range(1, count)), "y"]
    nodes = (f"{names[n + 1]} = Conv<pads=[1,1,1,1]>({names[n]}, w{n})" for n in range(count))
    weights = {f"w{n}": (32, 32, 3, 3) for n in range(count)}
    return Layer("chain", "float[1,32,28,28] x", " ".join(nodes), weights).build()[0]


if __name__ == "__main__":
    print("| Model | Seconds |\n|---|--:|")
    for row in (entry.row for entry in SUITES["main"]):
        if row.name in (sys.argv[1:] or [row.name]):
            print(f"| {row.name} | {seconds_for(row.locate(), **row.options):.2f} |", flush=True)
    for count in (4, 48):
        print(f"| {count} equal convolutions | {seconds_for(chain(count)):.2f} |")
