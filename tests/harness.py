"""Small models for tests, compiled with warnings as errors and held against an oracle."""

import os
import subprocess

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensorkiln as tk
from tensorkiln.codegen.emit.testbench import add_testbench
from tensorkiln.runtime.toolchain import find_toolchain


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` leaves an optional one out."""
    names = ([name.strip("_") for name in text.split()] for text in (inputs, outputs))
    return helper.make_node(op, *names, **attributes)


def model_of(nodes, inputs, constants=None, outputs=None, opset=21, shapes=None):
    """`inputs` are example arrays, and `shapes` declares some of them otherwise."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            (shapes or {}).get(name, array.shape),
        )
        for name, array in inputs.items()
    ]
    names = outputs.split() if outputs else [name for name in nodes[-1].output if name]
    weights = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph(nodes, "test", declared, results, weights)
    versions = {"": opset} | {each.domain: 1 for each in nodes if each.domain}
    imports = [helper.make_opsetid(*item) for item in versions.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(got, want):
    """The rule of `tensorkiln verify` for float32, and equality for the other types."""
    assert list(got) == list(want)
    for name, wanted in want.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got[name], wanted, 0, 1e-4 * peak + 1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], wanted, err_msg=name)


def check(nodes, inputs, constants=None, outputs=None, opset=21, oracle=onnx_runtime, **options):
    """Compile a graph, compare it with the oracle, and return the compiled model."""
    model = model_of(nodes, inputs, constants, outputs, opset)
    compiled = tk.compile(model, **options)
    assert_same(compiled.run(inputs), oracle(model, inputs))
    return compiled


def schedules_of(compiled):
    return [kernel.schedule.split()[0] for kernel in compiled._manifest.kernels]


SANITIZERS = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def run_testbench(compiled, inputs, outputs, folder, limits=None, flags=SANITIZERS):
    """Run as a C program, with each buffer and the arena of exactly its stated size."""
    compiled.save(folder)
    manifest = add_testbench(folder, compiled._manifest, inputs, outputs, limits or {})
    main = f"testbench/{manifest.name}_testbench.c"
    find_toolchain().build(folder, manifest, folder / "bench", flags, main)
    # The code owns no memory, and the leak checker cannot run in many containers.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run(
        ["./bench"], cwd=folder, env=environment, check=True, capture_output=True, text=True
    )


def program_with(compiled, body, folder, toolchain=None, flags=(), linking=()):
    """Build a C program around a model named net. Its `main` has an `arena`, and then `body`.

    `flags` are for the model's own sources alone.
    """
    compiled.save(folder)
    (folder / "main.c").write_text(f"""
        #include <assert.h>
        #include <stdio.h>
        #include <string.h>
        #include "net.h"
        #if __has_include("net_pool.h")
        #include "net_pool.h"
        #endif
        static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(NET_ARENA_ALIGN)));
        int main(void) {{ {body} return 0; }}
    """)
    toolchain, manifest = toolchain or find_toolchain(), compiled.manifest
    objects = toolchain.compile(folder, manifest.sources, [*manifest.cflags, *flags], folder)
    toolchain.run(["main.c", *objects, *linking, "-lm", "-pthread", "-o", "main"], folder)
    return folder / "main"
