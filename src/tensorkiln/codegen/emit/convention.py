"""The calling convention: the parameters of a model's function, and the layout of its state.

The header, Python, JavaScript, the testbench and the emulators' driver all follow this one list.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tensorkiln.codegen.emit.containers import port_bytes
from tensorkiln.codegen.emit.manifest import DimInfo, Manifest, PortInfo

_WORD = 8
# In `net_state`, a size that no call has fixed yet, since only other entries have run.
OPEN = -1


class Described(Protocol):
    """A function's interface, as a manifest has it."""

    @property
    def whole(self) -> Described: ...
    @property
    def context(self) -> Sequence[str]: ...
    @property
    def dims(self) -> Sequence[DimInfo]: ...
    @property
    def states(self) -> Sequence[PortInfo]: ...
    @property
    def inputs(self) -> Sequence[PortInfo]: ...
    @property
    def outputs(self) -> Sequence[PortInfo]: ...


class Role(enum.StrEnum):
    """In the order of the parameters. Each is a pointer."""

    ARENA = "arena"
    CONTEXT = "context"
    DIMS = "dims"
    # The struct `net_state`.
    STATE = "state"
    # A state with a buffer of its own.
    PAIR = "pair"
    INPUT = "input"
    OUTPUT = "output"


@dataclass(frozen=True)
class Parameter:
    role: Role
    # Of what it points to. The arena's and the context's are not stated here.
    bytes: int = 0
    alignment: int = _WORD
    port: PortInfo | None = None

    @property
    def holds_data(self) -> bool:
        """Whether the caller passes data in it, as in all but the arena and the context."""
        return self.role not in (Role.ARENA, Role.CONTEXT)


def parameters(function: Described) -> list[Parameter]:
    found = [Parameter(Role.ARENA)]
    if function.context:
        found.append(Parameter(Role.CONTEXT))
    if function.dims:
        found.append(Parameter(Role.DIMS, _WORD * len(function.dims)))
    if members(function):
        found.append(Parameter(Role.STATE, state_struct(function).itemsize))
    groups = {Role.PAIR: pairs(function), Role.INPUT: function.inputs}
    for role, ports in (*groups.items(), (Role.OUTPUT, function.outputs)):
        found += [Parameter(role, port_bytes(port), _alignment(port), port) for port in ports]
    return found


def members(function: Described) -> list[PortInfo]:
    """Those of its states that are in `net_state`."""
    return [port for port in function.states if port.in_struct]


def pairs(function: Described) -> list[PortInfo]:
    """The states that have a parameter each."""
    return [port for port in function.states if not port.in_struct]


def member_dims(function: Described) -> list[DimInfo]:
    """The varying sizes of its members, which `net_state` records."""
    names = {size for port in members(function) for size in port.shape}
    return [dim for dim in function.dims if dim.name in names]


def state_struct(function: Described) -> np.dtype[Any]:
    """`net_state`, which all entries share. The tensors come first, to have its alignment."""
    build = function.whole
    fields: list[Any] = [
        (port.c_name, port.element_type.numpy, (max(port.capacity, 1),)) for port in members(build)
    ]
    fields += [("dims", np.int64, (len(member_dims(build)),)), ("started", np.int64)]
    return np.dtype(fields, align=True)


def argument_bytes(function: Manifest) -> int:
    """What the caller provides for the states, and for the inputs and outputs of one call."""
    kept = (each for each in parameters(function) if each.role in (Role.STATE, Role.PAIR))
    passed = (sum(map(port_bytes, each.inputs + each.outputs)) for each in function.functions)
    return sum(each.bytes for each in kept) + max(passed)


def _alignment(port: PortInfo) -> int:
    return _WORD if port.container else 4 if port.max_string else port.element_type.size
