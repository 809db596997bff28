"""What a C programmer may count on in a compiled folder."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import assert_same, floats, ints, model_of, node, onnx_runtime, run_testbench
from tensorkiln.codegen.emit.testbench import add_testbench
from tensorkiln.codegen.emit.text import comment, identifiers

STRICT = ["-Wall", "-Wextra", "-Werror"]
INPUTS = {"image": floats(2, 3, 6, 5), "picks": ints(3, -1, 0)}
NETWORK = model_of(
    [
        node("Conv", "image w b", "convolved", pads=[1, 1, 1, 1]),
        node("Tanh", "convolved", "activated"),
        node("MaxPool", "activated", "pooled", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", "pooled", "features"),
        node("MatMul", "features dense", "logits"),
        node("Softmax", "logits", "scores"),
        node("Gather", "scores picks", "picked", axis=1),
    ],
    INPUTS,
    {"w": floats(9, 3, 3, 3) / 5, "b": floats(9), "dense": floats(54, 19) / 5},
    outputs="scores picked",
    shapes={"image": ["batch", 3, 6, 5]},
)


def network(**options):
    return tk.compile(NETWORK, **{"name": "net", "dims": {"batch": (1, 2)}} | options)


def run(folder, *command):
    if shutil.which(command[0]) is None and "/" not in command[0]:
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_testbench(folder, **options):
    """Save the network, and give the flags and sources that make its testbench."""
    model, want = network(**options), onnx_runtime(NETWORK, INPUTS)
    model.save(folder)
    manifest = add_testbench(folder, model._manifest, INPUTS, want, dict.fromkeys(want, 1e-5))
    return [*manifest.cflags, *manifest.sources, "testbench/net_testbench.c", "-lm", "-o", "bench"]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("target", "flags"), [("native", []), ("portable", ["-std=c99", "-pedantic"])]
)
def test_builds_without_a_warning(compiler, target, flags, tmp_path):
    run(tmp_path, compiler, "-O2", *STRICT, *flags, *with_testbench(tmp_path, target=target))
    assert run(tmp_path, "./bench").endswith("PASS\n")


def test_aarch64_under_an_emulator(tmp_path):
    arguments = with_testbench(tmp_path, target="aarch64")
    run(tmp_path, "aarch64-linux-gnu-gcc", "-O2", "-static", *STRICT, *arguments)
    assert run(tmp_path, "qemu-aarch64", "./bench").endswith("PASS\n")


def test_cmake_builds_it_from_another_folder(tmp_path):
    with_testbench(tmp_path / "a model", weights="incbin")
    run(tmp_path, "cmake", "-S", "a model", "-B", "build")
    run(tmp_path, "cmake", "--build", "build")
    assert run(tmp_path, "build/net_testbench", "a model").endswith("PASS\n")


@pytest.mark.parametrize("weights", ["source", "incbin", "file"])
def test_each_way_to_keep_weights(weights, tmp_path):
    network(weights=weights).save(tmp_path)
    assert (tmp_path / "net.weights").exists() == (weights != "source")
    assert_same(tk.load(tmp_path).run(INPUTS), onnx_runtime(NETWORK, INPUTS))


@pytest.mark.parametrize("batch", [1, 2])
def test_stays_inside_its_buffers(batch, tmp_path):
    inputs = INPUTS | {"image": INPUTS["image"][:batch]}
    want = onnx_runtime(NETWORK, inputs)
    run_testbench(network(), inputs, want, tmp_path, dict.fromkeys(want, 1e-5))


def test_the_sanitizers_notice_an_arena_that_is_too_small(tmp_path):
    arguments = with_testbench(tmp_path)
    header = tmp_path / "net.h"
    header.write_text(re.sub(r"ARENA_BYTES (\d+)", r"ARENA_BYTES (\1 / 2)", header.read_text()))
    run(tmp_path, "cc", "-fsanitize=address", *arguments)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run(tmp_path, "./bench")


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"weights": "incbin"}], ids=str)
def test_owns_nothing_and_keeps_to_its_prefix(options, tmp_path):
    model = network(**options)
    model.save(tmp_path)
    manifest = model._manifest
    run(tmp_path, "cc", "-O1", "-fno-stack-protector", "-c", *manifest.cflags, *manifest.sources)
    table = run(tmp_path, "nm", "-P", *(file.name for file in tmp_path.glob("*.o")))
    symbols = re.findall(r"^(\S+) (\w)", table, re.MULTILINE)
    assert ("net_run", "T") in symbols
    assert not [name for name, kind in symbols if kind in "BbCDdGgSs"], "writable globals"
    foreign = {name for name, kind in symbols if kind.isupper() and not name.startswith("net_")}
    assert foreign <= {"memcpy", "memset", "memmove"}


def test_two_models_in_one_cpp_program(tmp_path):
    for name, factor in (("twice", 2), ("thrice", 3)):
        graph = model_of([node("Mul", "x w")], {"x": floats(9)}, {"w": np.full(9, factor, "f")})
        model = tk.compile(graph, name=name, target="portable")
        model.save(tmp_path)
        run(tmp_path, "cc", "-c", *model._manifest.sources)
    (tmp_path / "main.cpp").write_text("""
        #include "twice.h"
        #include "thrice.h"
        alignas(TWICE_ARENA_ALIGN) char arena[TWICE_ARENA_BYTES + THRICE_ARENA_BYTES];
        int main() {
            float x[TWICE_X_CAPACITY] = {7}, y[9], z[9];
            return twice_run(arena, x, y) || thrice_run(arena, y, z) || z[0] != 42;
        }
    """)
    objects = [file.name for file in tmp_path.glob("*.o")]
    run(tmp_path, "c++", "-std=c++11", "-pedantic", *STRICT, "main.cpp", *objects, "-o", "both")
    run(tmp_path, "./both")


def test_separate_processes_write_the_same_bytes(tmp_path):
    onnx.save(NETWORK, tmp_path / "net.onnx")
    script = "import tensorkiln as tk; tk.compile('../net.onnx', dims={'batch': (1, 2)}).save('c')"
    contents = []
    for seed in "12":
        (folder := tmp_path / seed).mkdir()
        settings = {"PYTHONHASHSEED": seed, "TENSORKILN_CACHE": str(folder / "cache")}
        settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        subprocess.run(
            [sys.executable, "-c", script], cwd=folder, env=os.environ | settings, check=True
        )
        contents.append({file.name: file.read_bytes() for file in (folder / "c").iterdir()})
    assert contents[0] == contents[1]


def test_identical_kernels_are_written_once():
    layers = [node("MatMul", f"x{k} w{k}", f"h{k}") for k in range(5)]
    activations = [node("Relu", f"h{k}", f"x{k + 1}") for k in range(5)]
    nodes = [each for pair in zip(layers, activations, strict=True) for each in pair]
    inputs = {"x0": floats(6, 16)}
    graph = model_of(nodes, inputs, {f"w{k}": floats(16, 16, seed=k) for k in range(5)})
    model = tk.compile(graph)
    assert_same(model.run(inputs), onnx_runtime(graph, inputs))
    assert len(model._manifest.kernels) == 5
    assert len({kernel.function for kernel in model._manifest.kernels}) == 1


AWKWARD_NAMES = [
    "*/ #error /*", "a\n#error b", "ends in \\", "??/", '"quoted" %s', "{{ name }}", "../up",
    "int", "class", "arena", "dims", "NULL", "size_t", "uint8_t", "main", "memcpy", "weights",
    "x.0", "x_0", "X_0", "0", "...", "größe", "入力", "n" * 300, "net_run", "net_weights", "NET_H",
    "NET_ARENA_BYTES", "NET_ERROR_INDEX", "INLINE", "KERNEL", "HUGE_VAL", "M_PI", "isnan", "assert",
]  # fmt: skip


@pytest.mark.parametrize("role", ["input", "output", "dimension"])
def test_names_stay_text(role, tmp_path):
    nodes, inputs, shapes, want = [], {}, {}, {}
    for number, name in enumerate(AWKWARD_NAMES):
        x, y = (name if role == each else f"{each}{number}" for each in ("input", "output"))
        nodes.append(onnx.helper.make_node("Gather", [x, "places"], [y], name))
        inputs[x] = floats(3, seed=number)
        shapes[x] = [name if role == "dimension" else 3]
        want[y] = inputs[x][[2, 0]]
    graph = model_of(nodes, inputs, {"places": ints(2, 0)}, shapes=shapes)
    graph.graph.ClearField("output")
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in want)
    dims = dict.fromkeys(AWKWARD_NAMES, (1, 4)) if role == "dimension" else {}
    model = tk.compile(graph, name="net", dims=dims)
    assert_same(model.run(inputs), want)
    run_testbench(model, inputs, want, tmp_path, flags=["-O0"])
    run(tmp_path, "c++", "-fsyntax-only", "-include", "cmath", "-x", "c++", *STRICT, "net.h")


def test_identifiers_differ_even_in_upper_case():
    assert identifiers(["a.b", "a_b", "A_B", "for", ""], "x", "net") == [
        "a_b",
        "a_b_2",
        "A_B_3",
        "for_",
        "x",
    ]


def test_a_comment_cannot_end_itself():
    assert comment("*/ /* ??/ \\\n") == "* / / * ? ?/ <U+005C><U+000A>"
