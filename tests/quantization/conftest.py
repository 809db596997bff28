import pytest

from tensorkiln import UnsupportedError
from tensorkiln.quantization import running


@pytest.fixture
def no_compiler(monkeypatch):
    """The evaluator stands in for compiled C, which spares a build for each small model."""

    def refuse(*arguments):
        raise UnsupportedError("no compiler in this test")

    monkeypatch.setattr(running.builds, "generate", refuse)
