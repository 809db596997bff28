import dataclasses

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats
from lite_files import SAME, TANH, Op, T, blank, constant, file_of, i32, litert, weights
from tensorkiln.importers.tflite import TRANSLATIONS, translation
from tensorkiln.importers.tflite.registry import KERNELS


def codes(*shape, scale=0.1, **details):
    return blank(*shape, dtype=np.int8, scale=scale, zero_point=-20, **details)


def layers():
    """Half of the sums are ties, and the convolution spreads them."""
    a, b = (codes(1, 6, 5, 4, role="input") for _ in range(2))
    mean, features = codes(1, 6, 5, 4, scale=0.2), codes(1, 6, 5, 3, scale=0.9)
    filters = constant(floats(3, 3, 3, 4) * 30, np.int8, scale=0.01)
    bias, window = constant([5, 0, -7], np.int32, scale=0.002), {"strideH": 1, "strideW": 1}
    convolution = Op(
        "CONV_2D", [mean, filters, bias], [features], "Conv2D", window | {"padding": SAME}
    )
    last = Op("SUB", [features, features], [codes(1, 6, 5, 3)], "Sub")
    return [Op("ADD", [a, b], [mean], "Add"), convolution, last]


def delay_line():
    """Its output is the input of five calls ago."""

    def handle():
        tensor = blank(role="handle", kind="RESOURCE")
        return tensor, Op("VAR_HANDLE", [], [tensor], "VarHandle", {"sharedName": "line"})

    (here, opening), (there, reopening) = handle(), handle()
    x, old, joined, new, y = codes(1, role="input"), codes(5), codes(6), codes(5), codes(1)
    main = [
        Op("CALL_ONCE", [], [], "CallOnce", {"initSubgraphIndex": 1}),
        opening,
        Op("READ_VARIABLE", [here], [old]),
        Op("CONCATENATION", [old, x], [joined], "Concatenation"),
        Op("SLICE", [joined, i32(1), i32(5)], [new]),
        Op("ASSIGN_VARIABLE", [here, new], []),
        Op("SLICE", [joined, i32(0), i32(1)], [y]),
    ]
    first = constant([-20, -20, -20, -20, 9], np.int8, scale=0.1, zero_point=-20)
    return file_of(main, [reopening, Op("ASSIGN_VARIABLE", [there, first], [])])


@pytest.mark.parametrize("depth", [1, 2])
def test_ties_are_judged_by_litert_itself(depth, monkeypatch):
    content = file_of(layers()[:depth])
    assert tk.verify(content, against="litert").summary == "PASS against litert"
    # As real numbers, the sums round their ties otherwise.
    monkeypatch.delitem(KERNELS, "ADD")
    verdict = tk.verify(content, against="litert", name="real_sum")
    assert verdict.summary == "PASS against litert, layer by layer"


def test_literts_rough_tables_of_16_bits_fail_nothing():
    x, y = T(np.zeros((40, 10), np.int16), scale=2e-4), blank(40, 10, dtype=np.int16, scale=2**-15)
    assert tk.verify(file_of([Op("SOFTMAX", [x], [y], "Softmax", {"beta": 1.0})]), against="litert")


def test_it_fails_if_litert_disagrees(monkeypatch):
    real = litert.Interpreter.get_tensor
    monkeypatch.setattr(litert.Interpreter, "get_tensor", lambda *args: ~real(*args))
    assert not tk.verify(file_of(layers()[:2]), against="litert")


def test_a_wrong_translation_shows_in_an_inner_tensor(monkeypatch):
    def add(g, a, b):
        return g.op("Add", g.op("Add", a, b), 0.4)

    monkeypatch.delitem(KERNELS, "ADD")
    monkeypatch.setitem(TRANSLATIONS, "ADD", dataclasses.replace(TRANSLATIONS["ADD"], function=add))
    content = file_of(layers())
    # A name of its own keeps this build apart in the cache.
    assert tk.verify(content, name="wrong_sum")
    verdict = tk.verify(content, against="litert", name="wrong_sum")
    assert verdict.summary == "FAIL against litert, layer by layer"


def test_states_are_followed_over_many_calls():
    verdict = tk.verify(delay_line(), against="litert")
    assert verdict
    assert max(trial.calls for trial in verdict.trials) > 5


def test_a_wrong_first_value_shows_when_it_reaches_the_output(monkeypatch):
    monkeypatch.setattr(translation, "_first_value", lambda *_: np.int8(-20))
    verdict = tk.verify(delay_line(), against="litert", name="wrong_start")
    assert [trial.call for trial in verdict.trials if not trial.passed] == [5]


def test_states_outlast_a_change_of_size():
    def by_gate(*sizes):
        return [weights(*sizes, seed=n) for n in range(4)]

    inputs = [T(floats(1, 4, 5), name="x", varying=(1,)), *by_gate(6, 5), *by_gate(6, 6)]
    inputs += [None] * 3 + by_gate(6) + [None] * 2 + [blank(1, 6, role="state") for _ in range(2)]
    kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    layer = Op(
        kind, inputs, [blank(1, 4, 6, varying=(1,))], options, {"fusedActivationFunction": TANH}
    )
    assert tk.verify(file_of([layer]), against="litert", dims={"x_1": (1, 3)})


def test_litert_takes_no_given_state():
    inputs = {"t3": np.zeros(1, np.int8), "line": np.zeros(5, np.int8)}
    with pytest.raises(tk.InputError, match="starts the state 'line' itself"):
        tk.verify(delay_line(), inputs, against="litert")
