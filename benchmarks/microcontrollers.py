"""Instructions, RAM and flash on small processors, beside CMSIS-NN and TensorFlow Lite Micro.

QEMU counts the instructions, so any machine with the same compilers gives the same figures.
"""

from __future__ import annotations

import argparse
import statistics
from dataclasses import dataclass, replace

import numpy as np

import tensorkiln as tk
import zoo
from tensorkiln.runtime.footprint import footprint
from tensorkiln.tools.costs import Costs

MODELS = ["kws", "vww", "resnet8", "ad"]
CORES = [
    "cortex-m4",
    "cortex-m33",
    "cortex-m55",
    "cortex-m0plus",
    "rv32imc",
    "armv7-neon",
    "rv64gcv",
]
GOALS = ["speed", "ram"]

# CMSIS-NN 7 under QEMU 7.2, over the convolution and dense layers alone. Each layer has the better
# of gcc 12 and clang 19.
CMSIS_NN = {
    "cortex-m4": {"kws": 7_632_947, "vww": 24_071_070, "resnet8": 27_475_919, "ad": 578_968},
    "cortex-m55": {"kws": 1_742_629, "vww": 6_247_464, "resnet8": 4_328_856, "ad": 61_614},
}
# These run the same kernels as the M4.
CMSIS_NN["cortex-m33"] = CMSIS_NN["cortex-m7"] = CMSIS_NN["cortex-m4"]
# TensorFlow Lite Micro with CMSIS-NN, over the whole call.
TFLITE_MICRO = {
    "cortex-m0plus": {"kws": 29_000_000, "vww": 86_900_000, "resnet8": 97_600_000, "ad": 1_760_000}
}
# The other cores are compared with the portable target, built with these flags.
SCALAR_FLAGS = {
    "rv32imc": ["-march=rv32imc", "-mabi=ilp32"],
    "armv7-neon": ["-march=armv7-a", "-mfpu=vfpv3"],
    "rv64gcv": ["-march=rv64gc", "-mabi=lp64d"],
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


def input_of(model: tk.Model) -> np.ndarray:
    (port,) = model.manifest.inputs
    spread = 1 if port.element_type.is_float else 40
    values = np.random.default_rng(0).standard_normal(port.shape) * spread
    return values.clip(-128, 127).astype(port.dtype)


def peer(name: str, core: str) -> int:
    """The instructions that a core's count is compared with."""
    if core not in SCALAR_FLAGS:
        return (CMSIS_NN | TFLITE_MICRO)[core][name]
    portable = tk.compile(zoo.local(f"{name}_int8.onnx")(), target="portable")
    manifest = replace(portable.manifest, target=core, cflags=SCALAR_FLAGS[core])
    model = tk.Model(portable.folder, manifest)
    model(input_of(model))
    return model.code.reading.total


def measure(file: str, core: str, optimize_for: str = "speed") -> Figures:
    path = zoo.local(file)()
    model = tk.compile(path, target=core, optimize_for=optimize_for)
    x = input_of(model)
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


def integers(core: str, models: list[str], goals: list[str]) -> None:
    print(f"\n{core}, int8\n")
    other = "CMSIS-NN" if core in CMSIS_NN else "TFLM" if core in TFLITE_MICRO else "portable"
    memory = "RAM", "Of TFLM's RAM", "Stack", "Code", "Weights"
    print_heading("Model", "For", "Instructions", f"Of {other}'s", *memory, "Same bits")
    ratios = {goal: [] for goal in goals}
    for name in models:
        theirs = peer(name, core)
        for goal in goals:
            found = measure(f"{name}_int8.onnx", core, goal)
            ratios[goal].append(ratio := found.instructions / theirs)
            ram = found.ram, found.ram / TFLITE_MICRO_ARENA[name], found.stack
            same = "NO" if found.difference else "yes"
            print_row(name, goal, found.instructions, ratio, *ram, found.code, found.weights, same)
    for goal, each in ratios.items():
        print(f"\nFor {goal}, the geometric mean is {statistics.geometric_mean(each):.3f}.")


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
    parser.add_argument("--goals", nargs="+", default=GOALS, choices=GOALS)
    parser.add_argument("--types", nargs="+", default=["int8", "float"], choices=["int8", "float"])
    arguments = parser.parse_args()
    try:
        for core in arguments.cores if "int8" in arguments.types else ():
            integers(core, arguments.models, arguments.goals)
        if "float" in arguments.types:
            floats(arguments.cores, arguments.models)
    except (zoo.UnavailableError, tk.ToolchainError) as reason:
        parser.exit(1, f"{reason}\n")


if __name__ == "__main__":
    main()
