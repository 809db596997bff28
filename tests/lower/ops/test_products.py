import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, schedules_of
from lower.ops.several import check_all, check_varying, run_all


def test_matmul_with_vectors_and_broadcast_batches():
    inputs = {"v": floats(5), "a": floats(2, 1, 3, 5), "b": floats(4, 5, 9)}
    check_all([("MatMul", pair) for pair in ("v v", "a v", "v b", "a b")], inputs)


def test_gemm():
    rows = [
        ("Gemm", "a a c", {"transB": 1, "alpha": 0.5, "beta": 2.0}),
        ("Gemm", "a a", {"transA": 1}),
    ]
    check_all(rows, {"a": floats(9, 17), "c": floats(9, 1)})


def test_a_product_whose_every_size_varies():
    sizes = [(1, 1, 1), (7, 3, 23), (13, 20, 40), (5, 9, 15), (2, 0, 3)]
    feeds = [{"a": floats(m, k), "b": floats(k, n)} for m, k, n in sizes]
    rows = [("MatMul", "a b"), ("Einsum", "a b", {"equation": "ik,kj->ji"})]
    shapes, dims = {"a": ("m", "k"), "b": ("k", "n")}, {"m": (1, 13), "k": (0, 20), "n": (1, 40)}
    check_varying(rows, feeds, shapes, dims, oracle=tk.evaluate)


EQUATIONS = {
    "ii": [(4, 4)],
    "bA": [(2, 3)],
    "iji->j": [(3, 2, 3)],
    "i,j": [(3,), (9,)],
    ",i->i": [(), (3,)],
    "...ij, ...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b,b->...a": [(2, 3, 4, 5), (5,)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "ab,cd,bc,de->ea": [(2, 3), (4, 5), (3, 4), (5, 6)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


def test_einsum():
    rows, inputs, wanted = [], {}, []
    for number, (equation, shapes) in enumerate(EQUATIONS.items()):
        operands = {f"x{number}n{n}": floats(*shape, seed=n) for n, shape in enumerate(shapes)}
        rows.append(("Einsum", " ".join(operands), {"equation": equation}))
        wanted.append(np.asarray(np.einsum(equation, *operands.values())))
        inputs |= operands
    got = run_all(rows, inputs)
    assert_same(dict(zip(EQUATIONS, got, strict=True)), dict(zip(EQUATIONS, wanted, strict=True)))


def test_einsum_multiplies_the_cheapest_pair_first():
    inputs = {"a": floats(64, 64), "b": floats(64, 64, seed=1), "c": floats(64, 16)}
    compiled = check_all([("Einsum", "a b c", {"equation": "ij,jk,kl->il"})], inputs)
    assert schedules_of(compiled) == ["contraction"] * 2
    assert sum(kernel.operations for kernel in compiled._manifest.kernels) < 2 * 64**3


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "ij->ii", "ij->k", "i1", "......"])
def test_a_bad_equation(equation):
    with pytest.raises(tk.ModelError, match=r"must|needs"):
        run_all([("Einsum", "x", {"equation": equation})], {"x": floats(2, 2)})


def test_grouped_matmul_checks_its_groups():
    inputs = {"x": floats(3, 5), "g": np.array([[0, 3], [1, 1], [2, 0]])}
    rows = [("GroupedMatMul", "x w g b", {"transB": 1})]
    constants = {"w": floats(4, 19, 5), "b": floats(4, 19)}
    compiled = check_all(rows, inputs, constants, opset=29, oracle=tk.evaluate)
    with pytest.raises(tk.InputError):
        compiled.run(inputs | {"g": inputs["g"] - 1})
