"""Every form of key-value cache is updated where it lies."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, ints, model_of, node, onnx_runtime, schedules_of

ROOM, SIZE = 600, 16
STATES = {"present_*": "past_*"}
DIMS = {"new": (1, 40), "old": (0, ROOM)}
MICROSOFT = {"domain": "com.microsoft"}


def grouped(batch=1, **options):
    attention = node(
        "GroupQueryAttention",
        "q _ _ past_k past_v last total cos sin",
        "y present_k present_v",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        **MICROSOFT,
    )
    shapes = {"q": (batch, "new", 8 * SIZE)} | dict.fromkeys(empty(), (batch, 2, "old", SIZE))
    angles = {"cos": floats(ROOM, SIZE // 2), "sin": floats(ROOM, SIZE // 2, seed=1)}
    source = model_of([attention], call(1, 1, batch) | empty(batch), angles, shapes=shapes)
    return source, tk.compile(source, dims=DIMS, states=STATES, **options)


def empty(batch=1):
    return dict.fromkeys(["past_k", "past_v"], np.zeros((batch, 2, 0, SIZE), np.float32))


def call(fresh, total, batch=1, last=None):
    return {
        "q": floats(batch, fresh, 8 * SIZE, seed=total),
        "last": np.int32(last or [total - 1] * batch),
        "total": np.array(total, np.int32),
    }


def follow(source, model, kept, calls, compare=assert_same):
    for inputs in calls:
        want = onnx_runtime(source, inputs | kept)
        kept = {name: want.pop(name.replace("past", "present")) for name in kept}
        compare(model.run(inputs), want)
        compare({name: model.state[name] for name in kept}, kept)


def test_grouped_queries_append_rewind_and_fail_without_a_copy():
    source, model = grouped()
    assert model.arena_bytes < 2 * ROOM * 2 * SIZE * 4
    assert {"dots", "attention"} <= set(schedules_of(model))
    calls = [call(37, 37), call(40, 77), call(1, 78), call(40, 118), call(3, 121), call(1, 100)]
    follow(source, model, empty(), calls)
    before = model.state
    for wrong in (call(1, 200), call(2, 50, last=[60]), call(1, ROOM + 1)):
        with pytest.raises(tk.InputError):
            model.run(wrong)
        assert_same(model.state, before)


@pytest.mark.slow
def test_each_sample_of_a_batch_has_its_own_end():
    source, model = grouped(batch=2, threads=2)
    calls = [call(9, 9, 2), call(1, 10, 2, last=[9, 4]), call(1, 11, 2, last=[10, 5])]
    follow(source, model, empty(2), calls)


def test_half_precision_keeps_a_cache_in_16_bits():
    def is_close(got, want):
        for name, x in want.items():
            assert np.abs(got[name] - x).max() < 5e-3 * np.abs(x).max()

    source, model = grouped(precision="half")
    follow(source, model, empty(), [call(37, 37), call(1, 38), call(2, 40)], is_close)
    assert {port.dtype for port in model.manifest.states} == {"float16"}
    assert {x.dtype for x in model.state.values()} == {np.dtype(np.float32)}
    inputs = call(5, 45) | model.state
    assert tk.verify(source, inputs, dims=DIMS, states=STATES, precision="half")


@pytest.mark.parametrize("outputs", ["y z present_k", "w present_k"])
def test_a_state_keeps_its_type_unless_products_alone_read_it(outputs):
    nodes = [
        node("Concat", "past_k x", "present_k", axis=0),
        node("MatMul", "present_k w", "y"),
        node("Tanh", "present_k", "z"),
    ]
    inputs = {"x": floats(1, SIZE), "past_k": floats(1, SIZE)}
    shapes = {"past_k": ("old", SIZE)}
    source = model_of(nodes, inputs, {"w": floats(SIZE, 4)}, outputs, shapes=shapes)
    model = tk.compile(source, dims={"old": (0, ROOM)}, states=STATES, precision="half")
    assert [port.dtype for port in model.manifest.states] == ["float32"]


def test_keys_and_values_in_one_tensor():
    attention = node(
        "Attention", "x w b _ past_kv", "y present_kv", num_heads=2, unidirectional=1, **MICROSOFT
    )
    kept = {"past_kv": np.zeros((2, 1, 2, 0, SIZE), np.float32)}
    weights = {"w": floats(2 * SIZE, 6 * SIZE) / 4, "b": floats(6 * SIZE)}
    shapes = {"x": (1, "new", 2 * SIZE), "past_kv": (2, 1, 2, "old", SIZE)}
    source = model_of([attention], {"x": floats(1, 1, 2 * SIZE)} | kept, weights, shapes=shapes)
    model = tk.compile(source, dims={"new": (1, 3), "old": (0, ROOM)}, states=STATES)
    assert model.arena_bytes < ROOM * 2 * SIZE * 4
    follow(source, model, kept, [{"x": floats(1, count, 2 * SIZE)} for count in (3, 1, 2)])


def test_heads_that_are_repeated_by_a_reshape_read_their_keys_once():
    nodes = [
        node("Concat", "past_k k", "present_k", axis=1),
        node("Unsqueeze", "present_k one", "single"),
        node("Expand", "single thrice", "repeated"),
        node("Reshape", "repeated heads", "keys"),
        node("Einsum", "q keys", equation="hd,hkd->hk"),
    ]
    sizes = {"one": ints(1), "thrice": ints(1, 3, 1, 1), "heads": ints(6, -1, SIZE)}
    inputs = {"q": floats(6, SIZE), "k": floats(2, 1, SIZE), "past_k": floats(2, 20, SIZE)}
    source = model_of(nodes, inputs, sizes, "y present_k", shapes={"past_k": (2, "old", SIZE)})
    model = tk.compile(source, dims={"old": (0, ROOM)})
    assert_same(model.run(inputs), onnx_runtime(source, inputs))
    text = "".join(file.read_text() for file in model.folder.glob("*.c"))
    assert "dots" in schedules_of(model) and not re.search(r"/ \(?3\b", text)
