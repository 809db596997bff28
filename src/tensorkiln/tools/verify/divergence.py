"""Finding the first node at which compiled code departs from the oracle."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tensorkiln import graph
from tensorkiln.compiler import compile_model
from tensorkiln.options import Observer
from tensorkiln.rewrite import to_proto
from tensorkiln.tools import calls
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.comparison import Difference, compare_all, nudged
from tensorkiln.tools.verify.oracles import make_oracle
from tensorkiln.tools.verify.precision import precisions


@dataclass(frozen=True)
class NodeResult:
    node: str
    difference: Difference


@dataclass(frozen=True)
class NodeReport:
    against: str
    nodes: list[NodeResult]
    first_diverging: str | None
    # The node is right on its own, and wrong once it is fused with those before it.
    only_when_fused: bool = False


def compare_nodes(
    subject: Subject, oracle: str, inputs: Mapping[str, Any], known_wrong: bool
) -> NodeReport:
    """Compare every tensor that the main graph computes from its inputs.

    Making each one an output undoes fusion. If that hides a fault that is known to be there, the
    graph is cut short at ever closer nodes instead.
    """
    subject.observer.progress("Comparing every node")
    probe = _Probe(subject, oracle, inputs)
    differences = probe.compare(probe.owners)
    results = [NodeResult(probe.owners[each.name], each) for each in differences]
    first = next((each.node for each in results if not each.difference.passed), None)
    if first is not None or not known_wrong:
        return NodeReport(oracle, results, first)

    def is_wrong(name: str) -> bool:
        subject.observer.progress(f"Cutting the graph after {probe.owners[name]}")
        return not all(each.passed for each in probe.compare([name]))

    names = list(probe.owners)
    position = bisect.bisect_left(names, True, key=is_wrong)
    if position == len(names):
        return NodeReport(oracle, results, None)
    return NodeReport(oracle, results, probe.owners[names[position]], only_when_fused=True)


class _Probe:
    """Compiles the model with inner values as its outputs."""

    def __init__(self, subject: Subject, oracle: str, inputs: Mapping[str, Any]) -> None:
        self._options = subject.final_options
        self._sources = [port.source for port in subject.compiled.manifest.states]
        if subject.compiled.manifest.stream:
            # Inner tensors such as shapes are no signals, so these are the whole model's.
            bindings, (_, length) = self._options.bindings, subject.completed(inputs)
            whole = replace(bindings, dims={**bindings.dims, **length}, stream={})
            self._options, self._sources = replace(self._options, bindings=whole), []
        self._inputs = inputs
        self._precisions = precisions(subject.graph, subject.options.machine.half)
        self._model = to_proto(subject.load())
        owners = {
            value.name: graph.describe(node)
            for node in subject.graph
            for value in node.outputs
            if value.name in self._precisions and graph.is_used(value)
        }
        run = make_oracle(oracle, self._exposing(owners)).start()
        self._want = run(subject.feeds(inputs))
        self._nearby = functools.cache(lambda: [run(subject.feeds(x)) for x in nudged(inputs)])
        self.owners = {name: node for name, node in owners.items() if self._is_numeric(name)}

    def compare(self, names: Collection[str]) -> list[Difference]:
        if not names:
            return []
        model = compile_model(self._exposing(names), self._options, Observer())
        outputs = calls.call(model, self._inputs)
        got = {name: outputs[name] for name in names}
        return compare_all(got, self._want, self._precisions, self._nearby)

    def _is_numeric(self, name: str) -> bool:
        value = self._want[name]
        return isinstance(value, np.ndarray) and not value.dtype.hasobject

    def _exposing(self, names: Collection[str]) -> onnx.ModelProto:
        del self._model.graph.output[:]
        for name in dict.fromkeys([*names, *self._sources]):
            self._model.graph.output.add(name=name)
        return self._model
