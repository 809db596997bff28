"""The code size and stack use of a model for a board or the web, measured on the built code."""

from __future__ import annotations

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.runtime.platforms import BareBoard, platform_for
from tensorkiln.runtime.stack import deepest_stack

_LOADED_SEGMENT = 1
# For 32 and 64 bits: the place, pitch and count of the segments, and the kind and size of one.
_ELF_FIELDS = {1: ("<28xI10xHH", "<I12xI"), 2: ("<32xQ14xHH", "<I28xQ")}


@dataclass(frozen=True)
class Footprint:
    # Flash for everything but the weights, library functions included.
    code_bytes: int | None = None
    # An upper bound. WebAssembly has its stack inside the module.
    stack_bytes: int | None = None


def footprint(folder: Path, manifest: Manifest) -> Footprint:
    """Needs a compiler, but no emulator. Empty for any other target."""
    name, target = manifest.name, targets.resolve(manifest.target)
    if f"{name}.wasm" in manifest.files:
        embedded = manifest.weight_bytes * (manifest.weights != "file")
        return Footprint((folder / f"{name}.wasm").stat().st_size - embedded)
    if not isinstance(platform := platform_for(target), BareBoard):
        return Footprint()
    code = [str(x) for x in platform.objects(folder, manifest) if x.stem != f"{name}_weights"]
    flags = [*manifest.cflags, *platform.placement(), "-Wl,--gc-sections"]
    entries = [f"{function.prefix}_run" for function in manifest.functions]
    flags += [f"-Wl,--entry={entries[0]}", *(f"-Wl,--undefined={entry}" for entry in entries)]
    # The weights are counted apart, so any address in reach will do.
    flags += [f"-Wl,--defsym={name}_weights=board_memory"]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "model")
        platform.linker.run([*flags, *code, "-lm", "-o", str(program)], program.parent)
        listing = platform.linker.disassemble(program)
        stack = max(deepest_stack(listing, entry) for entry in entries)
        return Footprint(_loaded_bytes(program.read_bytes()), stack)


def _loaded_bytes(elf: bytes) -> int:
    """The total size of an ELF program's loaded segments."""
    header, segment = _ELF_FIELDS[elf[4]]
    table, size, count = struct.unpack_from(header, elf)
    segments = (struct.unpack_from(segment, elf, table + size * number) for number in range(count))
    return sum(stored for kind, stored in segments if kind == _LOADED_SEGMENT)
