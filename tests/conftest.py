import os

import pytest


def pytest_terminal_summary(terminalreporter):
    """The figures of docs/conformance.md."""
    found = [dict(report.user_properties) for report in terminalreporter.stats.get("passed", ())]
    needs = [each["constants"] for each in found if "constants" in each]
    if needs:
        bound = sum(map(bool, needs))
        terminalreporter.line(f"{len(needs)} official cases pass, {bound} with compile-time values")


@pytest.fixture(autouse=True, scope="session")
def strict_builds(tmp_path_factory):
    """Every test builds afresh, and any warning in generated C fails it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CC", os.environ.get("CC", "cc"))
        patch.setenv("TENSORKILN_CFLAGS", "-Wall -Wextra -Werror")
        yield


@pytest.fixture
def own_operators(monkeypatch):
    """Operators that the test defines are forgotten after it."""
    from tensorkiln.graph.reference import registry as evaluated
    from tensorkiln.lower.ops import registry as compiled

    monkeypatch.setattr(compiled, "_table", {key: dict(x) for key, x in compiled._table.items()})
    monkeypatch.setattr(evaluated, "_OPERATORS", dict(evaluated._OPERATORS))


@pytest.fixture
def tensorkiln(capsys, monkeypatch, tmp_path):
    """The command, run in this process from the test's own folder. It checks the exit status."""
    from tensorkiln.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        words = [x for each in arguments for x in (each.split() if type(each) is str else [each])]
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, words)))
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.out + printed.err
        return printed

    return run
