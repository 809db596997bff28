import shutil
import sys
from pathlib import Path

import pytest

from commands import run

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def zig():
    pytest.importorskip("ziglang")


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    """Tensorkiln's wheel, installed outside the checkout. It borrows this Python's packages."""
    folder = tmp_path_factory.mktemp("installation")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, folder=ROOT)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index"]
    run(*pip, "--target", folder / "site", *folder.glob("*.whl"))
    yield folder / "site"
    shutil.rmtree(folder)


@pytest.fixture
def package(installation, tmp_path, monkeypatch):
    """Runs the installed command on graphs, and gives the folder that it wrote."""
    monkeypatch.chdir(tmp_path)

    def command(graphs, options):
        models = []
        for entry, graph in graphs.items() if isinstance(graphs, dict) else [("", graphs)]:
            Path(f"{entry}model.onnx").write_bytes(graph.SerializeToString())
            models.append(f"{entry}{'=' * bool(entry)}{entry}model.onnx")
        words = ["package", *models, "--name", "net", "-o", "le paquet", *options.split()]
        run(sys.executable, "-m", "tensorkiln", *words, PYTHONPATH=installation)
        return tmp_path / "le paquet"

    return command
