"""The weights as one block of bytes, and the three ways to get it into a program."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorkiln import seals
from tensorkiln.codegen.emit.encoding import in_memory
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.targets import Target
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.loops.buffers import ALIGNMENT, Weights
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import tensors_used

MODES = ("source", "incbin", "file")
LARGEST_SOURCE = 4 << 20
# Code reaches its data by offsets of 32 bits, so a program can hold no more than this.
LARGEST_LINKED = (1 << 31) - (1 << 27)
# gcc takes about 30 times an array's size in memory to compile it.
LARGEST_ISO_SOURCE = 64 << 20
# Two buffers of this size, whose elements vary, are not equal by chance.
_DISTINCTIVE_BYTES = 1024
# The label and one checksum.
_SEAL_BYTES = 38
_WORDS_IN_A_LINE, _BYTES_IN_A_LINE = 5, 64
_IN_A_STRING = [chr(n) if chr(n).isascii() and chr(n).isalpha() else f"\\{n:o}" for n in range(256)]


def stay_in_a_file(programs: Iterable[Program], mode: str | None, target: Target) -> bool:
    """Whether the caller must load the weights: by request, or because they are too large."""
    if mode not in (None, *MODES):
        raise ModelError(f"weights must be one of {', '.join(MODES)}")
    used = (tensor for program in programs for tensor in tensors_used(program.body))
    size = sum(each.nbytes for each in used if isinstance(each, Weights))
    if size > LARGEST_LINKED and mode not in (None, "file"):
        raise ModelError(f"{size:,} bytes of weights are too many to link", "Use --weights file.")
    limit = LARGEST_ISO_SOURCE if target.is_iso_c else LARGEST_LINKED
    return mode == "file" if mode else size > limit


def default_mode(size: int, target: Target) -> str:
    """Large arrays compile slowly, but `.incbin` is not ISO C."""
    return "source" if size <= LARGEST_SOURCE or target.is_iso_c else "incbin"


class WeightWriter:
    """Packs each buffer on first use, and stores equal buffers once."""

    def __init__(self, file: BinaryIO, replaceable: bool = False) -> None:
        """If the weights are `replaceable`, no offset may depend on an equality by chance."""
        self._file, self._replaceable = file, replaceable
        self._offsets: dict[Weights | bytes, int] = {}
        self._digest = hashlib.sha256()

    def offset(self, weights: Weights) -> int:
        if weights not in self._offsets:
            start, fingerprint = self._file.tell(), self._write(weights)
            if fingerprint in self._offsets:
                self._file.truncate(self._file.seek(start))
            else:
                self._offsets[fingerprint] = start
                self._file.write(bytes(-self._file.tell() % ALIGNMENT))
                self._digest.update(fingerprint)
            self._offsets[weights] = self._offsets[fingerprint]
        return self._offsets[weights]

    def _write(self, weights: Weights) -> bytes:
        digest, is_distinctive = hashlib.sha256(), False
        for piece in weights.pieces():
            content = in_memory(piece, weights.dtype).data
            is_distinctive |= self._replaceable and _is_distinctive(piece)
            digest.update(content)
            self._file.write(content)
        if self._replaceable and not is_distinctive:
            # Its place makes its fingerprint unlike any other.
            digest.update(b"%d" % self._file.tell())
        return digest.digest()

    def finish(self) -> tuple[int, str]:
        """The size of the block, with room to read a vector past its end, and its digest."""
        # A file that may be replaced has its own seal there, beside the stamp.
        self._file.write(bytes(ALIGNMENT * (1 + self._replaceable) if self._file.tell() else 0))
        return self._file.tell(), self._digest.hexdigest()


def _is_distinctive(piece: Array) -> bool:
    return piece.nbytes >= _DISTINCTIVE_BYTES and bool((piece != piece.flat[0]).any())


def seal(block: Path, stamp: bytes) -> None:
    """With a checksum of its own it needs none in the C, which other weights must not change."""
    seals.append(block, seals.Format(lambda text: text + stamp, overlap=_SEAL_BYTES + len(stamp)))


def embed(block: Path, name: str, mode: str, digest: str, target: Target) -> None:
    """Write the C file that brings the block into the program."""
    source = block.with_name(f"{name}_weights.c")
    if mode == "incbin":
        values: dict[str, object] = {
            "digest": digest,
            "size": block.stat().st_size,
            "alignment": ALIGNMENT,
        }
        source.write_text(render("incbin.c", name, **values), newline="\n")
    elif mode == "source":
        lines = _words(block) if target.is_iso_c else _strings(block)
        values = {"lines": lines, "is_iso_c": target.is_iso_c, "alignment": ALIGNMENT}
        source.write_text(render("weights.c", name, **values), newline="\n")
        block.unlink()


def _words(block: Path) -> Iterator[str]:
    words = np.fromfile(block, "<u8")
    for start in range(0, len(words), _WORDS_IN_A_LINE):
        yield "".join(f"{word:#x}," for word in words[start : start + _WORDS_IN_A_LINE].tolist())


def _strings(block: Path) -> Iterator[str]:
    """A string compiles seven times as fast as numbers do, but ISO C bounds its length."""
    text = block.read_bytes().decode("latin-1")
    for start in range(0, len(text), _BYTES_IN_A_LINE):
        yield f'"{text[start : start + _BYTES_IN_A_LINE].translate(_IN_A_STRING)}"'
