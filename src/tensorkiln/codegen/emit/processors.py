"""How generated code asks a processor whether it has a target's features."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass

from tensorkiln.codegen.targets import Target

# Each feature's bits in the words that templates/supported.c.jinja reads. On x86 the operating
# system must also save the feature's registers, which XCR0 tells.
_AVX = {"leaf1_ecx": 1 << 28, "xcr0": 0x06}
_BITS = {
    "FMA3": {"leaf1_ecx": 1 << 12},
    "F16C": {"leaf1_ecx": 1 << 29},
    "AVX2": {"leaf7_ebx": 1 << 5, **_AVX},
    "AVX512F": {"leaf7_ebx": 1 << 16, "xcr0": 0xE6},
    "AVX512DQ": {"leaf7_ebx": 1 << 17},
    "AVX512CD": {"leaf7_ebx": 1 << 28},
    "AVX512BW": {"leaf7_ebx": 1 << 30},
    "AVX512VL": {"leaf7_ebx": 1 << 31},
    "AVX512VNNI": {"leaf7_ecx": 1 << 11},
    "AVX_VNNI": {"leaf7_1_eax": 1 << 4},
    "ASIMDDP": {"hwcap": 1 << 20},
    "NEON": {"hwcap": 1 << 12},
    "RVV": {"hwcap": 1 << ord("V") - ord("A")},
    "I8MM": {"hwcap2": 1 << 13},
}
# What macOS calls Arm's features, and the numbers that Windows gives them.
_ARM_QUESTIONS = {"ASIMDDP": ("FEAT_DotProd", 43), "I8MM": ("FEAT_I8MM", 66)}


@dataclass(frozen=True)
class ProcessorCheck:
    # For the preprocessor: whether the code is being built with the target's instructions.
    condition: str
    # The bits that must be set, by word.
    masks: dict[str, int]
    # Left in the arena to say that the check has passed. Builds with equal needs share it.
    token: int
    # On 64-bit Arm, each feature as macOS and Windows know it.
    questions: tuple[tuple[str, int], ...] = ()


def processor_check(target: Target) -> ProcessorCheck | None:
    """None if every processor of the target's family can run its code."""
    if not target.features:
        return None
    masks = defaultdict[str, int](int)
    for feature in sorted(target.features):
        for word, bits in _BITS[feature].items():
            masks[word] |= bits
    condition = " && ".join(f"defined({macro})" for macro in target.macros)
    token = hashlib.sha256(repr(sorted(target.features)).encode()).digest()[:8]
    questions = tuple(asked for x, asked in _ARM_QUESTIONS.items() if x in target.features)
    return ProcessorCheck(condition, dict(masks), int.from_bytes(token), questions)
