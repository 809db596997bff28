"""Models for the tests of `inspect`."""

import numpy as np

from harness import floats, model_of, node

HOSTILE = [
    '</script><img src=x onerror="window.broken=1">',
    "<!--<script>'\"`${window.broken=1}&amp;{{7*7}}",
    "\x1b[2J\x07\r\nerror: forged */ [bold]",
    "\u202eexe.\u2028 名前 😀 \\",
    "__proto__",
]


def residual_blocks(count, width=8):
    """Five nodes each, from x to y. A block adds its input to what two dense layers make of it."""
    nodes, weights, names = [], {}, ["x", *(f"x{n}" for n in range(1, count)), "y"]
    for n in range(count):
        weights |= {f"{w}{n}": floats(width, width, seed=2 * n + i) / 8 for i, w in enumerate("uv")}
        nodes += [
            node("MatMul", f"{names[n]} u{n}", f"a{n}", name=f"block{n}/first"),
            node("Relu", f"a{n}", f"b{n}", name=f"block{n}/relu"),
            node("MatMul", f"b{n} v{n}", f"c{n}", name=f"block{n}/second"),
            node("Add", f"c{n} {names[n]}", f"d{n}", name=f"block{n}/add"),
            node("Tanh", f"d{n}", names[n + 1], name=f"block{n}/tanh"),
        ]
    return model_of(nodes, {"x": floats(4, width)}, weights)


def refused():
    """Two operators that nobody has defined, one of them twice, and an axis that is an input."""
    nodes = [
        node("Fold", "x", "a", domain="my", name="fold1", creases=3),
        node("Fold", "a", "b", domain="my", name="fold2", creases=1),
        node("RELU", "b", "c", domain="my", name="shout"),
        node("ReduceSum", "x axes", "d", name="total"),
        node("Add", "c d", "y"),
    ]
    return model_of(nodes, {"x": floats(2, 3), "axes": np.int64([1])})


def hostile(operator="MatMul", domain=""):
    """Every name that a model can choose is one of `HOSTILE`."""
    given, result, size, weight, inner = HOSTILE
    nodes = [
        node(operator, "x w", "h", domain=domain),
        node("Identity", "h", "i"),
        node("Softmax", "i"),
    ]
    model = model_of(nodes, {"x": floats(2, 4)}, {"w": floats(4, 4)}, shapes={"x": (size, 4)})
    renamed = {"x": given, "y": result, "w": weight, "h": inner}
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = renamed[value.name]
    for each, name in zip(graph.node, HOSTILE, strict=False):
        each.name = name
        for names in (each.input, each.output):
            names[:] = [renamed.get(x, x) for x in names]
    model.producer_name = "".join(HOSTILE)
    return model
