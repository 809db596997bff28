"""Ordinary operators on narrow types and strings, and those types at the C interface."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node, run_testbench
from tensorkiln import dtypes, te
from tensorkiln.codegen.emit import encoding

PACKED = [dtype for dtype in dtypes.ALL.values() if dtype.is_packed]


def run(nodes, inputs, constants=None, opset=25, shapes=None, **options):
    model = model_of(nodes, inputs, constants, opset=opset, shapes=shapes)
    compiled = tk.compile(model, **options)
    (got,), (want,) = compiled.run(inputs).values(), tk.evaluate(model, inputs).values()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return got, want, compiled


def codes(dtype, *shape):
    patterns = np.random.default_rng(0).integers(1 << dtype.bits, size=shape)
    return patterns.astype(dtype.carrier.numpy).view(dtype.numpy)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_network_is_rounded_after_each_node(dtype):
    nodes = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1]),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2]),
        node("MatMul", "c m", "d"),
        node("Mul", "d half", "e"),
        node("Softmax", "e"),
    ]
    weights = {"w": floats(9, 3, 3, 3) / 5, "m": floats(7, 19) / 3, "half": np.array(0.5)}
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    got, want, _ = run(nodes, {"x": floats(1, 3, 8, 8).astype(dtype)}, weights)
    step = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=4 * step, atol=1e-7)


def test_moving_data_converts_nothing(tmp_path):
    nodes = [
        node("Gather", "table i", "a"),
        node("Transpose", "x", "b"),
        node("Concat", "a b", "c", axis=0),
        node("Pad", "c pads"),
    ]
    inputs = {"x": codes(dtypes.FLOAT16, 50, 3), "i": ints(3, -1)}
    constants = {"table": codes(dtypes.FLOAT16, 100, 50), "pads": ints(0, 1, 1, 0)}
    got, want, compiled = run(nodes, inputs, constants)
    assert got.tobytes() == want.tobytes()
    compiled.save(tmp_path)
    assert "cast_" not in (tmp_path / "model_kernels.h").read_text()
    assert compiled.weight_bytes < 1.1 * constants["table"].nbytes


@pytest.mark.parametrize("dtype", PACKED, ids=str)
def test_packing_is_that_of_onnx(dtype):
    for count in range(9):
        array = codes(dtype, count)
        content = encoding.encode(array, dtype)
        assert content.tobytes() == onnx.numpy_helper.from_array(array).raw_data
        assert encoding.decode(content, dtype, [count]).tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [dtypes.INT4, dtypes.UINT2, dtypes.FLOAT4E2M1], ids=str)
def test_packed_ports_of_varying_size(dtype):
    given = {"x": codes(dtype, 5, 3)}
    options = {"shapes": {"x": ["n", 3]}, "dims": {"n": (0, 7)}}
    _, _, compiled = run([node("Transpose", "x")], given, **options)
    for rows in range(8):
        x = codes(dtype, rows, 3)
        assert compiled(x).tobytes() == x.T.tobytes()


def test_narrow_ports_under_sanitizers(tmp_path):
    inputs = {dtype.name: codes(dtype, 3, 3) for dtype in [*PACKED, dtypes.FLOAT8E5M2FNUZ]}
    nodes = [node("Cast", name, f"half{name}", to=10) for name in inputs]
    nodes += [node("CastLike", f"half{name} {name}", f"same{name}") for name in inputs]
    model = model_of(nodes, inputs, outputs=" ".join(x.output[0] for x in nodes), opset=28)
    compiled, want = tk.compile(model), tk.evaluate(model, inputs)
    want["halfint4"] += np.float16(0.25)
    run_testbench(compiled, inputs, want, tmp_path / "near", {"halfint4": 0.25})
    with pytest.raises(subprocess.CalledProcessError):
        run_testbench(compiled, inputs, want, tmp_path / "far", {"halfint4": 0.2}, ["-O0"])


def test_an_output_follows_the_first_input_when_its_own_is_left_out():
    inputs = {name: floats(1, 3, 4).astype(np.float16) for name in "qkv"}
    heads = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    model = model_of([node("LinearAttention", "q k v", "y state", **heads)], inputs, opset=29)
    assert [x.dtype for x in tk.compile(model).run(inputs).values()] == [np.float16] * 2


def test_strings_move_and_compare():
    words = np.array(["", "a", "naïve", "a\0b", '"*/\\$name', "x" * 64], object)
    nodes = [
        node("Gather", "words i", "a"),
        node("Equal", "a x", "same"),
        node("Where", "same other a", "b"),
        node("Concat", "b x", axis=0),
    ]
    inputs = {"x": words[[0, 2, 2, 5, 1, 1]], "i": ints(0, 1, 2, 5, 3, 4)}
    got, want, _ = run(nodes, inputs, {"words": words, "other": np.array("é'?$name", object)})
    assert got.tolist() == want.tolist()


def test_the_capacity_of_strings_is_stated_and_kept(tmp_path):
    given = {"x": np.array(["12345678"], object)}
    _, _, compiled = run([node("Identity", "x")], given, max_string=8)
    compiled.save(tmp_path)
    assert "#define MODEL_STRING_BYTES 8" in (tmp_path / "model.h").read_text()
    with pytest.raises(tk.InputError, match="--max-string 9"):
        tk.load(tmp_path)(["123456789"])
    with pytest.raises(tk.InputError, match="strings"):
        compiled([1])
    with pytest.raises(tk.ModelError, match="--max-string 9"):
        run([node("Equal", "x c")], given, {"c": np.array("123456789", object)}, max_string=8)
    arena, text, result = (ctypes.create_string_buffer(n) for n in (compiled.arena_bytes, 12, 12))
    text[0] = 9
    assert compiled.code.symbols["model_run"](arena, text, result) == te.Status.CAPACITY
