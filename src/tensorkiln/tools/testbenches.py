"""Giving a compiled model a testbench, and running one under the sanitizers."""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit.testbench import add_testbench
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import Model
from tensorkiln.runtime.toolchain import find_toolchain
from tensorkiln.tools.verify.comparison import Precision, simple_limits

_FLAGS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_LINES_OF_REPORT = 12


def with_testbench(
    model: Model,
    folder: Path,
    inputs: Mapping[str, Any],
    wanted: Mapping[str, Any],
    precisions: Mapping[str, Precision],
) -> Model:
    """A copy of the model in `folder`, with a program that expects `wanted` for `inputs`."""
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    limits, ratios = {}, {}
    for name, value in wanted.items():
        if hasattr(value, "dtype"):
            limits[name], ratios[name] = simple_limits(value, precisions.get(name, Precision()))
    return Model(folder, add_testbench(folder, model.manifest, inputs, wanted, limits, ratios))


class Sanitizer:
    """Runs a model under ASan and UBSan, in an arena of exactly the stated size.

    Code for another target is built for this processor, with plain C in place of its intrinsics.
    """

    def __init__(self, model: Model, scratch: Path) -> None:
        self._model, self._scratch = model, scratch
        self._toolchain = find_toolchain()
        self._library = scratch / "sanitized.so"
        if self._toolchain.is_zig:
            raise ToolchainError("--sanitize needs gcc or clang; ziglang has no AddressSanitizer.")
        manifest = model.manifest.whole
        if not targets.host_can_run(targets.resolve(manifest.target)):
            emulation = f"-D{manifest.name.upper()}_EMULATE_TARGET"
            manifest = dataclasses.replace(manifest, cflags=[emulation])
        self._toolchain.build(model.folder, manifest, self._library, _FLAGS)

    def findings(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> str:
        """What the sanitizers report for one call. `outputs` gives the shapes of the results."""
        folder, program = self._scratch / "model", self._scratch / "testbench"
        with_testbench(self._model, folder, inputs, outputs, {})
        source = f"testbench/{self._model.manifest.prefix}_testbench.c"
        arguments = [*_FLAGS, source, str(self._library), "-lm", "-o", str(program)]
        self._toolchain.run(arguments, folder)
        # The code owns no memory, and the leak checker cannot run in many containers.
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [program], cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
        report = "\n".join(done.stderr.strip().splitlines()[:_LINES_OF_REPORT])
        return report or (f"killed by signal {-done.returncode}" if done.returncode < 0 else "")
