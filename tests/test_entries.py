"""Several entry points in one build: shared weights, shared states, and the tools on each."""

import copy
import json
import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from elsewhere import require
from harness import SANITIZERS, floats, model_of, node, onnx_runtime, program_with
from tensorkiln.importers import states

W = {"w": floats(32, 32)}
# The encoder only fills the memory. The decoder only reads that, and has a cache of its own.
ENCODER = model_of(
    [node("MatMul", "x w", "new.memory"), node("ReduceSum", "x", "total")],
    {"x": floats(3, 32)},
    W,
    "new.memory total",
    shapes={"x": ("frames", 32)},
)
DECODER = model_of(
    [
        node("MatMul", "x w", "query"),
        node("Concat", "old.cache query", "new.cache", axis=0),
        node("Concat", "old.memory new.cache", "keys", axis=0),
        node("Gemm", "query keys", "y", transB=1),
    ],
    dict.fromkeys(["x", "old.memory", "old.cache"], floats(1, 32)),
    W,
    "y new.cache",
    shapes={"old.memory": ("heard", 32), "old.cache": ("past", 32)},
)
PAIR = {"encode": ENCODER, "decode": DECODER}
SIZES = {"frames": (1, 6), "heard": (0, 6), "past": (0, 3)}
OPTIONS = {"name": "net", "dims": SIZES, "states": {"new.*": "old.*"}}
FLAGS = "--dim frames=1..6 --dim heard=0..6 --dim past=0..3 --state new.*=old.*"


def converse(model, frames=4, steps=3):
    sound, cache = floats(frames, 32), floats(0, 32)
    memory = onnx_runtime(ENCODER, {"x": sound})["new.memory"]
    assert model["encode"](sound) == pytest.approx(sound.sum(), abs=1e-4)
    for step in range(steps):
        x = floats(1, 32, seed=step)
        want = onnx_runtime(DECODER, {"x": x, "old.memory": memory, "old.cache": cache})
        np.testing.assert_allclose(model["decode"](x), want["y"], atol=1e-3)
        cache = want["new.cache"]


def counter(name="count", shape=(2,), first=1.0, step="Add", dtype=np.float32):
    """A model with a state of its own."""
    zeros = np.zeros([1 if isinstance(size, str) else size for size in shape], dtype)
    nodes = [node(step, f"{name} x", "next"), node("Neg", "next")]
    shapes = dict.fromkeys([name, "x"], shape)
    model = model_of(nodes, {"x": zeros, name: zeros}, None, "y next", shapes=shapes)
    own = states.as_metadata({name: states.OwnState("next", np.array(first, dtype))})
    onnx.helper.set_model_props(model, own)
    return model


def test_an_encoder_fills_what_its_decoder_reads():
    model = tk.compile(PAIR, **OPTIONS)
    assert model.entries == ["encode", "decode"]
    converse(model)
    with pytest.raises(tk.InputError, match="cache may be full: past is 3 of at most 3"):
        model["decode"](floats(1, 32))
    assert model.state["old.cache"].shape == (3, 32)
    model.reset()
    converse(model, frames=2)


def test_equal_weights_are_stored_once():
    assert tk.compile(PAIR, **OPTIONS).weight_bytes < 1.1 * W["w"].nbytes


def test_an_entry_resets_only_its_own_states_and_a_copy_keeps_all():
    model = tk.compile(PAIR, **OPTIONS)
    converse(model, steps=1)
    twin = copy.deepcopy(model)
    model["encode"].reset()
    assert [len(x) for x in model.state.values()] == [0, 1]
    assert model["decode"](floats(1, 32)).shape == (1, 2)
    assert twin["decode"](floats(1, 32)).shape == (1, 6)


def test_a_saved_build_loads(tmp_path):
    tk.compile(PAIR, **OPTIONS).save(tmp_path)
    converse(tk.load(tmp_path))


def test_entries_run_in_an_emulator():
    require("cortex-m4")
    converse(tk.compile(PAIR, **OPTIONS, target="cortex-m4"))


def test_c_calls_each_entry_on_one_arena_and_one_state(tmp_path):
    body = """
        static net_state state;
        static float x[NET_ENCODE_X_CAPACITY], total[1], y[NET_DECODE_Y_CAPACITY];
        net_encode_dims heard = {.frames = 5};
        net_decode_dims said;
        assert(net_decode_run(arena, &said, &state, x, y) == 0 && said.heard == 0);
        assert(net_encode_run(arena, &heard, &state, x, total) == 0);
        assert(net_decode_run(arena, &said, &state, x, y) == 0);
        assert(said.heard == 5 && said.past == 2);
        assert(net_decode_run(arena, &said, &state, x, y) == 0);
        assert(net_decode_run(arena, &said, &state, x, y) == NET_ERROR_CAPACITY);
    """
    model = tk.compile(PAIR, **OPTIONS)
    program = program_with(model, body, tmp_path, flags=SANITIZERS, linking=SANITIZERS)
    subprocess.run([program], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_the_first_entry_to_run_starts_the_states_of_all():
    entries = {
        "add": counter(),
        "scale": counter(step="Mul"),
        "other": counter("rows", ("n", 2), 7),
    }
    model = tk.compile(entries, dims={"n": (1, 4)})
    two = np.full(2, 2, np.float32)
    assert [model[name](two)[0] for name in ("add", "scale", "add")] == [-3, -6, -8]
    # Its size is still open.
    assert model["other"](np.ones((3, 2), np.float32)).tolist() == [[-8, -8]] * 3
    with pytest.raises(tk.InputError, match="3 in the model's state"):
        model["other"](np.ones((2, 2), np.float32))


def test_a_pair_named_in_full_is_one_buffer_for_all():
    model = tk.compile(PAIR, dims=SIZES, states={"new.memory": "old.memory", "new.c*": "old.c*"})
    converse(model)


def test_half_precision_keeps_a_state_whole_if_any_entry_needs_it_so():
    total = model_of(
        [node("ReduceSum", "old.memory")],
        {"old.memory": floats(1, 32)},
        shapes={"old.memory": ("heard", 32)},
    )
    options = OPTIONS | {"dims": {"frames": (1, 6), "heard": (0, 256)}, "precision": "half"}
    model = tk.compile({"encode": ENCODER, "total": total}, **options)
    assert [port.dtype for port in model.manifest.states] == ["float32"]


def test_an_option_may_be_for_one_entry():
    layer = model_of([node("MatMul", "x w")], {"x": floats(1, 32)}, W, shapes={"x": ("n", 32)})
    model = tk.compile({"many": layer, "one": layer}, dims={"n": (1, 8), "one:n": 1})
    assert [x.inputs[0].shape for x in model.manifest.entries] == [["n", 32], [1, 32]]


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ({}, {}, "empty"),
        ({"a-b": ENCODER}, {}, "cannot name an entry"),
        ({"go": ENCODER, "GO": ENCODER}, {}, "same name in C"),
        ({"pool": counter()}, {"threads": 2}, "belongs to the threads"),
        (PAIR, {"dims": {"frame": 3}}, "no dimension 'frame'"),
        (PAIR, {"dims": SIZES, "states": {"present.*": "old.*"}}, "matches no output"),
        (PAIR, {"dims": SIZES, "states": {"total*": "old.memory*"}}, "entry encode: .* has shape"),
        ({"a": counter(), "b": counter(shape=(3,))}, {}, r"a and b share .*\[2\] and .*\[3\]"),
        ({"a": counter(), "b": counter(dtype=np.float64)}, {}, "float32.* and float64"),
        ({"a": counter(), "b": counter(first=2.0)}, {}, "first value"),
        ({"a": counter(), "b": b"junk"}, {}, "the entry b: "),
    ],
)
def test_bad_input_is_refused(entries, options, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(entries, **options)


def test_two_caches_cannot_share_a_length():
    def cache(name):
        nodes = [node("Concat", f"old.{name} x", f"new.{name}", axis=0), node("Neg", "x")]
        inputs = dict.fromkeys(["x", f"old.{name}"], floats(1))
        return model_of(nodes, inputs, None, f"y new.{name}", shapes={f"old.{name}": ["past"]})

    with pytest.raises(tk.ModelError, match=r"changes past, which is also a size of 'old.b'"):
        tk.compile({x: cache(x) for x in "ab"}, dims={"past": (0, 4)}, states={"new.*": "old.*"})


def test_the_whole_is_not_called():
    model = tk.compile(PAIR, **OPTIONS)
    for wrong in (model, lambda: model.run({}), lambda: model["think"]):
        with pytest.raises(tk.InputError, match=r"encode'?, '?decode"):
            wrong()


@pytest.mark.parametrize(
    ("past", "present", "option"),
    [
        ("past_key_values.{}.{}", "present.{}.{}", "--state 'present.*=past_key_values.*' ("),
        ("past_{1}_{0}", "present_{1}_{0}", "--state 'present_*=past_*' ("),
        ("{1}_cache{0}", "{1}_cache{0}_out", "--state '*_out=*' ("),
    ],
)
def test_unbound_sizes_of_a_cache_suggest_its_pattern(past, present, option):
    names = [(past.format(n, x), present.format(n, x)) for n in range(2) for x in ("key", "value")]
    nodes = [node("Concat", f"{old} x", new, axis=1) for old, new in names]
    inputs = dict.fromkeys(["x", *dict(names)], floats(1, 1))
    shapes = dict.fromkeys(dict(names), (1, "past"))
    model = model_of(nodes, inputs, None, " ".join(new for _, new in names), shapes=shapes)
    with pytest.raises(tk.ModelError) as refusal:
        tk.compile(model)
    assert f"cache: {option}" in str(refusal.value)


def test_verify_covers_each_entry():
    verdict = tk.verify(PAIR, **OPTIONS)
    assert verdict and {trial.entry for trial in verdict.trials} == {"encode", "decode"}


@pytest.mark.slow
def test_the_commands_take_entries(tensorkiln, tmp_path):
    for name, model in PAIR.items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "in.npz", x=floats(2, 32))
    models = f"encode=encode.onnx decode=decode.onnx {FLAGS}"

    def result(command):
        return json.loads(tensorkiln(f"{command} --json").out)

    built = result(f"compile {models} -o out --name net")
    assert [entry["name"] for entry in built["entries"]] == list(PAIR)
    for source in (models, "out"):
        outputs = result(f"run {source} --entry encode --inputs in.npz")["outputs"]
        assert outputs[1]["shape"] == [2, 32]
    assert {x["entry"] for x in result(f"verify {models} --entry decode")["trials"]} == {"decode"}
    timed = result(f"bench {models} --seconds 0 --per-kernel")
    assert timed["passed"] and list(timed["entries"]) == list(PAIR)
    seen = result(f"inspect {models} --html report.html")
    assert seen["weight_bytes"] == built["weight_bytes"] and list(seen["entries"]) == list(PAIR)
    assert (tmp_path / "report.decode.html").exists()


@pytest.mark.slow
def test_modules_share_a_buffer_that_only_one_of_them_changes():
    torch = pytest.importorskip("torch")

    class Memory(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", torch.ones(3))

    class Write(Memory):
        def forward(self, x):
            self.kept.add_(x)

    class Read(Memory):
        def forward(self, x):
            return x * self.kept.exp()

    entries, x = {"write": Write(), "read": Read()}, floats(3)
    args = dict.fromkeys(entries, (torch.zeros(3),))
    model = tk.compile(entries, args=args)
    assert model["write"](x) == ()
    np.testing.assert_allclose(model["read"](x), x * np.exp(1 + x), rtol=1e-5)
    assert tk.verify(entries, args=args)


def test_signatures_are_entries():
    pytest.importorskip("ai_edge_litert")
    from lite_files import Op, T, blank, file_of

    graphs = ([Op(kind, [T(floats(4))], [blank(4)])] for kind in ("EXP", "NEG"))
    content = file_of(*graphs, signatures=["serving_default", "turn over"])
    model = tk.compile(content)
    assert model.entries == ["serving_default", "turn_over"]
    np.testing.assert_array_equal(model["turn_over"](floats(4)), -floats(4))
    assert tk.verify(content, against="litert")
