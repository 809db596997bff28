"""The weights as one block of bytes, and the three ways to get it into a program."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorkiln.emit.encoding import in_memory
from tensorkiln.emit.rendering import render
from tensorkiln.loops.buffers import ALIGNMENT, Weights

MODES = ("source", "incbin", "file")
LARGEST_SOURCE = 4 << 20
_WORDS_IN_A_LINE = 5


class WeightWriter:
    """Makes each buffer when it is first asked for, and keeps equal ones once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[Weights | bytes, int] = {}
        self._digest = hashlib.sha256()

    def offset(self, weights: Weights) -> int:
        if weights not in self._offsets:
            content = in_memory(weights.make(), weights.dtype).data
            fingerprint = hashlib.sha256(content).digest()
            if fingerprint not in self._offsets:
                self._offsets[fingerprint] = self._file.tell()
                self._file.write(content)
                self._file.write(bytes(-len(content) % ALIGNMENT))
                self._digest.update(fingerprint)
            self._offsets[weights] = self._offsets[fingerprint]
        return self._offsets[weights]

    def finish(self) -> tuple[int, str]:
        """The size of the block, with room to read a vector past its end, and its digest."""
        self._file.write(bytes(ALIGNMENT if self._offsets else 0))
        return self._file.tell(), self._digest.hexdigest()


def embed(block: Path, name: str, mode: str, digest: str) -> None:
    """Write the C file that brings the block into the program."""
    source = block.with_name(f"{name}_weights.c")
    if mode == "incbin":
        source.write_text(
            render("incbin.c", name, digest=digest, alignment=ALIGNMENT), newline="\n"
        )
    elif mode == "source":
        words = [f"{word:#x}," for word in np.fromfile(block, "<u8").tolist()]
        starts = range(0, len(words), _WORDS_IN_A_LINE)
        lines = ["".join(words[start : start + _WORDS_IN_A_LINE]) for start in starts]
        source.write_text(render("weights.c", name, lines=lines, alignment=ALIGNMENT), newline="\n")
        block.unlink()
