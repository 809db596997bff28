"""Ordering, layers in place, chains of strips, and budgets."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from convnets import SAME, Network, separable
from harness import assert_same, check, floats, model_of, node, onnx_runtime, run_testbench
from tensorkiln.codegen.plan import goals
from tensorkiln.codegen.plan.ram import Effort
from tensorkiln.tools.costs import Costs
from zoo import MODELS

WIDE = 16 * 48 * 48 * 4


def calls_of(compiled):
    return sum(kernel.strips for kernel in compiled.manifest.kernels)


def test_a_chain_keeps_only_a_few_rows_even_of_its_input():
    small = check(*separable(), optimize_for="ram")
    # Three padded tensors of four rows, the input's four rows, and two single rows.
    assert small.arena_bytes <= (3 * 4 * 50 * 16 + 4 * 50 * 3 + 2 * 48 * 16) * 4 + 6 * 64
    whole = tk.compile(model_of(*separable())).manifest
    assert {kernel.strips for kernel in whole.kernels} == {1}
    assert small.manifest.operations == whole.operations


def test_microcontrollers_work_in_place_by_default():
    """However many layers there are, the results must not creep through the arena."""
    assert tk.compile(model_of(*separable(6)), target="cortex-m4").arena_bytes < 1.35 * WIDE


def test_branches_are_ordered_for_the_lowest_peak():
    weights = {f"up{n}": floats(8, 1024, seed=n) for n in range(4)}
    weights |= {f"down{n}": floats(1024, 8, seed=n) for n in range(4)}
    nodes = [node("MatMul", f"x up{n}", f"wide{n}") for n in range(4)]
    nodes += [node("MatMul", f"wide{n} down{n}", f"y{n}") for n in range(4)]
    arguments = nodes, {"x": floats(1, 8)}, weights, "y0 y1 y2 y3"
    assert tk.compile(model_of(*arguments)).arena_bytes == 4 * 4096
    assert check(*arguments, optimize_for="ram").arena_bytes == 4096


def test_strips_with_threads_and_a_varying_width():
    nodes, inputs, constants = separable(1)
    model = model_of(nodes, inputs, constants, shapes={"x": (1, 3, 48, "width")})
    compiled = tk.compile(model, dims={"width": (1, 48)}, threads=2, optimize_for="ram")
    for x in floats(1, 3, 48, 48), floats(1, 3, 48, 7):
        assert_same(compiled.run({"x": x}), onnx_runtime(model, {"x": x}))


def eagerly(monkeypatch, seed):
    """Chain whatever saves a byte: in long chains or short, in thin strips or thick."""
    effort = Effort(pixels=[1, 4, 30][seed % 3], layers=[1, 2, 4, 16][seed // 2 % 4], slack=0)
    monkeypatch.setattr(goals, "IN_STRIPS", effort)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))]
)
def test_random_networks(seed, monkeypatch, tmp_path):
    """Integers must have the bits of whole layers, and floats are held against ONNX Runtime."""
    eagerly(monkeypatch, seed)
    network = Network(seed, integer=seed % 2)
    model, inputs = network.grow(3 + seed % 4), network.graph.inputs
    target = "native" if seed % 5 == 0 else "portable"
    small = tk.compile(model, target=target, optimize_for="ram")
    if seed % 2:
        want = tk.compile(model, target=target).run(inputs)
        np.testing.assert_equal(small.run(inputs), want)
    elif seed % 6:
        assert_same(small.run(inputs), onnx_runtime(model, inputs))
    else:
        want = onnx_runtime(model, inputs)
        limits = {name: 1e-4 * float(np.abs(array).max()) for name, array in want.items()}
        run_testbench(small, inputs, want, tmp_path / "bench", limits)


def test_a_budget_costs_only_as_many_strips_as_it_must():
    model = model_of(*separable(1, 32))
    fastest, least = tk.compile(model), tk.compile(model, optimize_for="ram")
    ram = [Costs.of(each.manifest).ram_bytes for each in (fastest, least)]
    assert tk.compile(model, max_ram=ram[0]).manifest == fastest.manifest
    between = check(*separable(1, 32), max_ram=ram[0] - 1)
    assert calls_of(fastest) < calls_of(between) < calls_of(least)
    assert tk.compile(model, max_ram=ram[1]).arena_bytes == least.arena_bytes
    with pytest.raises(tk.BudgetError, match=r"wide1 \(padded\) \(rows\)"):
        tk.compile(model, max_ram=ram[1] - 1)


def test_a_flash_budget_gives_up_winograd():
    layer = [node("Conv", "x w", **SAME)], {"x": floats(1, 64, 28, 28)}, {"w": floats(64, 64, 3, 3)}
    own = layer[2]["w"].nbytes
    if tk.compile(model_of(*layer)).weight_bytes < 2 * own:
        pytest.skip("this processor does not use Winograd here")
    assert check(*layer, max_flash=own + 64).weight_bytes == own + 64
    with pytest.raises(tk.BudgetError, match="quantize"):
        tk.compile(model_of(*layer), max_flash=own)


@pytest.mark.parametrize("wrong", [{"optimize_for": "size"}, {"max_ram": "64K"}, {"max_flash": -1}])
def test_goals_are_checked(wrong):
    with pytest.raises(tk.ModelError, match=repr(*wrong.values())):
        tk.compile(model_of(*separable()), **wrong)


def test_the_commands(tensorkiln):
    onnx.save(model_of(*separable(1, 24)), "net.onnx")
    least = json.loads(tensorkiln("compile net.onnx -o out --optimize-for ram --json").out)
    assert "PASS" in tensorkiln("verify net.onnx --max-ram", least["ram_bytes"]).out
    for command in "compile net.onnx -o over", "verify net.onnx", "inspect net.onnx":
        refusal = tensorkiln(command, "--max-ram 1K", status=1).err
        assert least["peak"][0]["name"] in refusal
        assert "x (argument)" in refusal
    assert not Path("over").exists()


@pytest.mark.parametrize(
    ("name", "goal", "most"),
    [
        ("kws", "speed", 24_272),
        pytest.param("resnet8", "speed", 55_984, marks=pytest.mark.slow),
        ("vww", "ram", 103_680 // 2),
    ],
)
def test_less_ram_than_tensorflow_lite_micro(name, goal, most):
    path = MODELS / f"{name}_int8.onnx"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    compiled = tk.compile(path, target="cortex-m4", optimize_for=goal)
    stack = 1024
    assert Costs.of(compiled.manifest).ram_bytes + stack < most
