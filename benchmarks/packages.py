"""What a wheel costs: its start, and its speed beside the build for this processor alone.

python benchmarks/packages.py MODEL...
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

import tensorkiln as tk

# From after NumPy's import to the end of the first call, in a new process.
START = """
import sys, time, numpy as np
inputs = dict(np.load("inputs.npz"))
start = time.{clock}()
import {name}
{name}.Model().run(inputs)
print(time.{clock}() - start)
"""
ROUNDS = 20


def quickest(models, inputs, clock):
    """The models take turns, so that they meet the same noise."""
    times = [[] for _ in models]
    for _ in range(ROUNDS):
        for model, own in zip(models, times, strict=True):
            model.run(inputs)
            start = clock()
            model.run(inputs)
            own.append(clock() - start)
    return map(min, times)


def measure(file, name, folder, clock):
    (wheel,) = tk.package(file, folder, kind="wheel", name=name)
    zipfile.ZipFile(wheel).extractall(folder)
    importlib.invalidate_caches()
    native = tk.compile(file)
    inputs = {x.name: np.ones(x.shape, x.dtype) for x in native.manifest.inputs}
    np.savez(folder / "inputs.npz", **inputs)
    # The first run writes the bytecode, as pip would have.
    command = [sys.executable, "-c", START.format(name=name, clock=clock.__name__)]
    start = min(float(subprocess.check_output(command, cwd=folder)) for _ in range(3))
    packaged, alone = quickest([importlib.import_module(name).Model(), native], inputs, clock)
    milliseconds = (f"{1000 * seconds:.3g}" for seconds in (start, packaged, alone))
    return [file.stem, f"{wheel.stat().st_size // 1000:,}", *milliseconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files whose sizes are all fixed")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print("| Model | Wheel, KB | Import and first call, ms | A call, ms | With `compile`, ms |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sys.path.append(folder)
        for number, file in enumerate(arguments.models):
            print("|", " | ".join(measure(file, f"net{number}", Path(folder), clock)), "|")


if __name__ == "__main__":
    main()
