"""Whole files: states, control flow, varying sizes, the commands, and what is refused."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from flatbuffers import flexbuffers

import tensorkiln as tk
from harness import assert_same, floats
from lite_files import (
    RELU,
    SAME,
    TANH,
    Op,
    T,
    blank,
    classifier,
    constant,
    file_of,
    i32,
    interpreter_of,
    invoke,
    weights,
)
from tensorkiln import te
from tensorkiln.importers import load_model, signature_keys
from tensorkiln.importers.states import recorded
from tensorkiln.importers.tflite import TRANSLATIONS, inner_tensors
from zoo import MODELS


def assert_same_over_calls(content, draw, steps=None):
    """LiteRT keeps its states between calls. Here they start as recorded, and are passed on."""
    interpreter, loaded = interpreter_of(content), load_model(content)
    own = recorded(loaded)
    source, *ports = loaded.graph.inputs
    states = {x.name: np.full(x.shape.numpy(), own[x.name].first) for x in ports}
    assert states
    loaded.metadata_props.clear()
    model = tk.compile(ir.to_proto(loaded))
    for call in range(5):
        (want,) = invoke(interpreter, [draw(call)])
        got = model.run({source.name: draw(call), **states})
        states = {name: got[own[name].source] for name in states}
        result = next(iter(got.values()))
        if steps is None:
            assert_same({"y": result}, {"y": want})
        else:
            assert np.abs(result.astype(int) - want).max() <= steps


def test_svdf():
    inputs = [T(floats(2, 5)), weights(6, 5), weights(6, 4), weights(3), blank(2, 24, role="state")]
    fields = {"rank": 2, "fusedActivationFunction": RELU}
    content = file_of([Op("SVDF", inputs, [blank(2, 3)], "SVDF", fields)])
    assert_same_over_calls(content, lambda call: floats(2, 5, seed=call))


def test_svdf_in_integers():
    def steps(*shape, dtype=np.int8, seed=0):
        return (floats(*shape, seed=seed) * 40).clip(-127, 127).astype(dtype)

    inputs = [
        T(steps(1, 5), scale=0.02, zero_point=3),
        constant(steps(6, 5), scale=0.01),
        constant(steps(6, 4, dtype=np.int16), scale=0.01),
        constant(steps(3, dtype=np.int32), scale=0.001 * 0.01),
        blank(1, 24, dtype=np.int16, role="state", scale=0.001),
    ]
    result = blank(1, 3, dtype=np.int8, scale=0.02, zero_point=-128)
    fields = {"rank": 2, "fusedActivationFunction": RELU}
    content = file_of([Op("SVDF", inputs, [result], "SVDF", fields)])
    assert_same_over_calls(content, lambda call: steps(1, 5, seed=call), steps=1)


@pytest.mark.parametrize("fancy", [False, True])
def test_lstm(fancy):
    """The fancy one couples two gates, and has peepholes, layer norms and a projection."""
    width, shape = (3, (4, 2, 5)) if fancy else (6, (2, 4, 5))

    def by_gate(*sizes, seed):
        return [None if fancy and not n else weights(*sizes, seed=seed + n) for n in range(4)]

    inputs = [T(floats(*shape)), *by_gate(6, 5, seed=0), *by_gate(6, width, seed=0)]
    inputs += by_gate(6, seed=10)[:3] if fancy else [None] * 3
    inputs += by_gate(6, seed=20) + ([weights(3, 6), weights(3)] if fancy else [None] * 2)
    inputs += [blank(2, width, role="state"), blank(2, 6, role="state")]
    inputs += by_gate(6, seed=30) if fancy else []
    fields = {"fusedActivationFunction": TANH, "cellClip": 0.8, "projClip": 0.7, "timeMajor": fancy}
    result = blank(*shape[:2], width)
    kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    content = file_of([Op(kind, inputs, [result], options, fields)])
    assert_same_over_calls(content, lambda call: floats(*shape, seed=call))


def test_lstm_in_integers():
    def steps(*shape, dtype=np.int8, seed=0):
        return (floats(*shape, seed=seed) * 40).clip(-127, 127).astype(dtype)

    def by_gate(*shape, scale, dtype=np.int8):
        return [constant(steps(*shape, dtype=dtype, seed=n), scale=scale) for n in range(4)]

    hidden = {"dtype": np.int8, "scale": 1 / 128, "zero_point": -20}
    inputs = [T(steps(1, 4, 5), scale=0.02), *by_gate(6, 5, scale=0.01), *by_gate(6, 6, scale=0.01)]
    inputs += [None] * 3 + by_gate(6, scale=0.0002, dtype=np.int32) + [None] * 2
    inputs += [blank(1, 6, role="state", **hidden)]
    inputs += [blank(1, 6, role="state", dtype=np.int16, scale=2**-12), *[None] * 4]
    kind, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    fields = {"fusedActivationFunction": TANH, "cellClip": 10.0}
    layer = Op(kind, inputs, [blank(1, 4, 6, **hidden)], options, fields)
    layer.intermediates = [blank(0, **hidden) for _ in range(5)]
    assert_same_over_calls(file_of([layer]), lambda call: steps(1, 4, 5, seed=call), steps=1)


def test_a_resource_variable_is_a_state():
    def handle():
        tensor = blank(role="handle", kind="RESOURCE")
        return tensor, Op("VAR_HANDLE", [], [tensor], "VarHandle", {"sharedName": "total"})

    (here, opening), (there, reopening) = handle(), handle()
    x, old, new, y = T(floats(3)), blank(3), blank(3), blank(3)
    main = [
        Op("CALL_ONCE", [], [], "CallOnce", {"initSubgraphIndex": 1}),
        opening,
        Op("READ_VARIABLE", [here], [old]),
        Op("ADD", [old, x], [new], "Add"),
        Op("ASSIGN_VARIABLE", [here, new], []),
        Op("MUL", [old, new], [y], "Mul"),
    ]
    start = [reopening, Op("ASSIGN_VARIABLE", [there, constant([2, 2, 2], np.float32)], [])]
    content = file_of(main, start)
    assert_same_over_calls(content, lambda call: floats(3, seed=call))
    assert len(tk.compile(content, states={"total_next": "total"})._manifest.states) == 1


def test_signatures_share_a_variable():
    def opened():
        handle = blank(role="handle", kind="RESOURCE")
        return handle, Op("VAR_HANDLE", [], [handle], "VarHandle", {"sharedName": "total"})

    (a, open_a), (b, open_b), (c, open_c) = opened(), opened(), opened()
    once = Op("CALL_ONCE", [], [], "CallOnce", {"initSubgraphIndex": 2})
    x, y = T(floats(3), name="total"), blank(3, name="y")
    content = file_of(
        ([x], [once, open_a, Op("ASSIGN_VARIABLE", [a, x], [])], []),
        [open_b, Op("READ_VARIABLE", [b], [y])],
        [open_c, Op("ASSIGN_VARIABLE", [c, constant([2, 3, 4], np.float32)], [])],
        signatures=["write", "read"],
    )
    assert signature_keys(content) == ["write", "read"]
    for key, inputs in ("write", ["total", "total/state"]), ("read", ["total/state"]):
        model = load_model(content, key)
        assert [value.name for value in model.graph.inputs] == inputs
        assert recorded(model)["total/state"].first.tolist() == [2, 3, 4]


def test_a_loop_around_a_branch():
    def carried():
        return T(np.zeros(1, np.int32)), T(floats(4))

    def counted(kind, count, number, dtype):
        return Op(kind, [count, i32(number)], [blank(1, dtype=dtype)], "Add" * (kind == "ADD"))

    (n, x), (tested, unused), (count, value) = carried(), carried(), carried()
    results = [blank(1, dtype=np.int32), blank(4)]
    loop = Op("WHILE", [n, x], results, "While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2})
    test, early = counted("LESS", tested, 5, bool), counted("LESS", count, 2, bool)
    step, arms = (
        counted("ADD", count, 1, np.int32),
        {"thenSubgraphIndex": 3, "elseSubgraphIndex": 4},
    )
    branch = Op("IF", [*early.outputs, value], [blank(4)], "If", arms)
    content = file_of(
        [loop],
        ([tested, unused], [test], test.outputs),
        ([count, value], [early, branch, step], step.outputs + branch.outputs),
        [Op("EXP", [T(floats(4))], [blank(4)])],
        [Op("SQRT", [T(floats(4))], [blank(4)])],
    )
    wanted = invoke(interpreter_of(content), [n.array, x.array])
    assert_same(dict(enumerate(tk.compile(content)(n.array, x.array))), dict(enumerate(wanted)))


def test_varying_sizes():
    content = classifier(varying=(0, 1))
    model = tk.compile(content, dims={"batch": (1, 3), "image_1": (3, 12)})
    for image in floats(3, 12, 6, 3), floats(2, 7, 6, 3):
        (want,) = invoke(interpreter_of(content), [image])
        assert_same(model.run({"image": image}), {"scores": want})


def window(kind, options, *constants, **fields):
    fields = {"padding": SAME, "strideH": 3, "strideW": 2, **fields}
    return Op(kind, [T(floats(1, 6, 6, 2)), *constants], [blank(1, 2, 3, 2)], options, fields)


def tiled_and_joined():
    tiles, blocks = blank(4, 4, 3, 2), i32(2, 2)
    margins = constant([[1, 1], [0, 0]], np.int32)
    return [
        Op("SPACE_TO_BATCH_ND", [T(floats(1, 6, 6, 2)), blocks, margins], [tiles]),
        Op("BATCH_TO_SPACE_ND", [tiles, blocks, margins], [blank(1, 6, 6, 2)]),
    ]


def split_with_a_rest():
    inputs, parts = (
        [T(floats(1, 6, 6, 2)), i32(-1, 2), i32(1)],
        [blank(1, 4, 6, 2), blank(1, 2, 6, 2)],
    )
    return [Op("SPLIT_V", inputs, parts, "SplitV", {"numSplits": 2})]


@pytest.mark.parametrize(
    "operators",
    [
        [window("CONV_2D", "Conv2D", weights(2, 2, 3, 2), weights(2))],
        [window("CONV_2D", "Conv2D", weights(2, 3, 2, 2), weights(2), dilationHFactor=2)],
        [window("AVERAGE_POOL_2D", "Pool2D", filterHeight=2, filterWidth=3)],
        tiled_and_joined(),
        split_with_a_rest(),
    ],
    ids=lambda operators: operators[0].kind,
)
def test_other_sizes_than_those_in_the_file(operators):
    content = file_of(operators)
    model = tk.compile(content, shapes={"t0": (1, (4, 10), 8, 2)})
    for height in (4, 8, 10):
        image = floats(1, height, 8, 2)
        got = model.run({"t0": image})
        assert_same(got, dict(zip(got, invoke(interpreter_of(content), [image]), strict=True)))


def test_unpacking_leaves_no_rows_out():
    unpack = Op("UNPACK", [T(floats(2, 3))], [blank(3), blank(3)], "Unpack", {"num": 2})
    with pytest.raises(tk.ModelError, match="sum of the parts"):
        tk.compile(file_of([unpack]), shapes={"t0": (3, 3)})


def test_unpacked_sizes_stay_known():
    x = T(floats(2, 3), varying=(0,))
    shape, rows, columns, swapped = (blank(*n, dtype=np.int32) for n in ([2], [], [], [2]))
    operators = [
        Op("SHAPE", [x], [shape]),
        Op("UNPACK", [shape], [rows, columns], "Unpack", {"num": 2}),
        Op("PACK", [columns, rows], [swapped], "Pack", {"valuesCount": 2}),
        Op("RESHAPE", [x, swapped], [blank(3, 2, varying=(1,))]),
    ]
    model = tk.compile(file_of(operators), dims={"batch": (1, 5)})
    assert [dim.name for dim in model.manifest.dims] == ["batch"]
    np.testing.assert_array_equal(model(floats(4, 3)), floats(4, 3).reshape(3, 4))


def test_open_leading_sizes_may_differ():
    a, b = (T(floats(1, 3), name=name, varying=(0,)) for name in "ab")
    content = file_of([Op("CONCATENATION", [a, b], [blank(2, 3, varying=(0,))], "Concatenation")])
    model = tk.compile(content, shapes={"a": (2, 3), "b": ((1, 5), 3)})
    parts = floats(2, 3), floats(4, 3)
    np.testing.assert_array_equal(model(*parts), np.concatenate(parts))


def test_inner_tensors_keep_their_names_and_can_be_found():
    x, a, b, y = T(floats(1, 4, 4, 4)), blank(1, 4, 4, 4), blank(4, 16, name="rows"), blank(4, 16)
    convolution = Op("CONV_2D", [x, weights(4, 1, 1, 4), weights(4)], [a], "Conv2D")
    convolution.fields = {"strideH": 1, "strideW": 1}
    content = file_of([convolution, Op("RESHAPE", [a, i32(4, 16)], [b]), Op("ABS", [b], [y])])
    inner, model = inner_tensors(content, "the model"), load_model(content)
    assert [each.value for each in inner[:2]] == ["t3/channels_first", "rows"]
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[each.value] for each in inner)
    got = tk.evaluate(ir.to_proto(model), {"t0": x.array})
    interpreter = interpreter_of(content, experimental_preserve_all_tensors=True)
    invoke(interpreter, [x.array])
    for number, value, order in inner:
        assert_same({value: got[value]}, {value: interpreter.get_tensor(number).transpose(order)})


def test_the_commands(tensorkiln):
    Path("net.tflite").write_bytes(classifier())
    tensorkiln("compile net.tflite -o out --testbench")
    assert json.loads(Path("out/net.json").read_text())["inputs"][0]["name"] == "image"
    assert "against onnxruntime" in tensorkiln("verify net.tflite --per-node").out
    assert "against litert" in tensorkiln("verify net.tflite --against litert").out
    assert "litert" in tensorkiln("bench net.tflite --against litert --seconds 0.01").out
    tensorkiln("optimize net.tflite -o net.onnx")
    assert "only TensorFlow Lite" in tensorkiln("verify net.onnx --against litert", status=3).err


def test_names_need_be_neither_distinct_nor_there():
    x, between, y = T(floats(3), name="a"), blank(3, name=""), blank(3, name="a")
    content = file_of(([x], [Op("ABS", [x], [between]), Op("NEG", [between], [y])], [y, x]))
    assert_same(tk.compile(content).run({"a": x.array}), {"a_2": -abs(x.array), "a_3": x.array})


def test_all_unsupported_operators_are_named():
    between, last = blank(3), blank(3)
    operators = [Op("MATRIX_DIAG", [T(floats(3))], [between]), Op("AudioMagic", [between], [last])]
    with pytest.raises(tk.UnsupportedError, match=r"(?s)tflite\.AudioMagic.*tflite\.MATRIX_DIAG"):
        tk.compile(file_of(operators))


def test_a_plugin_defines_a_custom_operator(own_operators):
    @tk.operator("tflite", "Gain")
    def gain(x, *, factor: float):
        return te.compute(x.shape, lambda i: x[i] * factor)

    options = bytes(flexbuffers.Dumps({"factor": 2.5}))
    content = file_of([Op("Gain", [T(floats(3))], [blank(3)], custom=options)])
    np.testing.assert_allclose(tk.compile(content)(floats(3)), floats(3) * 2.5)


@pytest.mark.parametrize(
    ("operator", "error", "message"),
    [
        (
            Op("MEAN", [T(floats(3)), T(np.zeros(1, np.int32))], [blank()]),
            "Unsupported",
            "constant",
        ),
        (
            Op("ABS", [blank(3, role="input", kind="COMPLEX64")], [blank(3)]),
            "Unsupported",
            "COMPLEX",
        ),
        (Op("ABS", [T(floats(3))], [blank(3, dtype=np.int32)]), "Unsupported", "of type INT32"),
        (Op("CONV_2D", [T(floats(3))], [blank(3)]), "Model", "CONV_2D 't1' has tensors"),
        (Op("ethos-u", [T(floats(3))], [blank(3)]), "Unsupported", "for an NPU .Arm's Ethos-U"),
        (Op("ABS", [blank(3)], [blank(3)]), "Model", "nothing computes 't0'"),
        (Op("WHILE", [T(floats(3))], [blank(3)], "While"), "Model", "cannot call the subgraph 0"),
    ],
)
def test_refusals_say_why(operator, error, message):
    with pytest.raises(getattr(tk, f"{error}Error"), match=message):
        tk.compile(file_of([operator]))


def test_the_schema_package_is_an_extra(monkeypatch):
    content = classifier()
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(tk.UnsupportedError, match="pip install tflite"):
        tk.compile(content)


def test_truncated_files_are_refused():
    content = classifier()
    for length in range(8, len(content) - 8, 37):
        with pytest.raises(tk.ModelError, match="truncated or damaged"):
            tk.compile(content[:length])


def test_damage_never_ends_in_a_traceback():
    content, random, refused = classifier(), np.random.default_rng(0), 0
    for _ in range(80):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(8, len(content), 3)] = random.integers(0, 256, 3)
        try:
            tk.compile(damaged.tobytes(), target="portable")
        except tk.Error:
            refused += 1
    assert refused > 25


@pytest.mark.parametrize("name", ["kws", "vww", "resnet8", "ad"])
def test_real_models_mean_what_their_onnx_twins_do(name):
    path = MODELS / f"{name}_int8.tflite"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    (port,) = interpreter_of(path.read_bytes()).get_input_details()
    inputs = {port["name"]: np.random.default_rng(0).integers(-128, 128, port["shape"], np.int8)}
    (got,), (want,) = (
        tk.evaluate(x, inputs).values() for x in (tk.optimize(path), path.with_suffix(".onnx"))
    )
    assert np.abs(got.astype(int) - want).max() <= 1


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text()
    assert [kind for kind in TRANSLATIONS if f"`{kind}`" not in page] == []
