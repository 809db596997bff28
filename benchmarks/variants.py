"""What a build for several targets costs, and one with replaceable weights, beside a plain build.

The plain build is for the target that this machine picks from the list.
"""

from __future__ import annotations

import argparse
import functools

import numpy as np

import tensorkiln as tk
import zoo
from tensorkiln import te
from tensorkiln.codegen.targets import resolve
from tensorkiln.importers import load_model
from tensorkiln.tools.bench.timing import time_interleaved
from tensorkiln.tools.samples import sample_inputs

MODELS = ["resnet8_float", "vww_float", "ultraface_rfb_320", "resnet8_int8", "vww_int8", "ad_int8"]


def cost_of_choosing(targets: str, seconds: float) -> float:
    """In seconds, on a model that does next to nothing."""
    x = te.placeholder([1])
    negated, given = te.compute([1], lambda i: -x[i]), np.ones(1, np.float32)
    builds = {name: tk.build([x], [negated], target=name) for name in (targets, "portable")}
    times = time_interleaved({k: functools.partial(v, given) for k, v in builds.items()}, seconds)
    return times[targets] - times["portable"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--targets", default="x86-64-v4,x86-64-v3,x86-64")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each model")
    arguments = parser.parse_args()
    chosen = resolve(arguments.targets).name
    print(f"| Model | {chosen}, ms | Several: time | Several: weights | `--weights file`: time |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.models:
        try:
            path = zoo.local(f"{name}.onnx")()
        except zoo.UnavailableError as reason:
            print(f"| {name} | {reason} |")
            continue
        builds = {
            "plain": tk.compile(path, target=chosen),
            "several": tk.compile(path, target=arguments.targets),
            "file": tk.compile(path, target=chosen, weights="file"),
        }
        inputs = sample_inputs(builds["plain"].manifest, load_model(path).graph)
        calls = {kind: functools.partial(model.run, inputs) for kind, model in builds.items()}
        plain, several, file = time_interleaved(calls, arguments.seconds).values()
        weights = builds["several"].weight_bytes / builds["plain"].weight_bytes
        ratios = " | ".join(f"{x:.2f}" for x in (several / plain, weights, file / plain))
        print(f"| {name} | {plain * 1e3:.3f} | {ratios} |", flush=True)
    nanoseconds = cost_of_choosing(arguments.targets, arguments.seconds) * 1e9
    print(f"\nChoosing among the targets adds {nanoseconds:.0f} ns to a call.")


if __name__ == "__main__":
    main()
