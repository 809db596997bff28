"""Calling a model in another process: an emulator, or Node.js.

The guest is the model with a small driver. For each call it reads a frame, which holds all the
arguments, runs the model on it, and writes the frame back.
"""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.convention import Role, parameters
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.dtypes import Array
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache, forks
from tensorkiln.runtime.platforms import SUPPORT, platform_for
from tensorkiln.runtime.snapshot import Snapshot
from tensorkiln.runtime.workspace import Dims

# Guard bytes around each argument and after the arena, which reveal stray writes.
_GAP, _FILLER = 64, 0xA5
_LINES_OF_REPORT = 8


@dataclass(frozen=True)
class Reading:
    """The cost of a call, in instructions on a bare board and else in nanoseconds."""

    total: int
    # For each kernel, in a build for profiling.
    kernels: list[int]
    # The most bytes of stack that were in use, on a bare board.
    stack_bytes: int


class Image:
    """A compiled folder, built with the driver for a machine that this one is not."""

    def __init__(self, files: Snapshot) -> None:
        manifest = files.manifest
        target = targets.resolve(manifest.target)
        if (platform := platform_for(target)) is None:
            raise ToolchainError(
                f"this processor cannot run code for {target.name}: it lacks "
                f"{targets.lacking(target)}",
                "Compile for native.",
            )
        self.files, self.manifest, self.platform = files, manifest, platform
        self.frames = {x.entry: _Frame(n, x) for n, x in enumerate(manifest.functions)}
        self.frame_bytes = max(frame.bytes for frame in self.frames.values())
        # The measurements of the latest call.
        self.reading = Reading(0, [], 0)
        self.program()

    def program(self) -> Path:
        """The built guest. It is built again if it has left the cache."""
        purpose = f"guest by {self.platform.toolchain} for {self.platform.program}"
        built = cache.made_from(self.files.folder, self.manifest.files, purpose, self._build)
        return built / "guest"

    def workspace(self) -> Guest:
        return Guest(self)

    def _build(self, place: Path) -> None:
        folder, manifest = self.files.folder, self.manifest
        frames, size = self.frames.values(), self.frame_bytes
        has_pool = manifest.threads > 1 and self.platform.has_threads
        driver = render(
            "driver.c",
            manifest.name,
            manifest=manifest,
            has_pool=has_pool,
            frames=frames,
            size=size,
        )
        (place / "driver.c").write_text(driver)
        includes = [f"-I{SUPPORT}", f"-iquote{folder}"]
        objects = map(str, self.platform.objects(folder, manifest))
        inputs = ["-O2", *manifest.cflags, *includes, "driver.c", *objects]
        self.platform.link(inputs, manifest, place / "guest")


class _Frame:
    """Where each argument of a function lies. Each has only its minimum alignment."""

    def __init__(self, number: int, function: Manifest) -> None:
        self.number, self.function = number, function
        self.parameters = [each for each in parameters(function) if each.holds_data]
        self.slots, end = list[slice](), 0
        for parameter in self.parameters:
            start = end + _GAP + parameter.alignment
            self.slots.append(slice(start, start + parameter.bytes))
            end = -(-(start + parameter.bytes) // _GAP) * _GAP
        self.bytes = end + _GAP


def _record_type(kernels: int) -> type[ctypes.Structure]:
    """The struct `record` of driver.c."""
    names = ("function", "seed", "counter", "status", "stack_bytes", "total")
    fields = [*((x, ctypes.c_uint64) for x in names), ("kernels", ctypes.c_uint64 * (kernels + 1))]
    return type("Record", (ctypes.Structure,), {"_fields_": fields})


class Guest:
    """One process, which serves one call at a time. It is started again if a call ends it."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.context = _record_type(len(image.manifest.kernels))()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, dims: Dims | None, arrays: list[Array], entry: str = "") -> int:
        """The status of one call, with an array for each parameter after `dims`."""
        image, manifest = self._image, self._image.manifest
        given = [np.ctypeslib.as_array(dims)] if dims is not None else []
        buffers = [array.reshape(-1).view(np.uint8) for array in given + arrays]
        layout = image.frames[entry]
        self.context.function = layout.number
        passed = list(zip(layout.parameters, layout.slots, buffers, strict=True))
        sent = np.full(image.frame_bytes, _FILLER, np.uint8)
        for parameter, slot, buffer in passed:
            if parameter.role is not Role.OUTPUT:
                sent[slot][: buffer.size] = buffer
        frame = self._exchange(sent)
        for parameter, slot, buffer in passed:
            if parameter.role is not Role.INPUT:
                buffer[:] = sent[slot] = frame[slot]
        if not np.array_equal(frame, sent):
            raise ToolchainError(f"the code for {manifest.target} wrote outside its buffers")
        record = self.context
        kernels = record.kernels[: len(layout.function.kernels)]
        image.reading = Reading(record.total, kernels, record.stack_bytes)
        return int(record.status)

    def _exchange(self, sent: Array) -> Array:
        weights = b"" if self._process else self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.writelines([weights, bytes(self.context), sent.data])
            process.stdin.flush()
            record = process.stdout.read(ctypes.sizeof(self.context))
            frame = np.frombuffer(process.stdout.read(sent.size), np.uint8)
            if frame.size < sent.size:
                raise BrokenPipeError
        except BaseException as error:
            # An interrupt leaves half a frame in the pipe, so that too ends the process.
            report = self._crash_report(process) if isinstance(error, OSError) else None
            self._stop()
            self._process = None
            if report is None:
                raise
            raise ToolchainError(report) from None
        ctypes.memmove(ctypes.addressof(self.context), record, len(record))
        return frame

    def _start(self) -> bytes:
        """Returns what the guest reads before its first frame."""
        image, manifest = self._image, self._image.manifest
        program = image.program()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            image.platform.command(program),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=program.parent,
        )
        self._stop = forks.finalize(self, functools.partial(_end, self._process, self._errors))
        return image.files.weights[:] if "weights" in manifest.context else b""

    def _crash_report(self, process: subprocess.Popen[bytes]) -> str:
        status, image = process.wait(), self._image
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").splitlines()
        lines = [line for line in lines if "has no peer" not in line][-_LINES_OF_REPORT:]
        ending = f"{image.platform.runner} ended with status {status}"
        return "\n".join([f"{ending} in the code for {image.manifest.target}.", *lines])


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    process.kill()
    process.communicate()
    errors.close()
