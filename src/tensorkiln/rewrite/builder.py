"""The graph that replaces a match: its values, and the `op` that makes its nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph import Facts, Inference, constant_array
from tensorkiln.graph.building import make_constant, make_node
from tensorkiln.graph.signatures import Signature, first_opset, plain, signature, signature_of
from tensorkiln.graph.symbolic import Shape
from tensorkiln.rewrite.constants import uniform
from tensorkiln.rewrite.notation import Arithmetic, Operators
from tensorkiln.rewrite.rule import Mismatch, require


@dataclass(frozen=True, eq=False)
class Operand(Arithmetic):
    """A value of the graph, as a condition or a replacement sees it."""

    value: ir.Value
    builder: Builder

    @property
    def facts(self) -> Facts:
        return self.builder.facts[self.value]

    @property
    def dtype(self) -> np.dtype[Any] | None:
        dtype = self.facts.dtype
        return dtype.numpy() if dtype else None

    @property
    def shape(self) -> Shape | None:
        """None if even the rank is unknown. Symbolic sizes are equal only if they always are."""
        return self.facts.shape

    @property
    def is_constant(self) -> bool:
        """Unlike `constant`, this reads no data."""
        return self.facts.tensor is not None

    @property
    def constant(self) -> Array | None:
        tensor = self.facts.tensor
        return None if tensor is None else constant_array(tensor)

    @property
    def number(self) -> Any:
        """The number that fills a constant, or None."""
        return uniform(self.facts.tensor)

    @property
    def is_shared(self) -> bool:
        return len(self.value.uses()) + self.value.is_graph_output() > 1

    @property
    def op_type(self) -> str | None:
        """The standard operator that computes the value, if one does."""
        node = self.value.producer()
        return node.op_type if node is not None and node.domain == "" else None

    @property
    def inputs(self) -> list[Operand]:
        node = self.value.producer()
        return [Operand(value, self.builder) for value in (node.inputs if node else ()) if value]

    def argument(self, name: str) -> Any:
        """An attribute or a constant input of the node that computes the value, or its default."""
        node = self.value.producer()
        if node is not None and name in node.attributes:
            return plain(node.attributes[name].value)
        known = None if node is None else signature_of(node, self.builder.facts.opsets)
        if node is None or known is None:
            return None
        given = dict(zip(known.inputs, node.inputs, strict=False)).get(name)
        if given is None:
            return known.defaults.get(name)
        constant = Operand(given, self.builder).constant
        require(constant is not None, f"{name} is not a constant")
        return plain(constant)

    def _apply(self, op_type: str, *inputs: Any) -> Any:
        return self.builder.call(op_type, *inputs)


class Builder(Operators):
    """The `op` that a pattern's `replace` gets. Its nodes are not yet part of any graph.

    An argument is spelled as in the newest opset, or given by name; it becomes an attribute or
    an input as the opset at hand wants it. Numbers take the type of the operands beside them.
    """

    def __init__(self, facts: Inference, opset: int, *, portable: bool = True) -> None:
        self.facts = facts
        self.opset = opset
        self.portable = portable
        """False when only the compiler will read the result, and so any opset will do."""
        self.nodes: list[ir.Node] = []

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        domain, count = keywords.pop("domain", ""), keywords.pop("outputs", None)
        arguments = [*inputs, *keywords.pop("inputs", ())]
        settings = {**keywords.pop("attributes", {}), **keywords}
        version = self._version(domain, op_type)
        known = signature(domain, op_type, version)
        if known:
            arguments, settings = known.respelled(arguments, settings, _constant_for)
        values = self._values(known, arguments)
        node = make_node(op_type, values, settings, count or 1, domain=domain, opset=version)
        node.version = None if self.portable else version
        self.nodes.append(node)
        complaint = self.facts.visit(node)
        require(complaint is None, f"the new {op_type} would not be valid: {complaint}")
        outputs = tuple(Operand(value, self) for value in node.outputs)
        return outputs if count else outputs[0]

    def operand(self, value: ir.Value) -> Operand:
        return Operand(value, self)

    def constant(self, data: Any, dtype: Any = None) -> Operand:
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            natural = np.asarray(data).dtype if np.size(data) else np.dtype(np.int64)
            dtype = np.float32 if natural.kind == "f" else natural
        with np.errstate(over="ignore"):
            return Operand(make_constant(np.asarray(data).astype(dtype or data.dtype)), self)

    def discard(self) -> None:
        for node in self.nodes:
            detach(node)

    def _version(self, domain: str, op_type: str) -> int:
        if domain:
            return self.facts.opsets.get(domain, 1)
        first = first_opset(op_type, self.opset)
        if first is None:
            raise ValueError(f"ONNX has no operator {op_type}; give the domain of one of your own")
        available = first == self.opset or not self.portable
        require(available, f"{op_type} needs opset {first}. Add --opset {first}.")
        return first

    def _values(self, known: Signature | None, arguments: Sequence[Any]) -> list[ir.Value | None]:
        variables = [known and known.input_type(position) for position in range(len(arguments))]
        values: list[ir.Value | None] = []
        for argument, variable in zip(arguments, variables, strict=True):
            if argument is not None and not isinstance(argument, Operand):
                peers = [
                    peer.dtype
                    for peer, other in zip(arguments, variables, strict=True)
                    if known and isinstance(peer, Operand) and other == variable
                ]
                dtype = next((dtype for dtype in peers if dtype is not None), None)
                if peers and dtype is None:
                    raise Mismatch("the element type is not known")
                argument = self.constant(argument, dtype)
            values.append(None if argument is None else argument.value)
        return values


def detach(node: ir.Node) -> None:
    """Stop a node from counting as a user of its inputs."""
    node.resize_inputs(0)


def _constant_for(name: str, given: Any) -> Any:
    if not isinstance(given, Operand):
        return given
    require(given.is_constant, f"this opset wants a constant for {name}")
    return given.constant
