"""Errors carry their node, cause and remedy as fields."""

import json
import pickle

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node
from tensorkiln.errors import Bound


def named(name, *arguments, **attributes):
    made = node(*arguments, **attributes)
    made.name = name
    return made


def failure(model, **options):
    with pytest.raises(tk.Error) as caught:
        tk.compile(model, **options)
    return caught.value


def needs_a_constant():
    return model_of([named("a. B", "Unsqueeze", "x axes")], {"x": floats(2), "axes": ints(0)})


def test_an_error_can_be_made_from_a_message_alone():
    error = tk.ModelError("the scale is negative")
    assert error.args == (str(error),) == (error.cause,) == ("the scale is negative",)
    assert (error.node, error.remedy) == (None, "")


def test_an_invalid_node_is_named():
    nodes = [named("product", "MatMul", "x w")]
    error = failure(model_of(nodes, {"x": floats(2, 3), "w": floats(4, 5)}))
    assert (error.node, str(error)) == ("product", f"MatMul node 'product': {error.cause}")


def test_a_refusal_keeps_its_fields_in_another_process():
    error = failure(needs_a_constant())
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, tk.UnsupportedError)
        assert each.node == "a. B"
        assert each.cause.endswith("known at compile time")
        assert each.remedy.startswith("If it comes from an input")
        assert str(each) == f"Unsqueeze node 'a. B': {each.cause}. {each.remedy}"


def test_a_bound_that_is_too_low_is_named_when_compiling_and_when_running():
    model = model_of([node("ConstantOfShape", "shape")], {"shape": ints(1)})
    assert failure(model).bounds == (Bound.SIZE,)
    with pytest.raises(tk.InputError) as caught:
        tk.compile(model, max_size=5)(ints(6))
    assert caught.value.bounds == (Bound.SIZE,)


@pytest.mark.parametrize("command", ["compile net.onnx -o out", "inspect net.onnx"])
def test_json_has_the_fields(tensorkiln, command):
    onnx.save(needs_a_constant(), "net.onnx")
    error = json.loads(tensorkiln(command, "--json", status=2).out)["error"]
    assert (error["type"], error["node"]) == ("UnsupportedError", "a. B")
    assert error["message"].endswith(f"{error['cause']}. {error['remedy']}")


def test_the_backend_takes_no_name_for_an_option(monkeypatch):
    inputs = {"x": floats(3), "at": ints(7)}
    prepared = tk.backend.prepare(model_of([named("--max-size", "Gather", "x at")], inputs))
    builds, compile = [], tk.api.compile
    monkeypatch.setattr(tk.api, "compile", lambda *x, **y: builds.append(y) or compile(*x, **y))
    with pytest.raises(tk.InputError, match="out of range"):
        prepared.run(inputs)
    assert len(builds) == 1


def test_the_backend_finds_which_of_two_bounds_is_too_low():
    nodes = [node("ConstantOfShape", "shape", "zeros"), node("StringConcat", "a a", "y")]
    inputs = {"shape": ints(3), "a": np.array(["x" * 200], object)}
    model = model_of(nodes, inputs)
    model.graph.output.add().name = "zeros"
    outputs = tk.backend.prepare(model, max_sequence=1).run(inputs)
    assert outputs["y"].tolist() == ["x" * 400]
