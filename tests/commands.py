"""Running other people's tools, and programs for Windows under Wine."""

import os
import shutil
import subprocess

import pytest

MINGW = "x86_64-w64-mingw32-gcc"


def tools(*names):
    """Their paths. Debian keeps some of LLVM's tools beside the real clang."""
    beside_clang = os.path.dirname(os.path.realpath(shutil.which("clang") or "."))  # noqa: PTH120
    paths = [shutil.which(name) or shutil.which(name, path=beside_clang) for name in names]
    if None in paths:
        pytest.skip(f"{names[paths.index(None)]} is not installed")
    return paths


def run(*command, folder=None, fails=False, **variables):
    """What a command prints. It does not see the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment | {name: str(value) for name, value in variables.items()},
        input="",
        capture_output=True,
        text=True,
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr * fails


def under_wine(*command, folder=None):
    return run(*tools("wine"), *command, folder=folder, WINEDEBUG="-all")
