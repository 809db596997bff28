import pytest

from tensorkiln import UnsupportedError
from tensorkiln.tools.quantize import running, search


@pytest.fixture
def no_compiler(monkeypatch):
    """The evaluator stands in for compiled C, which spares a build for each small model."""

    def refuse(*arguments):
        raise UnsupportedError("no compiler in this test")

    monkeypatch.setattr(running, "compile_model", refuse)


@pytest.fixture
def no_trials(monkeypatch):
    """Ranges are by least squares, without the runs that compare it with other methods."""
    monkeypatch.setattr(search, "choose_calibration", lambda *arguments: None)
