"""Which of a module's calls each value and node of its ONNX graph comes from.

The module is exported with every call's operands and results as further outputs, which shows their
values in the graph. That graph is then prepared as `quantize` prepares it. A node of the result
stands for the calls between its own value and the nearest values before it that rewriting has left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import BoundArguments
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from tensorkiln.dtypes import Array
from tensorkiln.graph.normalize import remove_dead_nodes
from tensorkiln.graph.signatures import subgraphs
from tensorkiln.importers import pytorch
from tensorkiln.nn.batches import copied_arguments, inference_copy
from tensorkiln.nn.interception import RETURN, Invocation, Opened, Site, intercept
from tensorkiln.rewrite.editor import successor
from tensorkiln.tools.quantize import preparation
from tensorkiln.tools.quantize.graphs import array_of, is_constant, kind_of, name_of, values_by_name
from tensorkiln.tools.quantize.settings import Settings

_PROBES = "probed_tensors"


@dataclass(eq=False)
class Call:
    """A call of a PyTorch function, as it was made on the example."""

    site: Site
    invocation: Invocation
    # The positions of the operands that it changes, or that are changed through a view it gives.
    written: set[int] = field(default_factory=set)
    readers: list[Operand] = field(default_factory=list)
    # The graph's names for the float32 operands that depend on an input, and for the results.
    reads: dict[int, str] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    # The other float32 operands.
    constants: dict[int, Array] = field(default_factory=dict)

    @property
    def passes_on(self) -> bool:
        """Whether it leaves no node, as dropout does."""
        return len(self.results) == 1 and self.results == [*self.reads.values()]


class Operand(NamedTuple):
    call: Call
    position: int

    @property
    def example(self) -> Tensor:
        tensor: Tensor = self.call.invocation.operands[self.position]
        return tensor


# A call, and the position of an operand, or None for a result.
_Probe: TypeAlias = tuple[Call, int | None]


class Correspondence:
    """`model` is the module's graph as `quantize` prepares it, and `placement` is that graph's."""

    def __init__(
        self, module: Module, example: BoundArguments, opened: Opened, settings: Settings
    ) -> None:
        self.calls = _recorded(module, example, opened)
        self.model, probes = _exported(module, example, opened, self.calls)
        values = _without_probes(self.model.graph, len(probes))
        varying = _dependent_on_inputs(self.model.graph)
        remove_dead_nodes(self.model.graph)
        # Rewriting may give the graph's constants other elements.
        arrays = {value: array_of(value) for value in values if is_constant(value)}
        self.placement = preparation.prepare(self.model, settings)
        for (call, position), value in zip(probes, values, strict=True):
            if position is None:
                call.results.append(name_of(successor(value)))
            elif value in varying:
                call.reads[position] = name_of(successor(value))
            elif value in arrays:
                call.constants[position] = arrays[value]
            else:
                call.constants[position] = Operand(call, position).example.numpy(force=True)
        self._left = values_by_name(self.model.graph)
        self._producers: dict[str, Call] = {}
        self._reads: dict[str, list[Operand]] = {}
        for call in self.calls.values():
            for position, name in call.reads.items():
                self._reads.setdefault(name, []).append(Operand(call, position))
            for name in {*call.results} - {*call.reads.values()}:
                self._producers.setdefault(name, call)

    def reads_of(self, name: str) -> list[Operand]:
        """Where the module reads the value, in the order of the calls."""
        return self._reads.get(name, [])

    def calls_of(self, node: ir.Node | None) -> list[Call]:
        """The calls that the node stands for or is a part of, from the last to the first."""
        calls = [*filter(None, [self._nearest_call(node)])]
        for call in calls:
            gone = [name for name in call.reads.values() if name not in self._left]
            earlier = dict.fromkeys(filter(None, map(self._producers.get, gone)))
            calls += [each for each in earlier if each not in calls]
        return calls

    def _nearest_call(self, node: ir.Node | None) -> Call | None:
        values = list(node.outputs) if node is not None else []
        for value in values:
            if value.name in self._producers:
                return self._producers[name_of(value)]
            values += [x for reader in value.consumers() for x in reader.outputs if x not in values]
        return None


def _floats(leaves: list[Any]) -> Iterator[tuple[int, Tensor]]:
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.dtype == torch.float32:
            yield position, leaf


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _recorded(module: Module, example: BoundArguments, opened: Opened) -> dict[Site, Call]:
    """The calls that give or change a tensor, in their order."""
    calls: dict[Site, Call] = {}
    # By identity, which holds because the tensor is kept alive beside its call.
    sources: dict[int, tuple[Tensor, Call]] = {}
    views: list[tuple[Operand, int]] = []

    def record(site: Site, invocation: Invocation) -> Any:
        call, operands = Call(site, invocation), dict(_floats(invocation.operands))
        versions = {position: x._version for position, x in operands.items()}
        result = invocation()
        call.written = {n for n, x in operands.items() if x._version != versions[n]}
        if not call.written and not pytree.tree_any(torch.is_tensor, result):
            return result
        if any(result is x for x in operands.values()):
            result = result.view_as(result)
        results = [x for _, x in _floats(pytree.tree_leaves(result))]
        for position, x in operands.items():
            if id(x) in sources:
                sources[id(x)][1].readers.append(Operand(call, position))
            if site is not RETURN and any(_share_memory(x, each) for each in results):
                views.append((Operand(call, position), x._version))
        sources.update({id(x): (x, call) for x in results})
        calls[site] = call
        return result

    with torch.no_grad():
        intercept(inference_copy(module), *copied_arguments(example), opened, record)
    for operand, version in views:
        if operand.example._version != version:
            operand.call.written.add(operand.position)
    return calls


class _Probing(Module):
    """Exports as `module` does, and `run` adds the probes."""

    def __init__(self, module: Module, run: Callable[[Module, Any, Any], Any]) -> None:
        super().__init__()
        self.module, self.run = module, run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.module, args, kwargs)


def _exported(
    module: Module, example: BoundArguments, opened: Opened, calls: dict[Site, Call]
) -> tuple[ir.Model, list[_Probe]]:
    """The model, with one more output for each probe."""
    probes: list[_Probe] = []

    def run(module: Module, args: Any, kwargs: Any) -> dict[str, Any]:
        tensors: list[Tensor] = []
        probes.clear()

        def probe(site: Site, invocation: Invocation) -> Any:
            if site not in calls:
                return invocation()
            # Copies leave no node, and are safe from later changes in place.
            before = [(n, x.clone()) for n, x in _floats(invocation.operands)]
            result = invocation()
            after = [(None, x.clone()) for _, x in _floats(pytree.tree_leaves(result))]
            for position, tensor in (*before, *after):
                probes.append((calls[site], position))
                tensors.append(tensor)
            return result

        return {"output": intercept(module, args, kwargs, opened, probe), _PROBES: tensors}

    probing = _Probing(inference_copy(module), run)
    return pytorch.export(probing, *copied_arguments(example)), probes


def _without_probes(graph: ir.Graph, count: int) -> list[ir.Value]:
    """Take the probes off the graph's outputs, and give the values that they saw."""
    outputs = {value.name: value for value in graph.outputs}
    probes = [outputs.pop(f"{_PROBES}_{number}") for number in range(count)]
    graph.outputs[:] = list(outputs.values())
    return [*map(_behind_identity, probes)]


def _behind_identity(value: ir.Value) -> ir.Value:
    node = value.producer()
    return (node.inputs[0] or value) if node and kind_of(node) == "Identity" else value


def _dependent_on_inputs(graph: ir.Graph) -> set[ir.Value]:
    found = set(graph.inputs)
    for node in graph:
        if subgraphs(node) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
