"""A bound on a program's stack, from objdump's listing of Thumb or RISC-V code.

The compiler's own report would leave out the C library.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Callable

_FUNCTION = re.compile(r"[0-9a-f]+ <(.+)>:")


class _Thumb:
    branch = re.compile(r"c?b\S*\t.*<([^+>]+)")
    leaves = re.compile(r"(?:b|bx|b\.[nw]|udf\S*)\t|(?:pop|ldm|ldr).*\bpc\b[},]")
    _PUSH = re.compile(r"(?:v?push|v?stmdb)\S*\t(?:sp!, )?\{(.*)\}")
    _LOWERS = re.compile(r"sub\S*\tsp, (?:sp, )?#(\d+)|str.*\[sp, #-(\d+)\]!")
    _LOADS_LITERAL = re.compile(r"ldr\t(\w+), \[pc.*\(([0-9a-f]+) ")

    def __init__(self, listing: str) -> None:
        words = re.findall(r"([0-9a-f]+):\t\.word\t(0xf[0-9a-f]{7})", listing)
        self._negative = {address: (1 << 32) - int(word, 16) for address, word in words}
        self._loaded: dict[str, int] = {}

    def bytes_taken(self, instruction: str) -> int:
        if lowered := self._LOWERS.match(instruction):
            return int(lowered[1] or lowered[2])
        # ARMv6-M makes a large frame by adding a negative literal.
        if literal := self._LOADS_LITERAL.match(instruction):
            self._loaded[f"add\tsp, {literal[1]}"] = self._negative.get(literal[2], 0)
        pushed = self._PUSH.match(instruction)
        total = self._loaded.pop(instruction, 0)
        for item in pushed[1].split(", ") if pushed else ():
            span = re.fullmatch(r"[sd](\d+)-[sd](\d+)", item)
            count = int(span[2]) - int(span[1]) + 1 if span else 1
            total += count * (8 if item.startswith("d") else 4)
        return total


class _RiscV:
    branch = re.compile(r"(?:b|j)\S*\t.*<(?!__riscv_(?:save|restore))([^+>]+)")
    leaves = re.compile(r"(?:j|jr)\t|ret|ebreak|unimp")
    _ARITHMETIC: dict[str, Callable[[int, int], int]] = {  # noqa: RUF012
        "add": operator.add,
        "sub": operator.sub,
        "sll": operator.lshift,
        "mul": operator.mul,
    }
    # Frames with vectors in them are counted at 128 bits.
    _VECTOR_BYTES = 16

    def __init__(self, listing: str) -> None:
        # The most that the library's shared prologue saves.
        self._saved = 112 if "elf64" in listing else 64
        self._known: dict[str, int] = {}

    def bytes_taken(self, instruction: str) -> int:
        """A large frame's size is computed in a register, so this follows constants."""
        if "<__riscv_save" in instruction:
            return self._saved
        name, _, rest = instruction.partition("\t")
        target, *operands = rest.partition(" ")[0].split(",")
        known = self._known | {"sp": 0, "vlenb": self._VECTOR_BYTES}
        values = [
            int(x, 0) if re.fullmatch(r"-?(0x\w+|\d+)", x) else known.get(x) for x in operands
        ]
        match name.removesuffix("w").removesuffix("i"), values:
            case "l" | "mv" | "csrr", [int(value)]:
                pass
            case "lu", [int(upper)]:
                value = (upper << 12) - (upper >> 19 << 32)
            case "and", [0, int(mask)] if target == "sp":
                value = mask
            case op, [int(a), int(b)] if op in self._ARITHMETIC and (op != "sll" or 0 <= b < 64):
                value = self._ARITHMETIC[op](a, b)
            case _:
                self._known.pop(target, None)
                return 0
        self._known[target] = value
        return max(-value, 0) * (target == "sp")


def deepest_stack(listing: str, entry: str) -> int:
    """The stack bytes of the deepest chain of calls from `entry`."""
    code = _RiscV(listing) if "littleriscv" in listing else _Thumb(listing)
    frames, callees = defaultdict[str, int](int), defaultdict[str, set[str]](set)
    function, falls_through = "", False
    for line in listing.splitlines():
        instruction = line.partition(":\t")[2]
        if heading := _FUNCTION.fullmatch(line):
            callees[function].update([heading[1]] * falls_through)
            function = heading[1]
        elif instruction and not instruction.startswith((".", "nop")):
            frames[function] += code.bytes_taken(instruction)
            callees[function].update(code.branch.findall(instruction))
            falls_through = not code.leaves.match(instruction)

    def depth(name: str, callers: frozenset[str]) -> int:
        inner = (depth(callee, callers | {name}) for callee in callees[name] - callers - {name})
        return frames[name] + max(inner, default=0)

    return depth(entry, frozenset())
