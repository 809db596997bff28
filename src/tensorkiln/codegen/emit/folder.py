"""Writing all the files of a compiled model."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.codegen.emit import convention, javascript, weights
from tensorkiln.codegen.emit.descriptions import descriptions, write_texts
from tensorkiln.codegen.emit.entry import PARAMETER, weights_address
from tensorkiln.codegen.emit.interface import CONTEXT_FIELDS, Interface, errors_of
from tensorkiln.codegen.emit.kernels import Call
from tensorkiln.codegen.emit.manifest import (
    FORMAT_VERSION,
    BufferInfo,
    EntryInfo,
    Manifest,
    PortInfo,
    weights_stamp,
)
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.emit.variant import Variant, internal_header, source
from tensorkiln.codegen.plan import Arena
from tensorkiln.codegen.targets import Target
from tensorkiln.errors import ModelError
from tensorkiln.loops.buffers import ALIGNMENT, Scratch
from tensorkiln.loops.program import Program


@dataclass(frozen=True)
class EmitOptions:
    name: str
    threads: int = 1
    weights: str | None = None
    profile: bool = False
    precision: str = "full"


@dataclass(frozen=True)
class Planned:
    """A build for one target, by entry. A build without entries has one, whose name is empty."""

    target: Target
    programs: dict[str, Program] = field(default_factory=dict)
    arenas: dict[str, Arena] = field(default_factory=dict)


def write_folder(
    plans: Sequence[Planned], options: EmitOptions, folder: Path
) -> tuple[Manifest, dict[str, list[Call]]]:
    """Fill an empty folder. The best target comes first, and has the manifest's kernels.

    Also gives the calls of those kernels, by entry.
    """
    name, target = options.name, plans[0].target
    if options.threads > 1 and "pool" in plans[0].programs:
        raise ModelError(f"{name}_pool_run belongs to the threads", "Rename the entry pool.")
    external = weights.stay_in_a_file(plans[0].programs.values(), options.weights, target)
    context = ["weights"] * external + ["parallel_for", "pool"] * (options.threads > 1)
    block = folder / f"{name}.weights"
    replaceable = options.weights == "file"
    interfaces = [Interface(plan.programs, name, context, replaceable) for plan in plans]
    with block.open("w+b") as file:
        file.write(interfaces[0].encodings + bytes(-len(interfaces[0].encodings) % ALIGNMENT))
        writer = weights.WeightWriter(file, replaceable)
        settings = {"alone": len(plans) == 1, "profile": options.profile}
        variants = [
            Variant(plan.target, interface, plan.arenas, writer, **settings)
            for plan, interface in zip(plans, interfaces, strict=True)
        ]
        weight_bytes, digest = writer.finish()
        mode = "file" if external else options.weights or weights.default_mode(weight_bytes, target)
        layout = _layout_of(variants) if weight_bytes and mode != "source" else ""
        stamp = weights_stamp(weight_bytes, layout)
        # It takes the end of the padding, which is read but never used.
        file.seek(weight_bytes - len(stamp))
        file.write(stamp)
    if replaceable and stamp:
        weights.seal(block, stamp)
    declarations = []
    if weight_bytes and not external:
        weights.embed(block, name, mode, digest, target)
        word = "uint64_t" if mode == "source" and target.is_iso_c else "unsigned char"
        declarations.append(f"extern const {word} {name}_weights[]")
    elif not external:
        block.unlink()
        mode = "source"

    interface = variants[0].interface
    calls = {entry: printer.calls for entry, printer in variants[0].printers.items()}
    texts = {}
    if options.threads > 1:
        for part in ("pool.h", "pool.c"):
            texts[f"{name}_{part}"] = render(part, name, threads=options.threads)
    if options.profile:
        declarations.append(f"void {name}_mark(int call)")
        texts[f"{name}_profile.c"] = render("profile.c", name, calls=sum(map(len, calls.values())))
    texts |= _code(variants, declarations, stamp)
    others = [f"{name}.h", f"{name}.json", "CMakeLists.txt", *(x.name for x in folder.iterdir())]
    for_the_web = target.machine == "wasm32"
    others += javascript.file_names(name) * for_the_web

    entries = _entries(variants[0], plans[0].arenas)
    own = entries[0] if not entries[0].name else None
    fullest = max(entries, key=lambda entry: plans[0].arenas[entry.name].size)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        name=name,
        target=",".join(plan.target.name for plan in plans),
        cflags=variants[0].cflags,
        threads=options.threads,
        arena_bytes=max(ALIGNMENT, *(x.size for plan in plans for x in plan.arenas.values())),
        arena_align=ALIGNMENT,
        weight_bytes=weight_bytes,
        weights=mode,
        operations=sum(entry.operations for entry in entries),
        inputs=own.inputs if own else [],
        outputs=own.outputs if own else [],
        states=interface.states,
        dims=own.dims if own else interface.dims,
        context=interface.context,
        errors=errors_of(plans[0].programs.values()),
        kernels=[kernel for entry in entries for kernel in entry.kernels],
        peak=fullest.peak,
        files=sorted([*texts, *others]),
        float_nodes=[node for entry in entries for node in entry.float_nodes],
        weights_layout=layout,
        precision=options.precision,
        stream=own.stream if own else None,
        entries=[] if own else entries,
    )
    if target.address_bits == 32:
        _require_small_addresses(manifest)
    texts[f"{name}.h"] = render(
        "header.h", name, manifest=manifest, interface=interface, context_fields=CONTEXT_FIELDS
    )
    texts |= javascript.module_texts(manifest) if for_the_web else {}
    write_texts(folder, texts | descriptions(manifest))
    return manifest, calls


def _code(variants: Sequence[Variant], declarations: list[str], stamp: bytes) -> dict[str, str]:
    """The kernels, and all the functions that the header declares. The weights end in `stamp`."""
    first, interface = variants[0], variants[0].interface
    name = interface.name
    for other in variants[1:]:
        if other.interface.states != interface.states:
            raise ModelError(
                f"{first.target.name} and {other.target.name} keep the states differently",
                "Compile for each by itself.",
            )
    public = render(
        "entry.c",
        name,
        interface=interface,
        variants=variants,
        io=PARAMETER,
        started=_members_to_start(interface),
        token=sum(each.check.token for each in variants if each.check) % (1 << 64),
        weights=weights_address(interface.functions[0]),
        stamp=stamp,
    )
    if len(variants) == 1:
        return first.texts(declarations, public)
    if convention.members(interface):
        declarations = [*declarations, f"KERNEL void {name}_start_state({name}_state *state)"]
    texts, bodies = {f"{name}.c": source(name, name, [public])}, []
    for variant in variants:
        own = [*map(variant.declaration, variant.interface.functions)]
        texts |= variant.texts([*declarations, *own], variant.definitions)
        bodies += own
    return texts | internal_header(name, name, first.target, [*declarations, *bodies])


def _members_to_start(interface: Interface) -> list[PortInfo]:
    """A cache that starts empty is left alone, so that its pages are not touched."""
    empty = {dim.name for dim in interface.dims if dim.in_struct and dim.min == 0}
    # The caller may end a stream before its first call.
    ends = {x.program.stream.end for x in interface.functions if x.program.stream}
    members = (port for port in convention.members(interface) if port.name not in ends)
    return [x for x in members if x.first or empty.isdisjoint(x.shape)]


def _entries(variant: Variant, arenas: Mapping[str, Arena]) -> list[EntryInfo]:
    entries = []
    for function in variant.interface.functions:
        kernels, arena = variant.printers[function.entry].described, arenas[function.entry]
        entry = EntryInfo(
            name=function.entry,
            inputs=function.inputs,
            outputs=function.outputs,
            states=function.states,
            dims=function.dims,
            errors=errors_of([function.program]),
            operations=sum(kernel.operations for kernel in kernels),
            kernels=kernels,
            peak=[
                BufferInfo(x.name + " (scratch)" * isinstance(x, Scratch), arena.bytes_of(x))
                for x in arena.peak
            ],
            float_nodes=list(function.program.float_nodes),
            stream=function.program.stream,
        )
        entries.append(entry)
    return entries


def _layout_of(variants: Sequence[Variant]) -> str:
    """Builds with the same code pack their weights alike, and may exchange them."""
    ports = (port for function in variants[0].interface.functions for port in function.ports)
    # What the code says of its ports must hold for the weights too.
    stated = (
        repr((x.first, (x.scale, x.zero_point) if x.encoding_at is None else x.encoding_at))
        for x in ports
    )
    code = "\n".join([*stated, *(text for variant in variants for text in variant.code)])
    return hashlib.sha256(code.encode()).hexdigest()[:32]


def _require_small_addresses(manifest: Manifest) -> None:
    needed = manifest.arena_bytes + manifest.weight_bytes + convention.argument_bytes(manifest)
    if needed >= 1 << 31:
        raise ModelError(
            f"the model takes {needed:,} bytes, and the 32-bit indices of {manifest.target} "
            "reach 2 GB",
            "Quantize it, or compile it for smaller sizes.",
        )
