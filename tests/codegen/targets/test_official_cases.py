"""The official node cases on the other targets: one case of each operator, a different one each."""

import itertools

import pytest

import tensorkiln as tk
from elsewhere import require
from official import assert_matches, unpacked
from test_conformance import CASES, NOISY, REFUSED, excuse

TARGETS = ["aarch64", "aarch64-dotprod", "wasm32", "cortex-m4", "cortex-m55"]
TARGETS += ["rv32imc", "cortex-m0plus", "rv64gcv", "armv7-neon"]
QUICK_ONE_IN = 70
# It has no signed bytes, so an instruction that names their vector type would not compile.
UNSIGNED = "maxpool_2d_uint8"


def operator(name):
    return CASES[name].model.graph.node[0].op_type


def sample():
    names = [name for name in CASES if not excuse(name) and name not in (REFUSED, *NOISY)]
    single = sorted((x for x in names if len(CASES[x].model.graph.node) == 1), key=operator)
    for number, (_, group) in enumerate(itertools.groupby(single, operator)):
        cases = list(group)
        for turn, target in enumerate(TARGETS):
            quick = number % QUICK_ONE_IN == 13 * turn
            name = cases[turn * len(cases) // len(TARGETS)]
            if name != UNSIGNED:
                yield pytest.param(target, name, marks=[] if quick else pytest.mark.slow)
    yield from ((target, UNSIGNED) for target in TARGETS)


@pytest.mark.parametrize(("target", "name"), list(sample()))
def test_case(target, name):
    require(target)
    case = CASES[name]
    prepared = tk.backend.prepare(case.model, target=target)
    for inputs, outputs in case.data_sets:
        assert_matches(list(prepared.run(inputs)), unpacked(list(outputs)), case)
