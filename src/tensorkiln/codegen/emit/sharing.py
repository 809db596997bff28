"""What the entries of a build must agree on, to share their states."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.codegen.emit.convention import Described
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.errors import ModelError


def check_shared_states(functions: Mapping[str, Described]) -> None:
    known: dict[tuple[str, str], tuple[str, object]] = {}
    for entry, function in functions.items():
        for port in function.states:
            for aspect, value in _aspects(port, function).items():
                first, expected = known.setdefault((port.name, aspect), (entry, value))
                if value != expected:
                    both = f": {expected} and {value}" * isinstance(value, str)
                    raise ModelError(
                        f"the entries {first} and {entry} share the state {port.name!r}, but "
                        f"disagree on its {aspect}{both}",
                        "Make them agree, or give the two states different names.",
                    )
    _check_sizes(functions)


def _aspects(port: PortInfo, function: Described) -> dict[str, object]:
    ranges = {dim.name: f"{dim.name}={dim.min}..{dim.max}" for dim in function.dims}
    shape = ", ".join(ranges[x] if isinstance(x, str) else str(x) for x in port.shape)
    return {
        "type and shape": f"{port.dtype}[{shape}]",
        **({"scale and zero point": str((port.scale, port.zero_point))} if port.scale else {}),
        "first value": port.first_bytes,
        "place": "in the struct" if port.in_struct else "in a buffer of its own",
    }


def _check_sizes(functions: Mapping[str, Described]) -> None:
    """A size is recorded once, so an entry that changes it must write every state that has it."""
    states = {port.name: port for function in functions.values() for port in function.states}
    for entry, function in functions.items():
        own = {port.name for port in function.states}
        for dim in (dim for dim in function.dims if dim.updated):
            if others := [x for x in states if x not in own and dim.name in states[x].shape]:
                raise ModelError(
                    f"the entry {entry} changes {dim.name}, which is also a size of "
                    f"{others[0]!r}, a state that it does not have",
                    "Give the sizes of separate states different names.",
                )
