"""Seeded random graphs, and many of them side by side in one model."""

import copy
import dataclasses
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

import harness
import tensorkiln as tk
from fuzz import large
from fuzz.awkward import spoiled
from fuzz.draft import Draft, UnfitError, is_float, need, type_of
from fuzz.steps import STEPS, TYPES
from tensorkiln.codegen import targets

# Graphs with neighbouring seeds share their settings, and so can share one build.
PACK = 20


@dataclasses.dataclass(frozen=True)
class Settings:
    opset: int
    target: str
    threads: int
    exact: bool
    sanitize: bool
    # Small caches and the second-best plan, so that small graphs get the schedules of large ones.
    contrary: bool
    # Every layer that can be is chained and run strip by strip, whether that saves RAM or not.
    strips: bool

    @classmethod
    def of(cls, seed):
        draw = random.Random(f"settings {seed // PACK}")
        names = ("x86-64-v3", "x86-64", "aarch64", "portable")
        runnable = [name for name in names if targets.host_can_run(targets.resolve(name))]
        return cls(
            opset=draw.choice([11, 13, 17, 18, 21, 23, 24]),
            target=draw.choice([runnable[0], *runnable]),
            threads=draw.choice([1, 1, 1, 1, 2]),
            exact=draw.random() < 0.25,
            sanitize=draw.random() < 0.1,
            contrary=draw.random() < 0.4,
            strips=draw.random() < 0.12,
        )


@dataclasses.dataclass(frozen=True)
class Graph:
    """`arrays` holds every value. Each input dimension of the size `varying` has `bounds`."""

    seed: int
    nodes: list
    arrays: dict
    constants: set
    outputs: list
    varying: int | None = None
    bounds: tuple = ()
    in_a_loop: bool = False
    # The error that each element of an output may have, if not that of `tolerance`.
    limits: dict = dataclasses.field(default_factory=dict)

    @property
    def sources(self):
        made = {name for node in self.nodes for name in node.output}
        read = (name for node in self.nodes for name in node.input)
        return [name for name in dict.fromkeys(read) if name and name not in made]

    @property
    def inputs(self):
        return {name: self.arrays[name] for name in self.sources if name not in self.constants}

    @property
    def dims(self):
        varies = any(self._varies(x, n) for x in self.inputs.values() for n in x.shape)
        return {f"n{self.seed}": self.bounds} if varies else {}

    def declaration(self, name):
        array = self.arrays[name]
        shape = [f"n{self.seed}" if self._varies(array, size) else size for size in array.shape]
        return helper.make_value_info(name, type_of(array, shape))

    def _varies(self, array, size):
        # These may be lists of axes or sizes, whose length is a rank.
        return size == self.varying and not (array.dtype == np.int64 and array.ndim == 1)

    def keeping(self, nodes, outputs):
        """Those of `nodes` that `outputs` need. What the others made is now given."""
        wanted, kept = set(outputs), []
        for node in reversed(nodes):
            if wanted.intersection(node.output):
                kept.insert(0, node)
                wanted.update(node.input)
        return dataclasses.replace(self, nodes=kept, outputs=list(outputs))


def generate(seed, without=()):
    settings = Settings.of(seed)
    d = Draft(seed, settings.opset, not settings.exact and seed % 4 != 0, without)
    if seed % PACK == PACK - 1:
        return _large(d)
    first = x = _first_input(d)
    length, ends = d.pick(1, 2, 3, 3, 4, 5, 6, 8), []
    for attempt in range(200):
        if len(ends) >= length or (ends and attempt > 60):
            break
        source = d.pick(first, *ends) if d.chance(0.12) else x
        before = len(d.nodes), dict(d.values)
        try:
            result = d.random.choices(list(STEPS), list(STEPS.values()))[0](d, source)
            need(any(result.name in node.output for node in d.nodes))
            ends.append(x := result)
        except UnfitError:
            del d.nodes[before[0] :]
            d.values = before[1]
            d.constants &= set(d.values)
    read = {name for node in d.nodes for name in node.input}
    outputs = [y.name for y in dict.fromkeys(ends) if y.name not in read or d.chance(0.1)]
    arrays = {name: value.array for name, value in d.values.items()}
    graph = Graph(seed, d.nodes, arrays, d.constants, outputs).keeping(d.nodes, outputs)
    if first.ndim and d.chance(0.25):
        size = d.pick(*first.shape)
        bounds = d.pick(0, 1, size // 2, size), size + d.pick(0, 1, 7, size)
        graph = dataclasses.replace(graph, varying=size, bounds=(min(bounds[0], size), bounds[1]))
    elif d.chance(0.1) and "Loop" not in without and not _is_sized_in_the_run(graph):
        graph = dataclasses.replace(graph, in_a_loop=True)
    return graph


def _large(d):
    nodes, inputs, constants = d.pick(*large.LAYERS)(d)
    arrays = inputs | constants

    def in_float64(change):
        given = {
            k: (change(x) if k in large.LINEAR else x).astype(float) for k, x in arrays.items()
        }
        with np.errstate(all="ignore"):
            return tk.evaluate(harness.model_of(nodes, given, opset=d.opset), given)["y"]

    limit = large.SHARE * in_float64(np.abs)
    arrays["y"] = in_float64(np.array).astype(np.float32)
    for each in nodes:
        for names in (each.input, each.output):
            names[:] = [d.prefix + name for name in names]
    arrays = {d.prefix + name: array for name, array in arrays.items()}
    fixed, y = {d.prefix + name for name in constants}, d.prefix + "y"
    return Graph(d.seed, nodes, arrays, fixed, [y], limits={y: limit})


def _is_sized_in_the_run(graph):
    by_data = any(node.op_type in ("Compress", "NonZero") for node in graph.nodes)
    return by_data or any(array.dtype == np.int64 for array in graph.inputs.values())


def _looped(graph):
    """The graph as a body that runs twice. What the second pass gives is the result."""
    trips, last, step, going = (f"g{graph.seed}_{x}" for x in ("trips", "last", "step", "going"))
    inner = {name: f"{name}_inner" for node in graph.nodes for name in node.output}
    nodes = copy.deepcopy(graph.nodes)
    for node in nodes:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner[name] for name in node.output]
    counter = helper.make_value_info(step, type_of(np.array(0)))
    flag = helper.make_value_info(going, type_of(np.array(True)))
    results = [helper.make_value_info(inner[x], type_of(graph.arrays[x])) for x in graph.outputs]
    body = helper.make_graph(nodes, "body", [counter, flag], [flag, *results])
    return [
        helper.make_node("Constant", [], [trips], value=numpy_helper.from_array(np.array(2))),
        helper.make_node("Constant", [], [last], value=numpy_helper.from_array(np.array(1))),
        helper.make_node("Loop", [trips, ""], [f"{x}_all" for x in graph.outputs], body=body),
        *(helper.make_node("Gather", [f"{x}_all", last], [x]) for x in graph.outputs),
    ]


def _first_input(d):
    if d.chance(0.3):
        side = d.pick(4, 6, 7, 8, 12, 14, 16, 19)
        shape = [
            d.pick(1, 1, 2),
            d.pick(8, 16, d.size(40), d.size(40)),
            side,
            d.pick(side, d.size(24)),
        ]
    else:
        shape = d.shape(d.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5))
    if shape and d.chance(0.04):
        shape[d.between(0, len(shape) - 1)] = 0
    x = d.data(shape, d.pick(*TYPES) if d.chance(0.15) else np.float32, constant=0)
    if is_float(x.array) and d.seed % 4 == 2:
        x.array[...] = spoiled(d.arrays, x.array)
    if not d.finite and is_float(x.array) and x.size:
        for _ in range(d.between(0, 3)):
            x.array.flat[d.between(0, x.size - 1)] = d.pick(np.nan, np.nan, np.inf, -np.inf)
    return x


def model_of(graphs, opset):
    inputs, initializers = [], []
    for graph in graphs:
        inputs += map(graph.declaration, graph.inputs)
        constants = (name for name in graph.sources if name in graph.constants)
        initializers += (numpy_helper.from_array(graph.arrays[name], name) for name in constants)
    nodes = [
        node for graph in graphs for node in (_looped(graph) if graph.in_a_loop else graph.nodes)
    ]
    outputs = [onnx.ValueInfoProto(name=name) for graph in graphs for name in graph.outputs]
    body = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def smaller(graph):
    """Graphs that are part of this one, the smallest first."""
    if graph.limits:
        return []
    candidates = [graph.keeping(graph.nodes, node.output[:1]) for node in graph.nodes]
    for node in graph.nodes:
        others = [other for other in graph.nodes if other is not node]
        outputs = [name for name in graph.outputs if name not in node.output]
        # A list of sizes would no longer be known at compile time.
        if outputs and graph.arrays[node.output[0]].dtype != np.int64:
            candidates.append(graph.keeping(others, outputs))
    size = len(graph.nodes), len(graph.outputs)
    parts = [each for each in candidates if (len(each.nodes), len(each.outputs)) < size]
    fixed = dataclasses.replace(graph, varying=None, in_a_loop=False)
    return [fixed] * bool(graph.dims or graph.in_a_loop) + sorted(
        parts, key=lambda each: len(each.nodes)
    )
