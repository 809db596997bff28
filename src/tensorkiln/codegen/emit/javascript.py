"""The JavaScript module that calls a model for WebAssembly, and its types."""

from __future__ import annotations

from typing import Any

from tensorkiln.codegen.emit import encoding
from tensorkiln.codegen.emit.containers import port_bytes
from tensorkiln.codegen.emit.convention import Role, members, pairs, parameters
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


def exports(manifest: Manifest) -> list[str]:
    """The C functions that the module calls."""
    suffixes = ["run", *["reset"] * bool(members(manifest))]
    suffixes += [f"reset_{port.c_name}" for port in pairs(manifest) if port.first]
    suffixes += ["check_weights"] * ("weights" in manifest.context)
    return [f"{manifest.name}_{suffix}" for suffix in suffixes]


def module_texts(manifest: Manifest) -> dict[str, str]:
    """The module takes fresh pages of memory, and lays out the arguments there."""
    end = 0

    def place(size: int) -> int:
        nonlocal end
        start, end = end, end + size + -size % manifest.arena_align
        return start

    external = "weights" in manifest.context
    sizes = {Role.ARENA: manifest.arena_bytes, Role.CONTEXT: _CONTEXT_BYTES}
    placed = [(each, place(sizes.get(each.role, each.bytes))) for each in parameters(manifest)]
    layout: dict[str, int] = {each.role: offset for each, offset in placed if each.port is None}
    layout["weights"] = place(manifest.weight_bytes * external)
    groups = {
        f"{role}s": [_described(x.port, at) for x, at in placed if x.port and x.role is role]
        for role in (Role.PAIR, Role.INPUT, Role.OUTPUT)
    }
    values = {
        "manifest": manifest,
        "layout": layout,
        "offsets": [offset for _, offset in placed],
        "pages": -(-end // _PAGE),
        **groups,
    }
    templates = ("module.mjs", "module.d.mts")
    texts = (render(template, manifest.name, **values) for template in templates)
    return dict(zip(file_names(manifest.name), texts, strict=True))


def _described(port: PortInfo, offset: int) -> dict[str, Any]:
    """A type that has no typed array is passed as raw bits or bytes, as in C."""
    dtype, shape = port.element_type, port.shape
    if port.container:
        array, bits, shape = "Uint8Array", 8, [port_bytes(port)]
    elif encoding.is_encoded(dtype):
        array, bits = "Uint8Array", dtype.bits
    else:
        whole = f"{'Int' if dtype.kind == 'int' else 'Uint'}{8 * dtype.size}Array"
        array, bits = _ARRAYS.get(dtype.name, whole), 8 * dtype.size
    return {"array": array, "bits": bits, "shape": shape, "port": port, "offset": offset}
