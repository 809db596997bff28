"""States: an input and the output that is its next value, in one buffer that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.loops.program import Port
from tensorkiln.lower.bindings import Bindings, require_known
from tensorkiln.lower.flow import Region, Value
from tensorkiln.lower.flow.slots import Mark, Slot, overwrite
from tensorkiln.lower.flow.values import span_of
from tensorkiln.te import Dim, Size, Tensor


class States:
    def __init__(self, graph: ir.Graph, bindings: Bindings, region: Region) -> None:
        if not isinstance(bindings.states, Mapping):
            raise ModelError("states must be a dict from an output's name to an input's")
        self._region = region
        self._sources = {name: output for output, name in bindings.states.items()}
        require_known(bindings.states, [value.name or "" for value in graph.outputs], "output")
        require_known(self._sources, [value.name or "" for value in graph.inputs], "input")
        if len(self._sources) < len(bindings.states):
            raise ModelError("two outputs are given as the next value of one input")
        for value in (value for value in graph.inputs if value.name in self._sources):
            if value.name in bindings.consts:
                raise ModelError(f"the input {value.name!r} cannot be both a state and a constant")
            if not isinstance(value.type, ir.TensorType):
                raise UnsupportedError(f"the state {value.name!r} must be a tensor")
        self._slots: list[Slot] = []
        self._mark = Mark.now(region)
        self.ports: list[Port] = []

    def __contains__(self, name: str | None) -> bool:
        return name in self._sources

    def receive(self, tensor: Tensor) -> Tensor:
        """What the graph reads for this input."""
        name = tensor.name
        if tensor.dtype.is_string or tensor.dtype.is_packed:
            raise UnsupportedError(f"the state {name!r} cannot be of type {tensor.dtype}")
        extents = [size if isinstance(size, int) else span_of(size) for size in tensor.shape]
        slot = Slot(tensor.dtype, extents, name, f"the range of that dimension of {name!r}")
        slot.declare(self._region)
        self._slots.append(slot)
        self.ports.append(Port(name, slot.memory, tensor.shape, source=self._sources[name]))
        self._mark = Mark.now(self._region)
        return slot.view(tensor.shape)

    def update(self, results: Mapping[str, Value]) -> None:
        """Write the next values. Nothing may read a state after this."""
        changes = [
            (slot, self._next(port, results))
            for slot, port in zip(self._slots, self.ports, strict=True)
        ]
        with self._region.on_behalf_of("the states"):
            overwrite(self._region, changes, self._mark)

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


def _misfit(port: Port, shape: te.Shape) -> str:
    return (
        f"it has shape {list(port.shape)}, and {port.source!r} has {list(shape)}. For a size that "
        "grows, give a range, such as --dim past=0..512"
    )
