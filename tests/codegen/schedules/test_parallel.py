import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node

INPUTS = {"x": floats(1, 3, 40, 40)}
MODEL = model_of(
    [
        node("Conv", "x first", "a", pads=[1] * 4),
        node("Conv", "a second", "b", pads=[1] * 4),
        node("Conv", "b depthwise", "c", group=40, pads=[1] * 4),
        node("Conv", "c pointwise", "d", strides=[2, 2]),
        node("Reshape", "d shape", "e"),
        node("Transpose", "e", "f", perm=[0, 2, 1]),
        node("MatMul", "f e", "g"),
        node("Softmax", "g", "h"),
        node("MatMul", "h f", "i"),
        node("Softmax", "i"),
    ],
    INPUTS,
    {
        "first": floats(32, 3, 3, 3) / 5,
        "second": floats(40, 32, 3, 3) / 17,
        "depthwise": floats(40, 1, 3, 3) / 3,
        "pointwise": floats(50, 40, 1, 1) / 9,
        "shape": np.array([2, 25, 400]),
    },
)

CALLER = """
#include "net.h"
#include "net_pool.h"

static _Alignas(NET_ARENA_ALIGN) char arena[NET_ARENA_BYTES];
static float x[NET_X_CAPACITY], y[NET_Y_CAPACITY];

int main(void)
{
    net_pool pool;
    net_context context = {.parallel_for = net_pool_run, .pool = &pool}, serial = {0};
    int failed = net_pool_start(&pool) != 2;
    for (int i = 0; i < 3; i++) failed |= net_run(arena, &context, x, y);
    net_pool_stop(&pool);
    return failed | net_run(arena, &serial, x, y);
}
"""


@pytest.mark.parametrize("threads", [2, 3])
def test_any_number_of_threads_gives_the_same_bits(threads):
    compiled = tk.compile(MODEL, threads=threads, name="net")
    assert "parallel_for(" in "".join(path.read_text() for path in compiled.folder.glob("net*.c"))
    np.testing.assert_array_equal(compiled(INPUTS["x"]), tk.compile(MODEL)(INPUTS["x"]))


def test_small_kernels_stay_serial():
    compiled = tk.compile(model_of([node("Relu", "x")], {"x": floats(100)}), threads=2, name="net")
    assert "parallel_for(" not in (compiled.folder / "net.c").read_text()


def test_callers_on_several_threads():
    compiled = tk.compile(MODEL, threads=2, name="net")
    images = [floats(1, 3, 40, 40, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(compiled, images))
    np.testing.assert_array_equal(results, [compiled(image) for image in images])


def test_idle_workers_sleep():
    compiled = tk.compile(MODEL, threads=2, name="net")
    compiled(INPUTS["x"])
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1


def test_thread_sanitizer_finds_nothing(tmp_path):
    compiled = tk.compile(MODEL, threads=3, name="net")
    compiled.save(tmp_path)
    (tmp_path / "caller.c").write_text(CALLER)
    (tmp_path / "probe.c").write_text("int main(void) { return 0; }")

    def runs(*arguments):
        compiler = [*os.environ["CC"].split(), "-O1", "-fsanitize=thread", "-pthread"]
        built = subprocess.run([*compiler, *arguments, "-lm", "-o", "program"], cwd=tmp_path)
        # The sanitizer of older compilers cannot cope with today's address randomisation.
        command = ["setarch", os.uname().machine, "-R", "./program"]
        return built.returncode == 0 and subprocess.run(command, cwd=tmp_path).returncode == 0

    if not runs("probe.c"):
        pytest.skip("ThreadSanitizer does not run here")
    assert runs(*compiled.manifest.cflags, *compiled.manifest.sources, "caller.c")
