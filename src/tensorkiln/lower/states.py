"""States: an input and the output that is its next value, in one buffer that the caller owns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers.states import recorded
from tensorkiln.loops.program import Port
from tensorkiln.lower.bindings import Bindings, require_known
from tensorkiln.lower.flow import Region, Value
from tensorkiln.lower.flow.slots import Mark, Slot, overwrite
from tensorkiln.lower.flow.values import span_of
from tensorkiln.te import Dim, Size, Tensor


@dataclass(frozen=True)
class Pairing:
    # The output that is the state's next value.
    source: str
    first: Array | None
    in_struct: bool


def pairings(model: ir.Model, bindings: Bindings) -> dict[str, Pairing]:
    """The model's states, by the name of their input.

    A pair that is named in full overrules a pattern, and a pattern the model's own declaration.
    """
    inputs = [value.name or "" for value in model.graph.inputs]
    outputs = [value.name or "" for value in model.graph.outputs]
    matched, named = requested_pairs(bindings.states, outputs, inputs)
    sources = _by_input(matched) | _by_input(named)
    if fixed := [name for name in sources if name in bindings.consts]:
        raise ModelError(f"the input {fixed[0]!r} cannot be both a state and a constant")

    # A tool that cuts a graph may keep the metadata of states that are gone.
    own = {name: x for name, x in recorded(model).items() if name in inputs}
    for name, state in own.items():
        if state.source in outputs and name not in bindings.consts:
            sources.setdefault(name, state.source)
    apart = {name for _, name in named}
    return {
        name: Pairing(source, own[name].first if name in own else None, name not in apart)
        for name, source in sources.items()
    }


def requested_pairs(
    options: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The outputs and inputs that patterns pair, and those that are named in full."""
    if not isinstance(options, Mapping) or not all(
        isinstance(name, str) for pair in options.items() for name in pair
    ):
        raise ModelError("states must be a dict from an output's name to an input's")
    matched: list[tuple[str, str]] = []
    named: list[tuple[str, str]] = []
    for output, name in options.items():
        if found := matches(output, name, outputs, inputs):
            is_literal = found == [(output, name)]
            (named if is_literal else matched).extend(found)
        elif "*" in output + name:
            raise ModelError(
                f"the state {output}={name} matches no output with an input",
                f"The model has the outputs {', '.join(map(repr, outputs))} and the inputs "
                f"{', '.join(map(repr, inputs))}.",
            )
        else:
            require_known([output], outputs, "output")
            require_known([name], inputs, "input")
    return matched, named


def matches(
    output: str, name: str, outputs: Sequence[str], inputs: Sequence[str]
) -> list[tuple[str, str]]:
    """The pairs that a pattern stands for. Each `*` is the same text on both sides."""
    if output in outputs and name in inputs:
        return [(output, name)]
    if output.count("*") != name.count("*"):
        raise ModelError(f"the two sides of the state {output}={name} must have equally many *")
    expression = re.compile("(.*)".join(map(re.escape, output.split("*"))), re.DOTALL)

    def candidates() -> Iterator[tuple[str, str]]:
        for match in filter(None, map(expression.fullmatch, outputs)):
            parts = zip(name.split("*"), [*match.groups(), ""], strict=True)
            yield match[0], "".join(fixed + text for fixed, text in parts)

    return [pair for pair in candidates() if pair[1] in inputs]


def _by_input(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for output, name in pairs:
        if sources.setdefault(name, output) != output:
            raise ModelError(
                f"two outputs, {sources[name]!r} and {output!r}, are given as the next value "
                f"of {name!r}"
            )
    return sources


class States:
    def __init__(self, model: ir.Model, bindings: Bindings, region: Region) -> None:
        self._region = region
        self._pairings = pairings(model, bindings)
        self.sources = {pairing.source for pairing in self._pairings.values()}
        for value in model.graph.inputs:
            if value.name in self and not isinstance(value.type, ir.TensorType):
                raise UnsupportedError(f"the state {value.name!r} must be a tensor")
        self._slots: list[Slot] = []
        self._mark = Mark.now(region)
        self.ports: list[Port] = []

    def __contains__(self, name: str | None) -> bool:
        return name in self._pairings

    def receive(self, tensor: Tensor) -> Tensor:
        """What the graph reads for this input."""
        name = tensor.name
        if tensor.dtype.is_string or tensor.dtype.is_packed:
            raise UnsupportedError(f"the state {name!r} cannot be of type {tensor.dtype}")
        extents = [size if isinstance(size, int) else span_of(size) for size in tensor.shape]
        slot = Slot(tensor.dtype, extents, name, f"the range of that dimension of {name!r}")
        slot.declare(self._region)
        self._slots.append(slot)
        pairing = self._pairings[name]
        if pairing.first is not None:
            _check_first_value(tensor, pairing.first)
        self.ports.append(Port(name, slot.memory, tensor.shape, **vars(pairing)))
        self._mark = Mark.now(self._region)
        return slot.view(tensor.shape)

    def update(self, results: Mapping[str, Value]) -> None:
        """Write the next values. Nothing may read a state after this."""
        changes = [
            (slot, self._next(port, results))
            for slot, port in zip(self._slots, self.ports, strict=True)
        ]
        with self._region.on_behalf_of("the states"):
            overwrite(self._region, changes, self._mark, atomic=True)

    def next_sizes(self, results: Mapping[str, Value]) -> dict[Size, Dim]:
        """The dimensions that a call changes, each with its next value."""
        sizes: dict[Size, Dim] = {}
        for port in self.ports:
            shape = self._next(port, results).shape
            with self._region.on_behalf_of(f"the state {port.name!r}"):
                for old, new in zip(port.shape, shape, strict=True):
                    if isinstance(old, Size):
                        te.require(new >= old.lo, f"{old.name} must stay at least {old.lo}")
                        what = f"the next values of {old.name}"
                        te.require_equal(sizes.setdefault(old, new), new, what)
                    else:
                        te.require(te.equal(old, new), _misfit(port, shape))
        return {old: new for old, new in sizes.items() if new is not old}

    def _next(self, port: Port, results: Mapping[str, Value]) -> Tensor:
        value = results[port.source]
        wanted = port.dtype, len(port.shape)
        if not isinstance(value, Tensor) or (value.dtype, value.rank) != wanted:
            raise ModelError(
                f"the output {port.source!r} must have the type and the rank of its state, "
                f"{port.name!r}: {port.dtype}{list(port.shape)}"
            )
        return value


def _check_first_value(state: Tensor, first: Array) -> None:
    largest = tuple(map(te.upper, state.shape))
    try:
        fits = np.broadcast_to(first, largest).dtype == state.dtype.numpy
    except ValueError:
        fits = False
    if not fits:
        raise ModelError(
            f"the state {state.name!r} is {state.dtype}{list(state.shape)}, but the model starts "
            f"it as {first.dtype}{list(first.shape)}",
            "Keep its type and its shape.",
        )


def _misfit(port: Port, shape: te.Shape) -> str:
    return (
        f"it has shape {list(port.shape)}, and {port.source!r} has {list(shape)}. For a size that "
        "grows, give a range, such as --dim past=0..512"
    )
