import numpy as np
import pytest

import tensorkiln as tk
from harness import (
    assert_same,
    check,
    floats,
    model_of,
    node,
    onnx_runtime,
    run_testbench,
    schedules_of,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, steps=5, batch=3, hidden=11, lengths=None, peepholes=False, **attributes):
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    width = GATES[op] * hidden

    def laid_out(first, size, seed):
        shape = (batch, first) if attributes.get("layout") else (first, batch)
        return floats(*shape, size, seed=seed)

    inputs = {"x": laid_out(steps, 7, 0), "h": laid_out(count, hidden, 1)}
    constants = {
        "w": floats(count, width, 7) / 2,
        "r": floats(count, width, hidden) / hidden**0.5,
        "b": floats(count, 2 * width) / 2,
    }
    names, outputs = f"x w r b {'_' if lengths is None else 'n'} h", "y last"
    if lengths is not None:
        inputs["n"] = np.array(lengths, np.int32)
    if op == "LSTM":
        inputs["c"] = laid_out(count, hidden, 2)
        names, outputs = f"{names} c", f"{outputs} memory"
    if peepholes:
        constants["p"] = floats(count, 3 * hidden)
        names += " p"
    return [node(op, names, outputs, hidden_size=hidden, **attributes)], inputs, constants


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("RNN", {"direction": "reverse", "clip": 0.5}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]}),
        ("GRU", {"direction": "bidirectional", "lengths": [5, 0, 2]}),
        ("GRU", {"linear_before_reset": 1, "batch": 1, "hidden": 32, "clip": 1.0}),
        ("GRU", {"steps": 1, "hidden": 1}),
        ("LSTM", {"direction": "bidirectional", "lengths": [1, 5, 3], "peepholes": True}),
        ("LSTM", {"input_forget": 1, "clip": 0.7, "steps": 4, "batch": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "Softsign"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_against_onnx_runtime(op, options):
    check(*layer(op, **options))


def test_oldest_opset_with_weights_as_inputs():
    nodes, inputs, constants = layer("LSTM")
    check(nodes, inputs | constants, opset=7)


def test_batch_first():
    check(*layer("LSTM", layout=1, direction="bidirectional"), oracle=tk.evaluate)


def test_steps_get_tuned_schedules():
    used = schedules_of(check(*layer("LSTM", hidden=32)))
    assert used.count("contraction") == 2
    assert not {"procedure", "scalar"} & set(used)


def test_one_step_needs_no_loop(tmp_path):
    check(*layer("LSTM", steps=1, batch=1, hidden=16), dump=tmp_path)
    assert "step" not in (tmp_path / "2-tensors.txt").read_text()


def test_varying_length_and_batch():
    options = {"direction": "bidirectional", "linear_before_reset": 1}
    shapes = {"x": ("t", "n", 7), "h": (2, "n", 11)}
    model = model_of(*layer("GRU", **options), shapes=shapes)
    compiled = tk.compile(model, dims={"t": (1, 9), "n": (1, 4)})
    for steps, batch in [(1, 1), (9, 4), (4, 3)]:
        inputs = layer("GRU", steps, batch, **options)[1]
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


def test_length_past_the_sequence_stops_the_run():
    nodes, inputs, constants = layer("RNN", lengths=[1, 6, 2])
    with pytest.raises(tk.InputError):
        tk.compile(model_of(nodes, inputs, constants)).run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"direction": "up"}, "direction must be"), ({"activations": ["Step"]}, "'Step' is not")],
)
def test_bad_attributes(options, message):
    with pytest.raises(tk.Error, match=message):
        tk.compile(model_of(*layer("RNN", **options)))


def test_under_the_sanitizers_with_threads(tmp_path):
    nodes, inputs, constants = layer("LSTM", lengths=[5, 0, 2], direction="reverse", hidden=70)
    compiled = check(nodes, inputs, constants, threads=2)
    want = compiled.run(inputs)
    run_testbench(compiled, inputs, want, tmp_path, limits=dict.fromkeys(want, 1e-5))
