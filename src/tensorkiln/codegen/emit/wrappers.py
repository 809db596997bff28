"""The calling convention as a wrapper in another language sees it.

Such a wrapper owns the arena and the states. Its caller passes inputs and outputs as flat arrays.
"""

from __future__ import annotations

from tensorkiln.codegen.emit.convention import members, pairs, state_struct
from tensorkiln.codegen.emit.manifest import DimInfo, Manifest, PortInfo
from tensorkiln.dtypes import UINT8, DType


def public_functions(manifest: Manifest) -> list[str]:
    """Those that the headers declare."""
    suffixes = ["supported", *["reset"] * bool(members(manifest))]
    suffixes += [f"reset_{port.c_name}" for port in pairs(manifest)]
    suffixes += ["target"] * ("," in manifest.target)
    suffixes += ["check_weights"] * ("weights" in manifest.context)
    if manifest.threads > 1:
        suffixes += [f"pool_{verb}" for verb in ("size", "start", "run", "stop")]
    runs = [f"{function.prefix}_run" for function in manifest.functions]
    return runs + [f"{manifest.name}_{suffix}" for suffix in suffixes]


def array_type(port: PortInfo) -> DType:
    """Narrow floats go as their bits, and packed integers, strings and sequences as bytes."""
    dtype = port.element_type
    if port.container or dtype.is_string or dtype.is_packed:
        return UINT8
    return dtype.carrier if dtype.is_narrow else dtype


def state_dims(function: Manifest) -> list[DimInfo]:
    """A wrapper remembers these from call to call, and passes those that `net_state` does not."""
    names = {size for port in function.states for size in port.shape}
    return [dim for dim in function.dims if dim.name in names]


def state_offset(function: Manifest, state: str) -> int:
    """Where a member of `net_state` starts, in bytes."""
    member = next(port.c_name for port in function.states if port.name == state)
    fields = state_struct(function).fields
    assert fields is not None
    return fields[member][1]
