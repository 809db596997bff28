"""The package as a user gets it, in an environment of its own outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, folder, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=folder, env=environment | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, folder=ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "src" / "tensorkiln").rglob("*.*") if path.suffix != ".pyc")
    names = {path.relative_to(ROOT / "src").as_posix() for path in files}
    held = set(zipfile.ZipFile(wheel).namelist())
    assert {*names, "tensorkiln/py.typed"} <= held
    assert any(name.endswith("/share/cmake/Tensorkiln/TensorkilnConfig.cmake") for name in held)


def verified_after_installing(*packages, folder, **settings):
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    run("venv/bin/pip", "install", "--no-compile", *packages, folder=folder)
    model = ROOT / "examples" / "digits" / "digits.onnx"
    return run("venv/bin/tensorkiln", "verify", model, folder=folder, **settings)


@pytest.mark.slow
def test_the_wheel_needs_no_compiler_but_ziglang(wheel, tmp_path):
    bare = {"PATH": str(tmp_path / "venv" / "bin"), "CC": "", "TENSORKILN_CFLAGS": ""}
    printed = verified_after_installing(f"{wheel}[ziglang]", folder=tmp_path, **bare)
    assert "PASS against reference" in printed


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    printed = verified_after_installing(f"git+{ROOT.as_uri()}", "onnxruntime", folder=tmp_path)
    assert "PASS against onnxruntime" in printed
