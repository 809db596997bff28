import json
from pathlib import Path

import onnx
import pytest
import typer
from typer.testing import CliRunner

from rewrite.oracle import build, operators
from tensorkiln.cli import converting
from tensorkiln.errors import ModelError
from tensorkiln.rewrite import BUILT_IN

PLUGIN = """
from tensorkiln.rewrite import Pattern

softsign = Pattern("softsign", lambda op, x: x / (op.Abs(x) + 1), lambda op, x: op.Softsign(x))
"""


def command(*arguments):
    app = typer.Typer()
    app.command()(converting.optimize)
    app.command()(converting.patterns)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def optimize(tmp_path):
    model = build(lambda op: (x := op.Identity(op.input(3))) / (op.Abs(x) + 1))
    onnx.save(model, tmp_path / "in.onnx")
    return lambda *more: command(
        "optimize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", *more
    )


def test_a_plugin_adds_to_the_built_in_patterns(optimize, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    report = json.loads(optimize("--plugin", tmp_path / "plugin.py", "--json"))
    assert report["counts"] == {"softsign": 1, "identity": 1}
    assert operators(onnx.load(tmp_path / "out.onnx")) == {"Softsign": 1}


def test_a_broken_plugin_writes_nothing(optimize, tmp_path):
    (tmp_path / "plugin.py").write_text("1 / 0")
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        optimize("--plugin", tmp_path / "plugin.py")
    assert not (tmp_path / "out.onnx").exists()


def test_the_table_and_the_explanation(optimize):
    text = optimize("--explain", "silu")
    assert "4 nodes became 3" in text
    assert "does not come from Exp" in text


def test_patterns_lists_and_shows():
    listed = {entry["name"] for entry in json.loads(command("patterns", "--json"))["patterns"]}
    assert listed > {pattern.name for pattern in BUILT_IN}
    assert "gelu_erf" in command("patterns")
    assert "y = Gelu(x)" in command("patterns", "gelu_erf")


def test_the_page_of_patterns_is_current():
    page = Path(__file__).parents[2] / "docs" / "patterns.md"
    remedy = "run `tensorkiln patterns --markdown > docs/patterns.md`"
    assert page.read_text(encoding="utf-8") == command("patterns", "--markdown"), remedy
