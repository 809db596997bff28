import json

import pytest

import tensorkiln as tk
from harness import assert_same, floats, model_of, node, onnx_runtime, schedules_of

INPUTS = {"x": floats(1, 32, 12, 12)}
MODEL = model_of([node("Conv", "x w", pads=[1] * 4)], INPUTS, {"w": floats(32, 32, 3, 3)})
PROBLEM = "rows 12x12, columns 32, sum 3x3x32, constant"


def record(path, **fields):
    target = tk.compile(MODEL).manifest.target
    path.write_text(json.dumps({"format_version": 1, "target": target, "plans": {}} | fields))
    return path


def test_the_record_gives_the_same_build_again():
    tuned = tk.compile(MODEL, tune=True, name="net")
    assert_same(tuned.run(INPUTS), onnx_runtime(MODEL, INPUTS))
    stored = tuned.folder / "net_tuning.json"
    assert list(json.loads(stored.read_text())["plans"]) == [PROBLEM]
    again = tk.compile(MODEL, tuning=stored, name="net")
    assert (again.folder / "net.c").read_text() == (tuned.folder / "net.c").read_text()


def test_a_record_overrules_the_cost_model(tmp_path):
    path = record(tmp_path / "record.json", plans={PROBLEM: "2 rows x 1 vectors"})
    compiled = tk.compile(MODEL, tuning=path)
    assert "contraction" in schedules_of(compiled)
    assert_same(compiled.run(INPUTS), onnx_runtime(MODEL, INPUTS))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2}, "newer"),
        ({"target": "another"}, "Tune again"),
        ({"plans": 3}, "not a tuning record"),
    ],
)
def test_a_record_that_does_not_fit(tmp_path, fields, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(MODEL, tuning=record(tmp_path / "record.json", **fields))
