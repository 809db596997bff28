"""The code and the stack of a model for a bare target, which only its C compiler can tell."""

from __future__ import annotations

import re
import struct
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tensorkiln import targets
from tensorkiln.emit import Manifest
from tensorkiln.runtime.platforms import CortexM

_LOADED_SEGMENT = 1


@dataclass(frozen=True)
class Footprint:
    # All that the model puts in flash beside its weights, with what it takes from libraries.
    code_bytes: int
    stack_bytes: int


def footprint(folder: Path, manifest: Manifest) -> Footprint:
    """Of a model for Cortex-M. It takes a compiler, but no emulator."""
    platform = CortexM(targets.resolve(manifest.target))
    objects = platform.objects(folder, manifest)
    entry = f"{manifest.name}_run"
    flags = [*manifest.cflags, "-nostartfiles", "--specs=nosys.specs", f"-Wl,--entry={entry}"]
    code = [str(file) for file in objects if file.stem != f"{manifest.name}_weights"]
    with tempfile.TemporaryDirectory() as scratch:
        elsewhere = f"-Wl,--defsym={manifest.name}_weights=0"
        platform.toolchain.run([*flags, elsewhere, *code, "-lm", "-o", "model"], Path(scratch))
        size = _loaded_bytes(Path(scratch, "model").read_bytes())
    kernels = {kernel.function for kernel in manifest.kernels}
    return Footprint(size, _deepest_stack(objects[0].parent.glob("*.su"), kernels))


def _loaded_bytes(elf: bytes) -> int:
    """The contents of a 32-bit ELF program's segments."""
    (table,) = struct.unpack_from("<I", elf, 28)
    size, count = struct.unpack_from("<HH", elf, 42)
    segments = (struct.unpack_from("<5I", elf, table + size * number) for number in range(count))
    return sum(stored for kind, *_, stored in segments if kind == _LOADED_SEGMENT)


def _deepest_stack(reports: Iterable[Path], kernels: set[str]) -> int:
    """From the compiler's report of each frame. No kernel calls another, and nothing recurses."""
    largest, others = 0, 0
    for report in reports:
        for name, size in re.findall(r":(\w+)[\w.]*\t(\d+)\t", report.read_text()):
            if name in kernels:
                largest = max(largest, int(size))
            else:
                others += int(size)
    return largest + others
