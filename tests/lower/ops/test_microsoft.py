"""The float operators of `com.microsoft`, on the cases that also try the evaluator."""

import numpy as np
import pytest

import tensorkiln as tk
from graph.reference.single_node import Draw, node_model
from graph.reference.test_microsoft_operators import CASES
from harness import assert_same, floats, model_of, node, onnx_runtime

QUANTIZED = (
    "QLinear",
    "QGemm",
    "Quantize",
    "Dequantize",
    "DynamicQuantizeMat",
    "MatMulI",
    "MatMulN",
)
FLOAT = [case for case in CASES if not case.id.startswith(QUANTIZED)]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("make", "op_type"), FLOAT)
def test_against_onnx_runtime(make, op_type, seed):
    inputs, options = make(Draw(seed), op_type)
    model, feeds = node_model(op_type, 1, inputs, domain="com.microsoft", **options)
    assert_same(tk.compile(model).run(feeds), onnx_runtime(model, feeds))


def decoding(fresh, old, total=None):
    total = total or fresh + old
    return {
        "q": floats(1, fresh, 128),
        "k": floats(1, 2, old, 16),
        "v": floats(1, 2, old, 16, seed=1),
        "last": np.int32([total - 1]),
        "total": np.array(total, np.int32),
    }


def test_group_query_attention_prefills_and_decodes_with_one_build():
    attention = node(
        "GroupQueryAttention",
        "q _ _ k v last total cos sin",
        "y keys values",
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
    )
    shapes = {"q": (1, "new", 128), "k": (1, 2, "old", 16), "v": (1, 2, "old", 16)}
    caches = {"cos": floats(32, 8), "sin": floats(32, 8, seed=1)}
    model = model_of([attention], decoding(1, 1), caches, shapes=shapes)
    compiled = tk.compile(model, dims={"new": (1, 9), "old": (0, 20)})
    for inputs in (decoding(9, 0), decoding(1, 20), decoding(3, 4), decoding(1, 6, total=4)):
        got, want = compiled.run(inputs), onnx_runtime(model, inputs)
        assert_same(got, want)
    with pytest.raises(tk.InputError):
        compiled.run(decoding(1, 3, total=9))


def test_an_unknown_attribute_is_refused():
    fused = node("FusedGemm", "a b", domain="com.microsoft", activation="Relu", gain=2.0)
    with pytest.raises(tk.UnsupportedError, match="'gain'"):
        tk.compile(model_of([fused], {"a": floats(2, 2), "b": floats(2, 2)}))


def grouped_attention(inputs, constants):
    attention = node(
        "GroupQueryAttention",
        "q k v pk pv last total cos sin ids",
        "y keys values",
        domain="com.microsoft",
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
    )
    return model_of([attention], inputs, constants | {"cos": floats(16, 8), "sin": floats(16, 8)})


@pytest.mark.parametrize(("fresh", "old"), [(3, 0), (1, 4)])
def test_a_first_prompt_reads_only_the_first_position_id(fresh, old):
    inputs = {"q": floats(2, fresh, 32), "k": floats(2, fresh, 16), "v": floats(2, fresh, 16)}
    inputs |= {"pk": floats(2, 1, old, 16), "pv": floats(2, 1, old, 16)}
    inputs["ids"] = np.array([[2, 0, 7], [5, 0, 1]])[:, :fresh]
    total = fresh + old
    model = grouped_attention(inputs, {"last": np.int32([total - 1] * 2), "total": np.int32(total)})
    assert_same(tk.compile(model).run(inputs), onnx_runtime(model, inputs))
    assert_same(tk.evaluate(model, inputs), onnx_runtime(model, inputs))


def test_the_padding_of_a_prompt_may_hold_anything():
    inputs = {"q": floats(2, 4, 32), "k": floats(2, 4, 16), "v": floats(2, 4, 16)}
    inputs |= {"pk": floats(2, 1, 0, 16), "pv": floats(2, 1, 0, 16), "ids": np.zeros((2, 4), int)}
    model = grouped_attention(inputs, {"last": np.int32([3, 1]), "total": np.int32(4)})
    want = onnx_runtime(model, inputs)["y"]
    inputs["k"][1, 2:] = inputs["v"][1, 2:] = np.nan
    for got in (tk.compile(model).run(inputs), tk.evaluate(model, inputs)):
        assert_same({"y": got["y"][:, :2]}, {"y": want[:, :2]})


@pytest.mark.parametrize("capacity", [pytest.param(4, marks=pytest.mark.slow), 6])
def test_a_windowed_cache_drops_its_oldest_rows(capacity):
    attention = node(
        "GroupQueryAttention",
        "q _ _ k v last total cos sin",
        "y keys values",
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        local_window_size=4,
        sliding_window_cache=1,
    )
    caches = {"cos": floats(32, 8), "sin": floats(32, 8, seed=1)}
    shapes = {"q": (1, "new", 128), "k": (1, 2, "room", 16), "v": (1, 2, "room", 16)}
    model = model_of([attention], decoding(1, capacity), caches, shapes=shapes)
    compiled = tk.compile(model, dims={"new": (1, 9), "room": capacity})
    for fresh, total in [(2, 2), (9, 9), (3, 5), (9, 20), *((1, total) for total in range(2, 12))]:
        inputs = decoding(fresh, capacity, total)
        want = onnx_runtime(model, inputs)
        # ONNX Runtime leaves the rows after the last position uninitialised.
        rows = total if total <= capacity else 4 + (total - capacity - 1) % (capacity - 3)
        want["keys"][:, :, rows:] = want["values"][:, :, rows:] = 0
        assert_same(compiled.run(inputs), want)
        assert_same(tk.evaluate(model, inputs), want)
    with pytest.raises(tk.ModelError, match="room for its window of 4"):
        tk.compile(model, dims={"new": 1, "room": (0, 8)})
