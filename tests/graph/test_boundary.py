import itertools
import json
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from harness import ints, model_of, node
from tensorkiln.graph import boundary_quantization

X = {"x": np.zeros((2, 2), np.int8)}
CONSTANTS = {
    "tenth": np.float32(0.1),
    "two": np.float32(2),
    "each": np.float32([1, 2]),
    "low": np.int8(-7),
    "flat": ints(4),
}


def encodings(nodes):
    manifest = tk.compile(model_of(nodes, X, CONSTANTS)).manifest
    return [(port.scale, port.zero_point) for port in manifest.ports]


def test_the_header_and_the_manifest_give_scales_and_zero_points(tmp_path):
    nodes = [
        node("Reshape", "x flat", "row"),
        node("DequantizeLinear", "row tenth low", "real"),
        node("QuantizeLinear", "real two", "codes"),
        node("Transpose", "codes"),
    ]
    tk.compile(model_of(nodes, X, CONSTANTS), name="net").save(tmp_path)
    (given,) = json.loads((tmp_path / "net.json").read_text())["inputs"]
    assert (given["scale"], given["zero_point"]) == (float(np.float32(0.1)), -7)
    (tmp_path / "main.c").write_text("""
        #include "net.h"
        int main(void) {
            return !(NET_X_SCALE == 0.1f && 1-NET_X_ZERO_POINT == 8
                     && NET_Y_SCALE == 2 && NET_Y_ZERO_POINT == 0);
        }
    """)
    subprocess.run("cc main.c && ./a.out", shell=True, cwd=tmp_path, check=True)


def test_a_tensor_without_one_meaning_has_none():
    assert encodings([node("DequantizeLinear", "x each")]) == [(None, None)] * 2
    twice = [node("DequantizeLinear", f"x {scale}", f"by_{scale}") for scale in ("tenth", "two")]
    assert encodings([*twice, node("Add", "by_tenth by_two")]) == [(None, None)] * 2


def test_operators_with_scales_of_their_own():
    nodes = [node("QLinearMatMul", "x two low x two low tenth low")]
    assert encodings(nodes) == [(2, -7), (float(np.float32(0.1)), -7)]


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("QLinearAveragePool", "x two low tenth low"),
        ("QLinearGlobalAveragePool", "x two low tenth low"),
        ("QLinearConcat", "tenth low x two low"),
        ("QLinearWhere", "low x two low x two low tenth low"),
    ],
)
def test_the_rest_of_the_qlinear_family(op, inputs):
    graph = ir.from_proto(model_of([node(op, inputs, domain="com.microsoft")], X, CONSTANTS)).graph
    assert boundary_quantization(graph) == {"x": (2, -7), "y": (float(np.float32(0.1)), -7)}


def test_long_chains_of_views():
    def chain(first, stem):
        names = [first, *(f"{stem}{n}" for n in range(sys.getrecursionlimit()))]
        return [node("Transpose", a, b) for a, b in itertools.pairwise(names)], names[-1]

    (before, codes), (after, _) = chain("x", "in"), chain("codes", "out")
    real = node("DequantizeLinear", f"{codes} two low", "real")
    nodes = [*before, real, node("QuantizeLinear", "real two", "codes"), *after]
    graph = ir.from_proto(model_of(nodes, X, CONSTANTS)).graph
    assert list(boundary_quantization(graph).values()) == [(2, -7), (2, 0)]
