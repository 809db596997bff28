"""PyTorch's own samples of its operators, and the table that translates them."""

import random
from collections import Counter
from pathlib import Path

import pytest

from opinfo import catalogue
from tensorkiln.importers.pytorch import calls, registry


@pytest.fixture(scope="module")
def sweep():
    """Importing the samples takes seconds, which only these tests should pay."""
    from opinfo import sweep

    return sweep


def verdicts(sweep, names, limit=None, **options):
    counts, table = Counter(), sweep.infos()
    for name in names:
        samples = sweep.samples_of(table[name], limit)
        for verdict, reason in sweep.outcomes(table[name], samples, **options):
            assert verdict != "wrong", f"{name}: {reason}"
            counts[verdict] += 1
    return counts


def share(sweep, count, seed):
    return random.Random(seed).sample(sorted(sweep.infos()), count)


@pytest.mark.parametrize(
    ("seed", "count", "options"),
    [(0, 60, {}), (1, 15, {"opset": 9}), (2, 10, {"dynamic": True}), (3, 15, {"as_c": True})],
)
def test_a_share_matches_pytorch(sweep, seed, count, options):
    counts = verdicts(sweep, share(sweep, count, seed), 3, **options)
    assert counts["matched"] >= 0.8 * counts.total()


@pytest.mark.slow
def test_nearly_all_match_and_none_is_wrong(sweep):
    counts = verdicts(sweep, sweep.infos())
    assert counts["matched"] >= 0.95 * counts.total()


@pytest.mark.slow
def test_a_share_of_every_operator_runs_as_c(sweep):
    counts = verdicts(sweep, sweep.infos(), 4, as_c=True)
    assert counts["matched"] >= 0.9 * counts.total()


@pytest.mark.slow
@pytest.mark.parametrize("as_c", [False, True])
def test_every_operator_holds_at_other_sizes(sweep, as_c):
    counts = verdicts(sweep, sweep.infos(), 1, dynamic=True, as_c=as_c)
    assert counts["matched"] >= 0.8 * counts.total()


def test_each_function_takes_every_argument_of_its_operator():
    for key in registry.built_in():
        library, _, name = key.partition("::")
        for operator in catalogue.overloads(name.partition(".")[0]) if library == "aten" else ():
            schema = operator._schema
            if entry := registry.lookup(schema.name, schema.overload_name):
                names = {argument.name for argument in schema.arguments[1:]} - calls.IRRELEVANT
                assert names <= calls.parameters(entry.function).keys(), schema


def test_the_page_of_operators_is_current():
    assert (Path(__file__).parents[2] / "docs/aten-operators.md").read_text() == catalogue.page()
