"""What varying sizes cost over fixed ones, and what a call from Python and `--help` cost."""

from __future__ import annotations

import subprocess
import sys
import timeit

import numpy as np

import tensorkiln as tk
import zoo
from tensorkiln import te
from tensorkiln.tools.bench.timing import time_interleaved


def varying_sizes() -> None:
    fixed = tk.compile(zoo.minilm(), dims={"batch_size": 1, "sequence_length": 128})
    varying = tk.compile(zoo.minilm(), dims={"batch_size": (1, 4), "sequence_length": (1, 256)})
    ones = np.ones((1, 128), np.int64)
    calls = {"fixed": lambda: fixed(ones, ones, ones), "varying": lambda: varying(ones, ones, ones)}
    times = time_interleaved(calls, seconds=3)
    ratio = times["varying"] / times["fixed"]
    print(f"MiniLM at 128 tokens: varying sizes take {ratio:.2f} times as long")


def python_call() -> None:
    """The C of this model takes nanoseconds, so all of the time is the call's."""
    x = te.placeholder((4,))
    model = tk.build([x], [te.compute(x.shape, lambda i: x[i] + 1)])
    values = np.zeros(4, np.float32)
    calls = {"model(x)": lambda: model(values), "model.run": lambda: model.run({"x": values})}
    for name, seconds in time_interleaved(calls).items():
        print(f"{name}: {seconds * 1e6:.1f} microseconds")


def help_text() -> None:
    command = [sys.executable, "-m", "tensorkiln", "compile", "--help"]
    times = timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=9)
    print(f"--help: {np.median(times):.2f} seconds")


if __name__ == "__main__":
    help_text()
    python_call()
    varying_sizes()
