"""Comparing a quantized model layer by layer.

A value near a tie may round either way, and later layers magnify that step without limit. So the
model is cut at its quantized tensors, and the same oracle computes each layer from the compiled
code's tensors. The two must then be within one step everywhere.
"""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.compiler import compile_model
from tensorkiln.dtypes import Array
from tensorkiln.graph.traits import is_fixed_point
from tensorkiln.importers import load_model, tflite
from tensorkiln.importers.tflite.file import read
from tensorkiln.options import Observer
from tensorkiln.rewrite import to_proto
from tensorkiln.runtime import Model
from tensorkiln.tools import calls, peers
from tensorkiln.tools.peers import Runner, Values
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.comparison import Difference, Precision, compare_all, float_limits
from tensorkiln.tools.verify.oracles import (
    GRAPH_ORACLES,
    Oracle,
    is_in_numpy,
    litert_oracle,
    make_oracle,
)
from tensorkiln.tools.verify.precision import precisions, rounds
from tensorkiln.tools.verify.runs import Call, nearby_results

# In steps, beside the float error. A kernel that rounds twice is this far from the exact value.
_NEAR_A_TIE = 0.25
# For 16-bit codes, LiteRT interpolates these in a table, and is itself several steps off.
_INTERPOLATED = frozenset({"EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH"})
_ROUNDING_OFTEN = frozenset({"SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"})


class Layers:
    """`names` are the tensors to cut at. There are none if the oracle cannot start from any."""

    def __init__(self, subject: Subject, oracle: Oracle) -> None:
        self._subject, self._oracle = subject, oracle
        half, foreign = subject.options.machine.half, oracle.rounds_otherwise
        known = precisions(subject.graph, half, foreign)
        codes = {
            value.name: node
            for node in subject.graph
            for value in node.outputs
            if value.name in known and known[value.name].steps
        }
        self._inner: list[tflite.InnerTensor] = []
        self.names: list[str] = []
        by_file = oracle.name == "litert" or (foreign and is_fixed_point(subject.graph))
        if by_file and not subject.entry:
            found = tflite.inner_tensors(subject.path.read_bytes(), str(subject.path))
            # Where several tensors are one value, the later ones are copies of the first.
            firsts = {each.value: each for each in reversed(found) if each.value in codes}
            self._inner = list(reversed(firsts.values()))
            self.names = [each.value for each in self._inner]
        elif oracle.name in GRAPH_ORACLES:
            self.names = [name for name, node in codes.items() if rounds(node)]

    def compare(self, run: Sequence[Call]) -> list[list[Difference]]:
        """For each call, the differences of the outputs, after those of the layers that fail.

        A second build gives the inner tensors. It may round a tie otherwise than the real build,
        whose output then keeps the result that it has from end to end.
        """
        subject = self._subject
        subject.observer.progress("Comparing layer by layer")
        inner = [calls.call(self._exposed, call.inputs) for call in run]
        model = self._in_qdq_form() if self._inner else subject.load()
        cut = _Cut(model, {name: inner[0][name] for name in self.names})
        is_litert = self._oracle.name == "litert"
        oracle = self._cut_litert() if is_litert else cut.oracle(self._oracle.name)
        for name in self._inexact():
            cut.precisions[name] = replace(cut.precisions[name], quantized=True)
        feeds = [
            subject.feeds(call.inputs) | {_given(name): layers[name] for name in self.names}
            for call, layers in zip(run, inner, strict=True)
        ]
        runner, nearby, found = oracle.start(), nearby_results(oracle, feeds), []
        for number, (call, layers) in enumerate(zip(run, inner, strict=True)):
            want, near = runner(feeds[number]), functools.partial(nearby, number)
            failed = [x for x in compare_all(layers, want, cut.precisions, near) if not x.passed]
            failed = failed or ([] if self._inner else list(cut.far_from_ties(want)))
            outputs = compare_all(call.got, want, cut.precisions, near)
            if not failed and not all(x.passed for x in outputs):
                outputs = call.differences
            names = {x.name for x in failed}
            found.append([*failed, *(x for x in outputs if x.name not in names)])
        return found

    @functools.cached_property
    def _exposed(self) -> Model:
        model = self._subject.load()
        _expose(model.graph, self.names)
        return compile_model(to_proto(model), self._subject.final_options, Observer())

    def _in_qdq_form(self) -> ir.Model:
        """The file as other tools get it, with our names for the tensors to cut at."""
        content = self._subject.path.read_bytes()
        model = load_model(content, standard=True)
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        theirs = {x.number: x.value for x in tflite.inner_tensors(content, "", standard=True)}
        for each in self._inner:
            values[theirs[each.number]].name = each.value
        return model

    def _inexact(self) -> list[str]:
        if not self._inner:
            return []
        main = read(self._subject.path.read_bytes(), "the model")[0]
        results = {
            x
            for each in main.operators
            for x in each.outputs
            if each.kind in _ROUNDING_OFTEN or (each.kind in _INTERPOLATED and x.kind == "INT16")
        }
        return [each.value for each in self._inner if main.tensors[each.number] in results]

    def _cut_litert(self) -> Oracle:
        """LiteRT on the user's own file, in which each of the tensors is an output and an input."""
        files: Any = importlib.import_module("ai_edge_litert.tools.flatbuffer_utils")
        content = self._subject.path.read_bytes()
        file = files.read_model_from_bytearray(content)
        main, stand_ins = file.subgraphs[0], {}
        for each in self._inner:
            stand_ins[each.number] = len(main.tensors)
            main.tensors.append(copy.copy(main.tensors[each.number]))
        for operator in main.operators:
            operator.inputs = [stand_ins.get(number, number) for number in operator.inputs]
        ports = peers.LitePorts.of(content)
        # As in the graph, an output is a copy of the given tensor.
        outputs = [(name, stand_ins.get(number, number)) for name, number in ports.outputs]
        ports = peers.LitePorts(
            [*ports.inputs, *((_given(x.value), stand_ins[x.number]) for x in self._inner)],
            [*outputs, *((x.value, x.number) for x in self._inner)],
            ports.states,
        )
        main.inputs = [number for _, number in ports.inputs]
        main.outputs = list(dict.fromkeys(number for _, number in ports.outputs))
        oracle = litert_oracle(bytes(files.convert_object_to_bytearray(file)), ports)
        orders = {each.value: each.order for each in self._inner}

        def start() -> Runner:
            runner = oracle.start()

            def run(inputs: Values) -> dict[str, Any]:
                given = {
                    _given(name): inputs[_given(name)].transpose(np.argsort(order)).copy()
                    for name, order in orders.items()
                }
                results = runner({**inputs, **given})
                return results | {name: results[name].transpose(x) for name, x in orders.items()}

            return run

        return Oracle(oracle.name, start)


class _Cut:
    """A graph in which the readers of some quantized tensors read new inputs instead."""

    def __init__(self, model: ir.Model, examples: Mapping[str, Array]) -> None:
        self._model, graph = model, model.graph
        self._values = _expose(graph, list(examples))
        self._stand_ins = {}
        for name, value in self._values.items():
            value.dtype = ir.DataType.from_numpy(examples[name].dtype)
            self._stand_ins[name] = ir.val(_given(name), value.dtype)
            for node, position in list(value.uses()):
                node.replace_input_with(position, self._stand_ins[name])
        graph.inputs.extend(self._stand_ins.values())
        self.precisions = precisions(graph)
        # For each QuantizeLinear, the names of its operand and of both results as real numbers.
        self._roundings: dict[str, tuple[str, str, str]] = {}

    def oracle(self, name: str) -> Oracle:
        """One that also gives what `far_from_ties` needs."""
        graph = self._model.graph
        for each, value in self._values.items():
            node = value.producer()
            if node and node.op_type == "QuantizeLinear" and (operand := node.inputs[0]):
                ours, theirs = (_dequantized(node, x) for x in (self._stand_ins[each], value))
                self._roundings[each] = (operand.name or "", ours, theirs)
        _expose(graph, [x for names in self._roundings.values() for x in names])
        narrow = self._exchange_as_floats() if name == "onnxruntime" else {}
        runner = make_oracle(name, to_proto(self._model)).start()

        def run(inputs: Values) -> dict[str, Any]:
            wide = {_wide(_given(x)): inputs[_given(x)].astype(np.float32) for x in narrow}
            usual = {key: x for key, x in inputs.items() if _wide(key) not in wide}
            results = runner(usual | wide)
            return results | {x: results[_wide(x)].astype(dtype) for x, dtype in narrow.items()}

        return Oracle(name, lambda: run)

    def far_from_ties(self, want: Values) -> Iterator[Difference]:
        """A code may be the oracle's neighbour only if the value lies about halfway between."""
        for name, names in self._roundings.items():
            exact, ours, theirs = (np.asarray(want[each], np.float64) for each in names)
            differ = (ours != theirs) & np.isfinite(exact + ours + theirs)
            if not differ.any():
                continue
            precision = self.precisions.get(names[0], Precision())
            limits = float_limits(np.where(np.isfinite(exact), exact, 0), precision.coarsest)
            limits += _NEAR_A_TIE * np.abs(ours - theirs)
            wrong = np.argwhere(differ & (np.abs(exact - (ours + theirs) / 2) > limits))
            if len(wrong) and not precision.quantized:
                problem = f"{len(wrong)} of {exact.size} codes are a step off, far from a tie"
                yield Difference(name, False, "one step", problem, worst_at=wrong[0].tolist())

    def _exchange_as_floats(self) -> dict[str, np.dtype[Any]]:
        """Cast the tensors whose types NumPy itself lacks, and give those types."""
        graph, narrow = self._model.graph, {}
        for name, value in self._values.items():
            if value.dtype is None or is_in_numpy(value):
                continue
            narrow[name] = value.dtype.numpy()
            given, stand_in = ir.val(_wide(_given(name)), ir.DataType.FLOAT), self._stand_ins[name]
            inward = ir.node("Cast", [given], {"to": value.dtype})
            outward = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
            inward.outputs[0].name, outward.outputs[0].name = stand_in.name, _wide(name)
            stand_in.replace_all_uses_with(inward.outputs[0])
            graph.inputs[graph.inputs.index(stand_in)] = given
            graph.outputs[graph.outputs.index(value)] = outward.outputs[0]
            graph.insert_before(graph[0], inward)
            graph.append(outward)
        return narrow


def _expose(graph: ir.Graph, names: Sequence[str]) -> dict[str, ir.Value]:
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    chosen = {name: values[name] for name in names}
    graph.outputs.extend([x for x in chosen.values() if not x.is_graph_output()])
    return chosen


def _dequantized(quantizer: ir.Node, codes: ir.Value) -> str:
    """Add the node that undoes a QuantizeLinear, and give the name of its result."""
    assert quantizer.graph is not None
    attributes = {k: x for k, x in quantizer.attributes.items() if k in ("axis", "block_size")}
    node = ir.node("DequantizeLinear", [codes, *quantizer.inputs[1:]], attributes)
    node.outputs[0].name = name = f"{codes.name} as real numbers"
    quantizer.graph.append(node)
    return name


def _given(name: str) -> str:
    return f"{name} as compiled"


def _wide(name: str) -> str:
    return f"{name} as floats"
