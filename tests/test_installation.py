"""The package as a user gets it, in an environment of its own outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_verifies_a_model(source, wheel, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    packages = [wheel] if source == "wheel" else [f"git+{ROOT.as_uri()}", "onnxruntime"]
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    run("venv/bin/pip", "install", "--no-compile", *packages, folder=tmp_path)
    model = ROOT / "examples" / "digits" / "digits.onnx"
    printed = run("venv/bin/tensorkiln", "verify", model, folder=tmp_path)
    assert f"PASS against {'reference' if source == 'wheel' else 'onnxruntime'}" in printed
