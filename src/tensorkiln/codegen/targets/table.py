"""The targets, and which of them this machine is."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import platform
from typing import Any

from tensorkiln.codegen.targets import floats, integers, microcontrollers
from tensorkiln.codegen.targets.description import (
    KIB,
    Core,
    MultiplyAdd,
    Reach,
    Rows,
    Target,
    plain_multiply_add,
)
from tensorkiln.errors import ModelError

_AVX512 = ("F", "CD", "BW", "DQ", "VL", "VNNI")
# When two hardware threads share a core, counting and branching cost a tile a quarter of its speed.
_X86 = Core(unrolled=48)
_ARM = Core(has_memory_operands=False)
_NARROW = Core(ports=1, issued=2, has_memory_operands=False)
_IN_ORDER = Core(ports=1, issued=1, latency=1, prefetches=False)
_THUMB_2 = dataclasses.replace(_IN_ORDER, reach=Reach(range(1024), range(-508, 508)))
_HELIUM = dataclasses.replace(_IN_ORDER, reach=Reach(range(1024), range(-124, 128)))
_THUMB_1 = dataclasses.replace(_IN_ORDER, reach=Reach(range(32), range(32)), divides=False)
_RV32 = dataclasses.replace(_IN_ORDER, reach=Reach(range(-512, 512), range(-512, 512)))


def _microcontroller(name: str, summary: str, machine: str, core: Core, **fields: Any) -> Target:
    # All memory is equally near, so nothing is gained by blocking or prefetching.
    common = Target(name, summary, machine, lanes=1, core=core, level2_bytes=1 << 30, strip=None)
    return dataclasses.replace(
        common, address_bits=32, is_bare=True, is_microcontroller=True, **fields
    )


def _cortex_m(name: str, summary: str, fpu: str) -> Target:
    """With the DSP extension and a float32 FPU."""
    return _microcontroller(
        name,
        summary,
        "cortex-m",
        _THUMB_2,
        flags=(f"-mcpu={name}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={fpu}"),
        macros=("__ARM_FEATURE_DSP",),
        registers=32,
        plain=plain_multiply_add((2, 2), (1, 4)),
        multiply_adds=(
            floats.multiply_add(1, 32),
            *microcontrollers.DSP_DOTS,
        ),
        instructions=floats.SCALAR | microcontrollers.DSP,
    )


def _extended(
    base: Target,
    name: str,
    summary: str,
    *,
    feature: str,
    flags: tuple[str, ...],
    macro: str,
    multiply_adds: tuple[MultiplyAdd, ...],
    instructions: Rows,
) -> Target:
    """The target for processors that have one feature more."""
    return dataclasses.replace(
        base,
        name=name,
        summary=summary,
        features=base.features | {feature},
        flags=flags,
        macros=(*base.macros, macro),
        multiply_adds=multiply_adds,
        instructions={**base.instructions, **instructions},
    )


_AVX2_FLOATS = floats.multiply_add(8, 16), floats.of_doubles(4, 16, spare=2)
_X86_64_V3 = Target(
    "x86-64-v3",
    "AVX2 and FMA: Intel since 2013, AMD since 2015",
    machine="x86_64",
    features=frozenset({"AVX2", "FMA3", "F16C"}),
    flags=("-mavx2", "-mfma", "-mf16c"),
    macros=("__AVX2__", "__FMA__"),
    optional_macros=("__F16C__",),
    lanes=8,
    # Its tiles have half the registers, and so keep the front end busier.
    core=Core(unrolled=96),
    multiply_adds=(*_AVX2_FLOATS, *integers.AVX2_DOTS),
    instructions=floats.AVX2 | integers.AVX2,
)
_AARCH64 = Target(
    "aarch64",
    "NEON: every 64-bit Arm processor",
    machine="aarch64",
    registers=32,
    core=_ARM,
    multiply_adds=(
        floats.NEON_MULTIPLY_ADD,
        floats.of_doubles(2, 32, spare=8),
        *integers.NEON_DOTS,
    ),
    instructions=floats.NEON | integers.NEON,
)
_DOTPROD = _extended(
    _AARCH64,
    "aarch64-dotprod",
    "NEON with sdot: Cortex-A55 and later, Apple M, Graviton 2",
    feature="ASIMDDP",
    flags=("-march=armv8.2-a+dotprod",),
    macro="__ARM_FEATURE_DOTPROD",
    multiply_adds=(*integers.DOTPROD_DOTS, *_AARCH64.multiply_adds),
    instructions=integers.DOTPROD,
)

# Within a family, the most capable come first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "x86-64-v4",
            "AVX-512 with VNNI: Intel servers since 2019, AMD since 2022",
            machine="x86_64",
            features=frozenset({"AVX2", "FMA3", "F16C", *(f"AVX512{part}" for part in _AVX512)}),
            flags=("-mavx2", "-mfma", "-mf16c", *(f"-mavx512{part.lower()}" for part in _AVX512)),
            macros=(*_X86_64_V3.macros, *(f"__AVX512{part}__" for part in _AVX512)),
            optional_macros=_X86_64_V3.optional_macros,
            lanes=16,
            has_half_vectors=True,
            registers=32,
            level2_bytes=1024 * KIB,
            core=_X86,
            multiply_adds=(
                floats.multiply_add(16, 32),
                floats.of_doubles(8, 32),
                *integers.AVX512_DOTS,
            ),
            instructions=floats.AVX2 | floats.AVX512 | integers.AVX2 | integers.AVX512,
        ),
        _extended(
            _X86_64_V3,
            "x86-64-v3-vnni",
            "AVX2 with AVX-VNNI: Intel's laptops and desktops since 2021",
            feature="AVX_VNNI",
            flags=(*_X86_64_V3.flags, "-mavxvnni"),
            macro="__AVXVNNI__",
            multiply_adds=(*_AVX2_FLOATS, *integers.AVX_VNNI_DOTS),
            instructions=integers.AVX_VNNI,
        ),
        _X86_64_V3,
        Target(
            "x86-64",
            "SSE2: every 64-bit x86 processor",
            machine="x86_64",
            core=_X86,
            multiply_adds=(
                floats.multiply_add(4, 16, spare=2),
                floats.of_doubles(2, 16, spare=2),
                *integers.SSE2_DOTS,
            ),
            instructions=floats.SSE2 | integers.SSE2,
        ),
        _extended(
            _DOTPROD,
            "aarch64-i8mm",
            "NEON with smmla: Cortex-A510 and later, Apple M2, Graviton 3",
            feature="I8MM",
            flags=("-march=armv8.2-a+dotprod+i8mm",),
            macro="__ARM_FEATURE_MATMUL_INT8",
            multiply_adds=_DOTPROD.multiply_adds,
            instructions=integers.I8MM,
        ),
        _DOTPROD,
        _AARCH64,
        Target(
            "armv7-neon",
            "32-bit NEON: Raspberry Pi 2 and later, older phones",
            machine="armv7l",
            features=frozenset({"NEON"}),
            flags=("-march=armv7-a", "-mfpu=neon"),
            macros=("__ARM_NEON",),
            core=_NARROW,
            address_bits=32,
            multiply_adds=(floats.ARMV7_MULTIPLY_ADD, *integers.ARMV7_DOTS),
            instructions=floats.ARMV7 | integers.NEON,
        ),
        Target(
            "rv64gcv",
            "64-bit RISC-V with vectors of 128 bits or more",
            machine="riscv64",
            features=frozenset({"RVV"}),
            flags=("-march=rv64gcv", "-mabi=lp64d"),
            macros=("__riscv_vector",),
            # At 128 bits, a vector takes two of the 32 registers.
            lanes=8,
            registers=15,
            plain=plain_multiply_add((6, 2), (1, 8)),
            core=dataclasses.replace(_NARROW, prefetches=False),
            multiply_adds=(floats.multiply_add(8, 15),),
            instructions=floats.RVV | integers.RVV,
        ),
        Target(
            "wasm32",
            "WebAssembly with SIMD: browsers and Node.js",
            machine="wasm32",
            flags=("-msimd128", "-mbulk-memory", "-mnontrapping-fptoint", "-msign-ext"),
            macros=("__wasm_simd128__",),
            # Engines keep two of the sixteen registers of x86 for themselves.
            registers=14,
            core=Core(prefetches=False),
            address_bits=32,
            is_bare=True,
            multiply_adds=(floats.multiply_add(4, 14, spare=2), *integers.WASM_DOTS),
            instructions=floats.WASM | integers.WASM,
        ),
        _microcontroller(
            "cortex-m55",
            "Helium, for integers and floats",
            "cortex-m",
            _HELIUM,
            flags=("-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"),
            macros=("__ARM_FEATURE_MVE",),
            lanes=4,
            registers=8,
            plain=plain_multiply_add((2, 2), (1, 4)),
            multiply_adds=(floats.HELIUM_MULTIPLY_ADD, *microcontrollers.HELIUM_DOTS),
            instructions=floats.HELIUM | microcontrollers.HELIUM,
        ),
        _cortex_m("cortex-m7", "the DSP extension and a float32 FPU", "fpv5-sp-d16"),
        _cortex_m(
            "cortex-m33", "the DSP extension and an FPU: RP2350, nRF5340, STM32U5", "fpv5-sp-d16"
        ),
        _cortex_m("cortex-m4", "the DSP extension and a float32 FPU", "fpv4-sp-d16"),
        _microcontroller(
            "cortex-m0plus",
            "ARMv6-M, with no FPU: RP2040",
            "cortex-m",
            _THUMB_1,
            flags=("-mcpu=cortex-m0plus", "-mthumb", "-mfloat-abi=soft"),
            registers=6,
            plain=plain_multiply_add((2, 2), (1, 4), unroll=16),
            multiply_adds=(floats.multiply_add(1, 6),),
            instructions=microcontrollers.THUMB_1,
        ),
        _microcontroller(
            "rv32imc",
            "32-bit RISC-V, with no FPU: ESP32-C3",
            "riscv32",
            _RV32,
            flags=("-march=rv32imc", "-mabi=ilp32"),
            macros=("__riscv_mul",),
            registers=10,
            core_registers=24,
            plain=plain_multiply_add((4, 4), (1, 16), unroll=16),
            multiply_adds=(floats.multiply_add(1, 10),),
            instructions=microcontrollers.RV32,
        ),
        Target(
            "portable",
            "ISO C99 without vectors, for any compiler",
            machine=None,
            lanes=1,
            core=Core(prefetches=False),
            multiply_adds=(floats.multiply_add(1, 16),),
            instructions=floats.SCALAR,
        ),
    )
}


def resolve(names: str) -> Target:
    """Of several targets, the best that runs here, or else the best."""
    found = variants(names)
    return next(filter(host_can_run, found), found[0]) if len(found) > 1 else found[0]


def variants(names: str) -> tuple[Target, ...]:
    """The targets in a list with commas, the most capable first."""
    named = {_named(name.strip()).name for name in names.split(",")}
    found = tuple(target for target in TARGETS.values() if target.name in named)
    if len(found) > 1 and {x.machine for x in found} not in ({"x86_64"}, {"aarch64"}):
        raise ModelError(
            f"one build cannot pick among {', '.join(x.name for x in found)}",
            "List only targets for x86-64, or only targets for 64-bit Arm.",
        )
    return found


def _named(name: str) -> Target:
    if name == "native":
        return next(target for target in TARGETS.values() if host_can_run(target))
    if name not in TARGETS:
        raise ModelError(
            f"there is no target {name!r}", f"Choose from native, {', '.join(TARGETS)}."
        )
    return TARGETS[name]


def host_can_run(target: Target) -> bool:
    return not lacking(target)


def lacking(target: Target) -> str:
    """What this processor would need to run the target's code, in words."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if target.machine not in (None, machine):
        return f"the {target.machine} instruction set"
    return ", ".join(sorted(target.features - _host_features()))


@functools.cache
def _host_features() -> frozenset[str]:
    # NumPy has asked the processor and the operating system already, on every platform.
    found = getattr(
        importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {}
    )
    # It knows neither AVX-VNNI nor I8MM. On macOS, archspec knows them by the processor's model.
    detect = importlib.import_module("archspec.cpu.detect")
    newer = {name.upper() for name in detect.detected_info().features | detect.host().features}
    return frozenset(name for name in found if found[name]) | (newer & {"AVX_VNNI", "I8MM"})
