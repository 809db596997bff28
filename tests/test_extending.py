import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node, schedules_of
from tensorkiln import te

pytestmark = pytest.mark.usefixtures("own_operators")
PAGE = Path(__file__).parents[1] / "docs" / "extending.md"

GRAM = """
import tensorkiln as tk
from tensorkiln import te

print("loading")

@tk.operator("my.domain", "Gram", reference=lambda x, scale: x @ x.T * scale)
def gram(x, *, scale: float = 3.0):
    k = te.reduce_axis(x.shape[1])
    total = te.compute((x.shape[0], x.shape[0]), lambda i, j: te.sum(x[i, k] * x[j, k], axis=k))
    return te.compute(total.shape, lambda i, j: total[i, j] * scale)
"""


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The names that the page's examples define, when they run in order as they are written."""
    monkeypatch.chdir(tmp_path)
    nodes = [node("Abs", "x", "a"), node("Add", "a one", "b"), node("Div", "x b")]
    onnx.save(model_of(nodes, {"x": floats(3)}, {"one": np.float32(1)}), "m.onnx")
    names = {"__name__": "examples"}
    for example in re.findall(r"```python\n(import .*?|from .*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, names)
    return names


def test_a_users_contraction_gets_the_tuned_schedule(examples):
    x = floats(64, 32)
    np.testing.assert_allclose(examples["kernel"](x), x @ x.T, atol=1e-4)
    assert "contraction" in schedules_of(examples["kernel"])


def test_a_users_pattern(examples):
    optimized = tk.optimize("m.onnx", patterns=[examples["softsign"]])
    assert [each.op_type for each in optimized.graph.node] == ["Softsign"]


def test_a_users_schedule(examples):
    a, b = floats(30, 20), floats(20, 50)
    np.testing.assert_allclose(examples["product"](a, b), np.maximum(a, 0) @ b, atol=1e-4)
    assert "custom" in schedules_of(examples["product"])


@pytest.mark.parametrize("attributes", [{}, {"scale": 0.5}])
def test_a_plugin_compiles_and_verifies(tensorkiln, attributes):
    Path("gram.py").write_text(GRAM)
    nodes = [node("Gram", "x", domain="my.domain", **attributes)]
    onnx.save(model_of(nodes, {"x": floats(9, 4)}, shapes={"x": ("n", 4)}), "gram.onnx")
    assert "my.domain.Gram" in tensorkiln("verify gram.onnx", status=2).err
    report = json.loads(tensorkiln("verify gram.onnx --plugin gram.py --dim n=1..20 --json").out)
    assert (report["passed"], report["against"]) == (True, "reference")
    assert re.search(r"Gram +my.domain +1 +user", tensorkiln("ops --plugin gram.py").out)


def test_a_changed_operator_is_never_served_from_the_cache():
    model = model_of([node("Scale", "x", domain="my")], {"x": floats(1)})
    for factor in (2, 3):
        tk.operator("my", "Scale")(lambda x, *, f=factor: te.compute(x.shape, lambda i: x[i] * f))
        assert tk.compile(model)(np.float32([1])) == factor


def test_build_takes_varying_sizes_and_names_its_outputs():
    x = te.placeholder((te.Size("n", 0, 20),), "int32")
    k = te.reduce_axis(x.shape[0])
    model = tk.build([x], {"total": te.compute((), lambda: te.sum(x[k], k)), "same": x})
    outputs = model.run({"x": np.int32([1, 2, 4])})
    assert (outputs["total"], outputs["same"].tolist()) == (7, [1, 2, 4])


def test_mistakes_are_explained():
    x, y = te.placeholder((4,), name="x"), te.placeholder((4,), name="y")
    total = te.compute((4,), lambda i: x[i] + y[i])
    with pytest.raises(tk.ModelError, match=r"y: .* not among the inputs"):
        tk.build([x], [total])
    with pytest.raises(tk.ModelError, match="one name"):
        tk.build([x, te.placeholder((4,))], [x])
    tk.schedule(total)(lambda code, nest, machine: None)
    with pytest.raises(tk.ModelError, match="never stores"):
        tk.build([x, y], [total])

    tk.operator("my", "Bad")(lambda x: te.compute(x.shape, lambda i: x[i, i]))
    with pytest.raises(tk.ModelError, match=r"Bad node .* test_extending.py:\d+: IndexError"):
        tk.compile(model_of([node("Bad", "x", domain="my")], {"x": floats(2)}))
