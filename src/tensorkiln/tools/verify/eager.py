"""PyTorch itself, called by the names of the graph that was exported from it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tensorkiln.dtypes import Array
from tensorkiln.importers.pytorch import capture, tensors
from tensorkiln.importers.states import OwnState
from tensorkiln.tools.peers import PeerError, Runner, Values


class Eager:
    """The graph's inputs and outputs are in the order of the flattened arguments and results."""

    def __init__(
        self,
        graph: ir.Graph,
        states: Mapping[str, OwnState],
        source: object,
        args: object,
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._states = states
        sources = {state.source for state in states.values()}
        self._outputs = [x.name or "" for x in graph.outputs if x.name not in sources]
        if isinstance(source, torch.nn.Module):
            self._original, self._module = source, capture.after_own_eval(source)
            positional = () if args is None else args if isinstance(args, tuple | list) else (args,)
            self._leaves, self._tree = pytree.tree_flatten((tuple(positional), dict(kwargs or {})))
        else:
            program = capture.program_of(source)
            self._original = self._module = program.module()
            self._leaves, self._tree = _examples(program), program.call_spec.in_spec
        inputs = [value for value in graph.inputs if value.name not in states]
        self._places = dict(_places(inputs, self._leaves))

    def start(self) -> Runner:
        """Calls go to a copy, so the user's module keeps its states and its mode."""
        module = self._copy()
        return lambda values: self._call(module, values)

    def _copy(self) -> torch.nn.Module:
        # Parameters are shared, unless calls change them.
        parameters = self._module.named_parameters()
        shared: dict[int, Any] = {id(x): x for name, x in parameters if name not in self._states}
        # PyTorch refuses to copy a computed tensor, such as a weight under `weight_norm`.
        for each in self._module.modules():
            for x in pytree.tree_leaves(vars(each)):
                if isinstance(x, torch.Tensor) and not x.is_leaf:
                    shared[id(x)] = x.detach().clone()
        # Copying an exported program touches parts that PyTorch itself has deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module = copy.deepcopy(self._module, shared)
        for each in module.modules():
            each.training = False
        return module

    def _call(self, module: torch.nn.Module, values: Values) -> dict[str, Any]:
        leaves = list(self._leaves)
        for name, place in self._places.items():
            array = np.array(values[name])
            leaves[place] = tensors.from_array(array) if _is_tensor(leaves[place]) else array.item()
        given = [(x, x._version) for x in leaves if isinstance(x, torch.Tensor)]
        args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        with torch.no_grad(), capture.in_eval_mode(self._original):
            returned = pytree.tree_leaves(module(*args, **kwargs))
        results = [x for x in returned if isinstance(x, torch.Tensor | int | float)]
        # An input that the call changes in place is an output too.
        results += [x for x, old in given if x._version != old and all(x is not y for y in results)]
        if len(results) != len(self._outputs):
            counts = f"{len(results)} results, and the compiled model {len(self._outputs)}"
            raise PeerError(f"pytorch gives {counts}")
        outputs = dict(zip(self._outputs, map(_as_array, results), strict=True))
        for name, buffer in module.named_buffers():
            if name in self._states:
                outputs[self._states[name].source] = _as_array(buffer)
        return outputs


def _examples(program: ExportedProgram) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]


def _places(inputs: list[ir.Value], leaves: list[Any]) -> Iterator[tuple[str, int]]:
    """Each input's place among the leaves. An example's integer is an input only if it varies."""
    certain = [_is_tensor(x) or isinstance(x, tensors.SYMBOLIC) for x in leaves]
    spare, waiting = len(inputs) - sum(certain), list(inputs)
    for place, leaf in enumerate(leaves):
        varies = spare > 0 and type(leaf) is int and waiting[0].shape == ()
        if certain[place] or varies:
            spare -= varies
            yield waiting.pop(0).name or "", place


def _is_tensor(example: Any) -> bool:
    return isinstance(example, torch.Tensor | np.ndarray)


def _as_array(result: torch.Tensor | float) -> Array:
    if isinstance(result, torch.Tensor):
        return tensors.to_array(result).copy()
    return np.array(result, tensors.type_of(result).numpy())
