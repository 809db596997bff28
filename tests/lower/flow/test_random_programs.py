"""Seeded programs of nested branches and loops over tensors whose sizes change."""

import itertools
import random

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, run_testbench
from texts import NO, YES, count, parsed

WIDTH = 17


class Writer:
    """Each value is a matrix of WIDTH columns, and of at least one row."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = (f"v{number}" for number in itertools.count())

    def block(self, scope, depth, results):
        lines, scope = [], list(scope)
        for _ in range(self.random.randint(1, 4)):
            kinds = [self.plain] * 3 + [self.branch, self.loop, self.scan, self.listed] * (
                depth > 0
            )
            lines.append(self.random.choice(kinds)(scope, depth - 1))
        names = [next(self.names) for _ in range(results)]
        lines += [f"{name} = Identity({self.pick(scope)})" for name in names]
        return names, "\n".join(lines)

    def pick(self, scope):
        return self.random.choice(scope[-3:] if self.random.random() < 0.7 else scope)

    def plain(self, scope, depth):
        a, b, t, y = self.pick(scope), self.pick(scope), next(self.names), next(self.names)
        scope.append(y)
        mean = f"{t} = ReduceMean <axes = [0]> ({b})"
        return self.random.choice(
            [
                f"{y} = Tanh({a})",
                f"{y} = Softmax({a})",
                f"{y} = MatMul({a}, w)",
                f"{mean} {y} = Sub({a}, {t})",
                f"{mean} {y} = Concat <axis = 0> ({a}, {t})",
                f"{mean} {y} = Concat <axis = 0> ({t}, {a})",
                f"{y} = Slice({a}, last, end)",
                f"{y} = Slice({a}, end, before, zero, back)",
                f"{mean} {y} = ScatterND({a}, corner, {t})",
            ]
        )

    def branch(self, scope, depth):
        arms = [self.block(scope, depth, 2) for _ in range(2)]
        yes, no = (f"g() => ({', '.join(names)}) {{ {text} }}" for names, text in arms)
        scope += [next(self.names), next(self.names)]
        flag = self.random.choice(["p", "q"])
        return f"{', '.join(scope[-2:])} = If({flag}) <then_branch = {yes}, else_branch = {no}>"

    def loop(self, scope, depth):
        i, c, d, u, v = (next(self.names) for _ in range(5))
        names, text = self.block([*scope, u, v], depth, 2)
        trips, going = self.random.choice(["n", "two"]), self.random.choice([c, c, "q"])
        start = f"{trips}, p, {self.pick(scope)}, {self.pick(scope)}"
        scope += [next(self.names), next(self.names)]
        return f"""{", ".join(scope[-2:])} = Loop({start}) <body = g({i}, {c}, {u}, {v})
            => ({d}, {", ".join(names)}) {{ {d} = Identity({going}) {text} }}>"""

    def scan(self, scope, depth):
        u, row, matrix, out = (next(self.names) for _ in range(4))
        (state, other), text = self.block([*scope, u, matrix], 0, 2)
        start = f"{self.pick(scope)}, {self.pick(scope)}"
        scope += [next(self.names), next(self.names)]
        return f"""{", ".join(scope[-2:])} = Scan({start}) <num_scan_inputs = 1,
            body = g({u}, {row}) => ({state}, {out}) {{ {matrix} = Unsqueeze({row}, zero) {text}
            {out} = ReduceMax <axes = [0], keepdims = 0> ({other}) }}>"""

    def listed(self, scope, depth):
        s, t, x, joined, item = (next(self.names) for _ in range(5))
        (result,), text = self.block([*scope, x], 0, 1)
        pair = f"{self.pick(scope)}, {self.pick(scope)}"
        scope += [joined, item]
        return f"""{s} = SequenceConstruct({pair})
            {t} = SequenceMap({s}) <body = g({x}) => ({result}) {{ {text} }}>
            {joined} = ConcatFromSequence <axis = 0> ({t})
            {item} = SequenceAt({t}, which)"""


def program(seed):
    names, text = Writer(seed).block(["x", "z"], 2, 2)
    return parsed(
        f"""(float[rows, {WIDTH}] x, float[2, {WIDTH}] z, float[{WIDTH}, {WIDTH}] w,
            bool p, bool q, int64 n, int64 which) => ({", ".join(names)})
        <int64 two = {{2}}, int64[1] zero = {{0}}, int64[1] last = {{-2}}, int64[1] end = {{9999}},
        int64[1] before = {{-9999}}, int64[1] back = {{-1}}, int64[1, 1] corner = {{0}}>
        {{ {text} }}""",
        opset=17,
    )


def check_program(seed, folder=None):
    source = program(seed)
    model = tk.compile(source, dims={"rows": (1, 3)}, max_size=200)
    for rows, p, q, n in [(1, YES, YES, 3), (3, YES, NO, 0), (2, NO, YES, 1), (3, YES, YES, 2)]:
        inputs = {"x": floats(rows, WIDTH), "z": floats(2, WIDTH, seed=1)}
        inputs |= {"w": floats(WIDTH, WIDTH) / 4, "p": p, "q": q}
        inputs |= {"n": count(n), "which": count(n % 2)}
        want = tk.evaluate(source, inputs)
        assert_same(model.run(inputs), want)
    if folder:
        limits = {name: 1e-4 * np.abs(value).max() + 1e-6 for name, value in want.items()}
        run_testbench(model, inputs, want, folder, limits)


@pytest.mark.parametrize("seed", range(3))
def test_a_few(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 60))
def test_many_under_sanitizers(seed, tmp_path):
    check_program(seed, tmp_path)
