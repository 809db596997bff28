"""The code for each target is right, and fits that target's tools."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import assembly
import tensorkiln as tk
from elsewhere import GUESTS, require, runnable
from harness import assert_same, floats, ints, model_of, node, onnx_runtime
from tensorkiln.codegen import targets

OTHERS = [*GUESTS, "x86-64-v4"]
IMAGE = {"x": floats(1, 16, 13, 14)}
NETWORK = model_of(
    [
        node("Conv", "x dense bias", "a", pads=[1, 1, 1, 1]),
        node("Relu", "a", "b"),
        node("Conv", "b depthwise", "c", group=20),
        node("Conv", "c pointwise", "d"),
        node("MaxPool", "d", "e", kernel_shape=[2, 2], strides=[2, 2]),
        node("MatMul", "e matrix", "f"),
        node("Softmax", "f"),
    ],
    IMAGE,
    {
        "dense": floats(20, 16, 3, 3) / 12,
        "bias": floats(20),
        "depthwise": floats(20, 1, 3, 3) / 3,
        "pointwise": floats(35, 20, 1, 1) / 4,
        "matrix": floats(6, 19) / 2,
    },
)


@pytest.mark.parametrize("target", OTHERS)
def test_a_float_network(target, tmp_path):
    model = runnable(tk.compile(NETWORK, target=target), tmp_path)
    assert_same(model.run(IMAGE), onnx_runtime(NETWORK, IMAGE))


@pytest.mark.parametrize(
    "target",
    [
        "aarch64",
        "wasm32",
        "cortex-m55",
        "x86-64-v4",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("armv7-neon", "rv64gcv")),
    ],
)
def test_each_instruction_at_special_values(target, tmp_path):
    values = np.float32([np.nan, np.inf, -np.inf, 0, 0.5, -1.5, 2.5, -3.75])
    a, b = np.repeat(values, 8), np.tile(values, 8)
    with np.errstate(all="ignore"):
        want = {
            "Max": np.maximum(a, b),
            "Min": np.minimum(a, b),
            "Relu": np.maximum(a, 0),
            "Floor": np.floor(a),
            "Ceil": np.ceil(a),
            "Round": np.rint(a),
            "Sqrt": np.sqrt(a),
            "Tanh": np.tanh(a),
        }
    nodes = [node(op, "a b" if op in ("Max", "Min") else "a", op) for op in want]
    for op, holds in {"Less": a < b, "LessOrEqual": a <= b, "Equal": a == b}.items():
        nodes += [node(op, "a b", f"is{op}"), node("Where", f"is{op} one two", op)]
        want[op] = np.where(holds, np.float32(1), np.float32(2))
    constants = {"one": np.float32(1), "two": np.float32(2)}
    graph = model_of(nodes, {"a": a, "b": b}, constants, " ".join(want))
    assert_same(runnable(tk.compile(graph, target=target), tmp_path).run({"a": a, "b": b}), want)


@pytest.mark.parametrize("target", ["aarch64", "cortex-m4", "cortex-m55"])
def test_sums_stay_in_registers(target):
    platform = require(target)
    if platform is None:
        pytest.skip("this reads the cross compiler's assembly")
    loops = list(assembly.inner_loops(tk.compile(NETWORK, target=target), platform.toolchain))
    assert len(loops) >= 3
    assert not [(loop.function, loop.spills) for loop in loops if loop.spills]
    if target == "aarch64":
        assert any(len(re.findall(r"fmla.*\.s\[3\]", "\n".join(x.lines))) >= 16 for x in loops)


def test_avx512_compiles_to_its_own_instructions(tmp_path):
    require("x86-64")
    model = tk.compile(NETWORK, target="x86-64-v4", name="net")
    command = ["cc", "-O2", "-Wall", "-Werror", *model.manifest.cflags, "-S", "-o-"]
    sources = (file for file in model.manifest.sources if "weights" not in file)
    listing = "".join(
        subprocess.check_output([*command, x], cwd=model.folder, text=True) for x in sources
    )
    assert re.search(r"vfmadd\w+ps.*%zmm2\d", listing) and re.search(r"vmaxps.*%zmm", listing)


@pytest.mark.parametrize(
    ("triple", "symbol", "section"),
    [
        ("arm64-apple-macos11", "_net_weights", "__TEXT,__const"),
        ("arm64-apple-ios14", "_net_weights", "__TEXT,__const"),
        ("aarch64-linux-android24", "net_weights", ".rodata.net_weights"),
    ],
)
def test_fit_for_apples_and_androids_compilers(triple, symbol, section, tmp_path):
    """Their C libraries are not at hand, so the headers that the code names are stand-ins."""
    if not shutil.which("clang") or not shutil.which("llvm-objdump"):
        pytest.skip("clang or llvm-objdump is not installed")
    (tmp_path / "math.h").write_text("#define INFINITY __builtin_inff()\n")
    (tmp_path / "string.h").write_text("#define memcpy __builtin_memcpy\n")
    (tmp_path / "sys").mkdir()
    (tmp_path / "sys/auxv.h").write_text("#define AT_HWCAP 16\nunsigned long getauxval(int);\n")
    model = tk.compile(NETWORK, target="aarch64-dotprod", name="net", weights="incbin")
    model.save(tmp_path)
    flags = [f"--target={triple}", "-ffreestanding", "-fPIC", "-I.", "-Wall", "-Wextra", "-Werror"]
    command = ["clang", *flags, "-O1", *model.manifest.cflags, "-c", *model.manifest.sources]
    subprocess.run(command, cwd=tmp_path, check=True)
    wanted, defined = (
        subprocess.check_output(["llvm-objdump", "-t", file], cwd=tmp_path, text=True)
        for file in ("net.o", "net_weights.o")
    )
    assert re.search(rf"\*UND\*.* {symbol}$", wanted, re.MULTILINE)
    assert re.search(rf"{section}.* {symbol}$", defined, re.MULTILINE)
    assert (tmp_path / "net.weights").read_bytes() in (tmp_path / "net_weights.o").read_bytes()


def test_native_is_the_most_capable_target_that_runs(monkeypatch):
    require("x86-64")
    features = targets.TARGETS["x86-64-v4"].features
    without = features - {"AVX512VNNI"}
    for present, name in [
        (features | {"AVX_VNNI"}, "x86-64-v4"),
        (without | {"AVX_VNNI"}, "x86-64-v3-vnni"),
        (without, "x86-64-v3"),
    ]:
        monkeypatch.setattr(targets.table, "_host_features", present.copy)
        assert targets.resolve("native").name == name


def test_a_list_of_targets_is_sorted_and_of_one_family():
    listed = targets.variants("x86-64, x86-64-v4,x86-64")
    assert [target.name for target in listed] == ["x86-64-v4", "x86-64"]
    for names in ("x86-64,aarch64", "cortex-m4,cortex-m7", "portable,x86-64"):
        with pytest.raises(tk.ModelError, match="cannot pick among"):
            targets.variants(names)


WIDE = [2**32, 2**32 + 1, -(2**32), 2**31, 2**63 - 1, -(2**63)]


class TestIndicesOf32Bits:
    """No 64-bit value is mistaken for its lower half."""

    def agree(self, nodes, inputs, trials, constants=None, shapes=None, **options):
        require("cortex-m4")
        graph = model_of(nodes, inputs, constants, shapes=shapes)
        here, there = (tk.compile(graph, target=x, **options) for x in ("portable", "cortex-m4"))
        for trial in trials:
            try:
                want = here.run(inputs | trial)
            except tk.InputError:
                with pytest.raises(tk.InputError):
                    there.run(inputs | trial)
            else:
                assert_same(there.run(inputs | trial), want)

    @pytest.mark.parametrize(
        ("op", "operands", "attributes"),
        [
            ("Gather", "x n", {}),
            ("GatherElements", "x n", {}),
            ("ScatterElements", "x n one", {}),
            ("Slice", "x zero n", {}),
            ("Slice", "x n five", {}),
            ("Slice", "x zero five zero n", {}),
            ("OneHot", "n five pair", {}),
            ("Tile", "x n", {}),
            ("Expand", "one n", {}),
            ("Reshape", "x n", {}),
            ("TopK", "x n", {}),
            ("Trilu", "square n", {}),
            ("Range", "zero n n", {}),
        ],
    )
    def test_a_wide_operand(self, op, operands, attributes):
        inputs = {"x": floats(5), "n": ints(1)}
        constants = {"zero": ints(0), "five": ints(5), "one": floats(1), "pair": floats(2)}
        nodes = [node(op, operands, "y i" if op == "TopK" else "y", **attributes)]
        trials = [{"n": ints(value + step)} for value in WIDE for step in (0, 5 * (value < 2**62))]
        self.agree(nodes, inputs, trials, constants | {"square": floats(3, 3)}, max_size=16)

    def test_memory_that_they_cannot_reach_is_refused(self):
        graph = model_of([node("Neg", "x")], {"x": floats(1)}, shapes={"x": ["n"]})
        with pytest.raises(tk.ModelError, match="32-bit indices of wasm32"):
            tk.compile(graph, target="wasm32", dims={"n": (1, 1 << 28)})

    def test_wide_pads(self):
        trials = [{"n": ints(value, 0)} for value in WIDE] + [{"n": ints(2**32, -(2**32))}]
        self.agree([node("Pad", "x n")], {"x": floats(5), "n": ints(0, 0)}, trials, max_size=16)

    @pytest.mark.parametrize("mode", ["nearest", "linear"])
    def test_a_position_whose_product_is_wide(self, mode):
        nodes = [node("Resize", "x _ _ sizes", mode=mode)]
        self.agree(nodes, {"x": floats(70_001)}, [{}], {"sizes": ints(50_000)})

    def test_a_varying_size_times_a_wide_ratio(self):
        nodes = [node("Resize", "x _ scales", mode="nearest")]
        constants, options = {"scales": np.float32([0.7])}, {"dims": {"n": (2, 9000)}}
        self.agree(nodes, {"x": floats(8999)}, [{}], constants, {"x": ["n"]}, **options)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_an_integer_model_takes_no_floats_and_almost_no_c_library(target):
    toolchain = require(target).toolchain
    nodes = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1]),
        node("Sigmoid", "a", "b"),
        node("Add", "a b", "c"),
        node("GlobalAveragePool", "c", "d"),
        node("Flatten", "d", "e"),
        node("MatMul", "e matrix", "f"),
        node("Softmax", "f"),
    ]
    graph = model_of(nodes, IMAGE, {"w": floats(8, 16, 3, 3), "matrix": floats(8, 5)})
    quantized = tk.quantize(graph, [IMAGE], integer_inputs=True, integer_outputs=True)
    model = tk.compile(quantized, target=target, name="net")
    objects = model.code.platform.objects(model.folder, model.manifest)
    table = subprocess.check_output(["arm-none-eabi-nm", "--undefined-only", *objects], text=True)
    assert set(re.findall(r" U (\S+)", table)) <= {"memcpy", "memset", "net_weights"}
    listing = "".join(map(toolchain.disassemble, objects))
    # Helium's integers live in the FPU's registers.
    assert not re.findall(r"\tv\w+\S*" + r"\.f\d\d" * (target == "cortex-m55"), listing)
