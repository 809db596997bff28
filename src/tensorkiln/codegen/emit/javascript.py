"""The JavaScript module that calls a model for WebAssembly, and its types."""

from __future__ import annotations

from typing import Any

from tensorkiln.codegen.emit import wrappers
from tensorkiln.codegen.emit.containers import port_bytes
from tensorkiln.codegen.emit.convention import Parameter, Role, parameters
from tensorkiln.codegen.emit.manifest import Manifest, PortInfo
from tensorkiln.codegen.emit.rendering import render

_ARRAYS = {
    "float32": "Float32Array",
    "float64": "Float64Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}
_PAGE = 1 << 16
# A pointer to the weights, a seed and a counter.
_CONTEXT_BYTES = 24


def file_names(name: str) -> list[str]:
    return [f"{name}.mjs", f"{name}.d.mts"]


def module_texts(manifest: Manifest) -> dict[str, str]:
    """The module takes fresh pages of memory, and lays out the arguments there."""
    end = 0
    # What all entries share, by its role, or for a state with a buffer of its own as "pair NAME".
    layout: dict[str, int] = {}

    def place(size: int) -> int:
        nonlocal end
        start, end = end, end + size + -size % manifest.arena_align
        return start

    def offset(parameter: Parameter) -> int:
        if parameter.role in (Role.DIMS, Role.INPUT, Role.OUTPUT):
            return place(parameter.bytes)
        key = f"pair {parameter.port.c_name}" if parameter.port else parameter.role
        if key not in layout:
            sizes = {Role.ARENA: manifest.arena_bytes, Role.CONTEXT: _CONTEXT_BYTES}
            layout[key] = place(sizes.get(parameter.role, parameter.bytes))
        return layout[key]

    def described(function: Manifest) -> dict[str, Any]:
        placed = [(each, offset(each)) for each in parameters(function)]
        groups = {
            f"{role}s": [_described(x.port, at) for x, at in placed if x.port and x.role is role]
            for role in (Role.INPUT, Role.OUTPUT)
        }
        dims = next((at for each, at in placed if each.role is Role.DIMS), 0)
        return {"function": function, "offsets": [at for _, at in placed], "dims": dims, **groups}

    functions = [described(function) for function in manifest.functions]
    layout["weights"] = place(manifest.weight_bytes * ("weights" in manifest.context))
    values = {"functions": functions, "layout": layout, "pages": -(-end // _PAGE)}
    templates = ("module.mjs", "module.d.mts")
    texts = (render(each, manifest.name, manifest=manifest, **values) for each in templates)
    return dict(zip(file_names(manifest.name), texts, strict=True))


def _described(port: PortInfo, offset: int) -> dict[str, Any]:
    held = wrappers.array_type(port)
    whole = f"{'Int' if held.kind == 'int' else 'Uint'}{held.bits}Array"
    bits, shape = (
        (8, [port_bytes(port)]) if port.container else (port.element_type.bits, port.shape)
    )
    array = _ARRAYS.get(held.name, whole)
    return {"array": array, "bits": bits, "shape": shape, "port": port, "offset": offset}
