"""Instructions, RAM and flash on Cortex-M, beside CMSIS-NN and TensorFlow Lite Micro.

Instructions are counted under QEMU, so the figures are the same on any machine with the same gcc.
"""

from __future__ import annotations

import argparse
import statistics
from dataclasses import dataclass

import numpy as np

import tensorkiln as tk
import zoo
from tensorkiln.runtime.footprint import footprint
from tensorkiln.tools.costs import Costs

MODELS = ["kws", "vww", "resnet8", "ad"]
CORES = ["cortex-m4", "cortex-m55"]

# CMSIS-NN 7 under QEMU 7.2, over the convolution and dense layers alone. Each layer has the better
# of gcc 12 and clang 19.
CMSIS_NN = {
    "cortex-m4": {"kws": 7_632_947, "vww": 24_071_070, "resnet8": 27_475_919, "ad": 578_968},
    "cortex-m55": {"kws": 1_742_629, "vww": 6_247_464, "resnet8": 4_328_856, "ad": 61_614},
}
# As tflite-micro reports them on a 64-bit host. They hold the inputs and outputs, but no stack.
TFLITE_MICRO_ARENA = {"kws": 24_272, "vww": 103_680, "resnet8": 55_984, "ad": 3_984}


@dataclass(frozen=True)
class Figures:
    instructions: int
    # The arena, the inputs and outputs, and the stack.
    ram: int
    stack: int
    code: int
    weights: int
    # From this processor's outputs.
    difference: float


def measure(file: str, core: str, optimize_for: str = "speed") -> Figures:
    path = zoo.local(file)()
    model = tk.compile(path, target=core, optimize_for=optimize_for)
    (port,) = model.manifest.inputs
    spread = 1 if port.element_type.is_float else 40
    values = np.random.default_rng(0).standard_normal(port.shape) * spread
    x = values.clip(-128, 127).astype(port.dtype)
    difference = abs(model(x).astype(float) - tk.compile(path)(x)).max()
    reading, built = model.code.reading, footprint(model.folder, model.manifest)
    assert reading.stack_bytes <= built.stack_bytes
    ram = Costs.of(model.manifest).ram_bytes + built.stack_bytes
    sizes = ram, built.stack_bytes, built.code_bytes, model.weight_bytes
    return Figures(reading.total, *sizes, difference)


def print_heading(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}")


def print_row(*cells: object) -> None:
    texts = (
        f"{x:,}" if isinstance(x, int) else f"{x:.2f}" if isinstance(x, float) else x for x in cells
    )
    print(f"| {' | '.join(texts)} |", flush=True)


def integers(core: str, models: list[str]) -> None:
    print(f"\n{core}, int8\n")
    columns = "Instructions", "Of CMSIS-NN's", "RAM", "Of TFLM's", "Code", "Weights", "Same bits"
    print_heading("Model", "For", *columns)
    ratios = []
    for name in models:
        for goal in ("speed", "ram"):
            found = measure(f"{name}_int8.onnx", core, goal)
            ratio = found.instructions / CMSIS_NN[core][name] if core in CMSIS_NN else ""
            ratios += [ratio] * (goal == "speed" and core in CMSIS_NN)
            memory = found.ram, found.ram / TFLITE_MICRO_ARENA[name], found.code, found.weights
            print_row(
                name, goal, found.instructions, ratio, *memory, "NO" if found.difference else "yes"
            )
    if ratios:
        print(f"\nFor speed, the geometric mean is {statistics.geometric_mean(ratios):.2f}.")


def floats(cores: list[str], models: list[str]) -> None:
    print("\nfloat32\n")
    print_heading("Model", "Core", "Instructions", "RAM", "Code", "Weights", "Difference")
    for name in models:
        for core in cores:
            found = measure(f"{name}_float.onnx", core)
            sizes = found.ram, found.code, found.weights
            print_row(name, core, found.instructions, *sizes, f"{found.difference:.1g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--cores", nargs="+", default=CORES, choices=[*CORES, "cortex-m7"])
    parser.add_argument("--types", nargs="+", default=["int8", "float"], choices=["int8", "float"])
    arguments = parser.parse_args()
    try:
        for core in arguments.cores if "int8" in arguments.types else ():
            integers(core, arguments.models)
        if "float" in arguments.types:
            floats(arguments.cores, arguments.models)
    except (zoo.UnavailableError, tk.ToolchainError) as reason:
        parser.exit(1, f"{reason}\n")


if __name__ == "__main__":
    main()
