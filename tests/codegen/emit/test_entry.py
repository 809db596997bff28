"""What a call checks before it computes: the processor, and the weights."""

import platform
import shutil
import subprocess

import pytest

import tensorkiln as tk
from elsewhere import require
from harness import floats, model_of, node, program_with
from tensorkiln.codegen import targets
from tensorkiln.codegen.emit.processors import processor_check
from tensorkiln.runtime.toolchain import Toolchain

LAYER = model_of(
    [node("MatMul", "x w"), node("Add", "x a", "next_a"), node("Add", "x b", "next_b")],
    {name: floats(8, 16) for name in "xab"},
    {"w": floats(16, 32)},
    "y next_a next_b",
)
CALLS = """
    static net_state state;
    static net_pool pool;
    static float b[NET_B_CAPACITY], x[NET_X_CAPACITY], y[NET_Y_CAPACITY];
    net_reset(&state);
    net_reset_b(b);
    net_pool_start(&pool);
    net_context context = {.parallel_for = net_pool_run, .pool = &pool};
    printf("%d", net_supported());
    for (int call = 0; call < 2; call++) {
        const int status = net_run(arena, &context, &state, b, x, y);
        printf(" %s", status == NET_ERROR_CPU ? "refused" : status ? "failed" : "ran");
    }
    net_pool_stop(&pool);
"""
RUNS, IS_REFUSED = "1 ran ran", "0 refused refused"


def installed(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")


def outcomes(target, compiler, flags, emulator, processors, folder):
    installed(compiler, emulator)
    states = {"next_a*": "a*", "next_b": "b"}
    model = tk.compile(LAYER, name="net", target=target, threads=2, states=states)
    flags = [*flags, "-Wall", "-Wextra", "-Werror"]
    program = program_with(model, CALLS, folder, Toolchain((compiler,), ""), flags, ["-static"])
    commands = ([emulator, "-cpu", each, program] for each in processors)
    return [subprocess.run(each, capture_output=True, text=True).stdout for each in commands]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("target", "flags", "on_haswell"),
    [
        ("x86-64-v3", ["-O3", "-march=haswell"], RUNS),
        ("x86-64-v4", [], IS_REFUSED),
        pytest.param("x86-64-v3-vnni", [], IS_REFUSED, marks=pytest.mark.slow),
    ],
)
def test_an_older_x86_gets_a_status(compiler, target, flags, on_haswell, tmp_path):
    older = ["Nehalem", "SandyBridge", "Haswell,-fma", "Haswell,-xsave"]
    got = outcomes(target, compiler, flags, "qemu-x86_64", [*older, "Haswell"], tmp_path)
    assert got == [IS_REFUSED] * len(older) + [on_haswell]


@pytest.mark.parametrize(
    ("target", "processors"),
    [
        ("aarch64-dotprod", ["cortex-a53", "cortex-a76"]),
        pytest.param("aarch64-i8mm", ["cortex-a76", "max"], marks=pytest.mark.slow),
    ],
)
def test_an_older_arm_gets_a_status(target, processors, tmp_path):
    tools = "aarch64-linux-gnu-gcc", [], "qemu-aarch64"
    assert outcomes(target, *tools, processors, tmp_path) == [IS_REFUSED, RUNS]


def test_builds_with_different_needs_do_not_trust_each_others_token():
    needy = [target for target in targets.TARGETS.values() if target.features]
    assert len({processor_check(target).token for target in needy}) == len(needy)


@pytest.mark.parametrize("weights", ["source", "incbin", "file"])
def test_a_big_endian_build_stops(weights, tmp_path):
    installed("gcc")
    tk.compile(LAYER, name="net", target="portable", weights=weights).save(tmp_path)
    order = ["-U__BYTE_ORDER__", "-D__BYTE_ORDER__=__ORDER_BIG_ENDIAN__"]
    command = ["gcc", *order, "-fsyntax-only", "net.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "little-endian" in done.stderr


DENSE = model_of([node("MatMul", "x w")], {"x": floats(8, 16)}, {"w": floats(16, 32)})
BUFFERS = "static float x[NET_X_CAPACITY], y[NET_Y_CAPACITY];"


def test_c_checks_a_weights_file(tmp_path):
    body = f"""{BUFFERS}
        static unsigned char file[NET_WEIGHT_BYTES] __attribute__((aligned(NET_ARENA_ALIGN)));
        net_context context = {{0}};
        assert(net_run(arena, &context, x, y) == NET_ERROR_WEIGHTS);
        const size_t bytes = fread(file, 1, sizeof file, fopen("net.weights", "rb"));
        context.weights = file;
        assert(net_check_weights(file, bytes) == 0 && net_run(arena, &context, x, y) == 0);
        assert(net_check_weights(file, bytes - 1) == NET_ERROR_WEIGHTS);
        file[bytes - 1] ^= 1;
        assert(net_check_weights(file, bytes) == NET_ERROR_WEIGHTS);
        assert(net_run(arena, &context, x, y) == NET_ERROR_WEIGHTS);
    """
    program = program_with(tk.compile(DENSE, name="net", weights="file"), body, tmp_path)
    subprocess.run([program], cwd=tmp_path, check=True)


def test_a_cut_file_that_was_linked_in_gives_a_status(tmp_path):
    model = tk.compile(DENSE, name="net", weights="incbin")
    (cut := tmp_path / "cut").write_bytes((model.folder / "net.weights").read_bytes()[:100])
    body = f"{BUFFERS} assert(net_run(arena, x, y) == NET_ERROR_WEIGHTS);"
    flags = [f'-DNET_WEIGHTS_FILE="{cut}"']
    subprocess.run([program_with(model, body, tmp_path / "net", flags=flags)], check=True)


def test_webassembly_takes_included_weights():
    require("wasm32")
    x = floats(8, 16)
    got = tk.compile(DENSE, target="wasm32", weights="incbin")(x)
    assert got == pytest.approx(x @ floats(16, 32), abs=1e-4)
