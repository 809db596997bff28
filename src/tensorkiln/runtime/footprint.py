"""The code size and stack use of a model for a bare target, measured on the built code."""

from __future__ import annotations

import re
import struct
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.runtime.platforms import CortexM

_LOADED_SEGMENT = 1

_FUNCTION = re.compile(r"[0-9a-f]+ <(.+)>:")
_PUSH = re.compile(r"(?:v?push|v?stmdb)\S*\t(?:sp!, )?\{(.*)\}")
_LOWERS_STACK = re.compile(r"sub\S*\tsp, (?:sp, )?#(\d+)|str.*\[sp, #-(\d+)\]!")
_BRANCH = re.compile(r"c?b\S*\t.*<([^+>]+)")
_LEAVES = re.compile(r"(?:b|bx|b\.[nw]|udf\S*)\t|(?:pop|ldm|ldr).*\bpc\b[},]")


@dataclass(frozen=True)
class Footprint:
    # Flash for everything but the weights, library functions included.
    code_bytes: int | None = None
    # An upper bound. WebAssembly has its stack inside the module.
    stack_bytes: int | None = None


def footprint(folder: Path, manifest: Manifest) -> Footprint:
    """Needs a compiler, but no emulator. Empty for a target with an operating system."""
    name, target = manifest.name, targets.resolve(manifest.target)
    if f"{name}.wasm" in manifest.files:
        embedded = manifest.weight_bytes * (manifest.weights != "file")
        return Footprint((folder / f"{name}.wasm").stat().st_size - embedded)
    if not target.is_microcontroller:
        return Footprint()
    platform = CortexM(target)
    code = [str(x) for x in platform.objects(folder, manifest) if x.stem != f"{name}_weights"]
    flags = [*manifest.cflags, "-nostartfiles", "--specs=nosys.specs", "-Wl,--gc-sections"]
    flags += [f"-Wl,--entry={name}_run", f"-Wl,--defsym={name}_weights=0"]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "model")
        platform.toolchain.run([*flags, *code, "-lm", "-o", str(program)], program.parent)
        listing = platform.toolchain.disassemble(program)
        return Footprint(_loaded_bytes(program.read_bytes()), deepest_stack(listing, f"{name}_run"))


def _loaded_bytes(elf: bytes) -> int:
    """The total size of a 32-bit ELF program's loaded segments."""
    (table,) = struct.unpack_from("<I", elf, 28)
    size, count = struct.unpack_from("<HH", elf, 42)
    segments = (struct.unpack_from("<5I", elf, table + size * number) for number in range(count))
    return sum(stored for kind, *_, stored in segments if kind == _LOADED_SEGMENT)


def deepest_stack(listing: str, entry: str) -> int:
    """The stack bytes of the deepest call chain, from objdump's listing of Thumb code.

    The compiler's own report would leave out the C library.
    """
    frames, callees = defaultdict[str, int](int), defaultdict[str, set[str]](set)
    function, falls_through = "", False
    for line in listing.splitlines():
        instruction = line.partition(":\t")[2]
        if heading := _FUNCTION.fullmatch(line):
            callees[function].update([heading[1]] * falls_through)
            function = heading[1]
        elif instruction and not instruction.startswith((".", "nop")):
            frames[function] += _bytes_pushed(instruction)
            callees[function].update(_BRANCH.findall(instruction))
            falls_through = not _LEAVES.match(instruction)

    def depth(name: str, callers: frozenset[str]) -> int:
        inner = (depth(callee, callers | {name}) for callee in callees[name] - callers - {name})
        return frames[name] + max(inner, default=0)

    return depth(entry, frozenset())


def _bytes_pushed(instruction: str) -> int:
    if lowered := _LOWERS_STACK.match(instruction):
        return int(lowered[1] or lowered[2])
    pushed = _PUSH.match(instruction)
    total = 0
    for item in pushed[1].split(", ") if pushed else ():
        span = re.fullmatch(r"[sd](\d+)-[sd](\d+)", item)
        count = int(span[2]) - int(span[1]) + 1 if span else 1
        total += count * (8 if item.startswith("d") else 4)
    return total
