"""Writing all the files of a compiled model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.codegen.emit import javascript, weights
from tensorkiln.codegen.emit.convention import argument_bytes
from tensorkiln.codegen.emit.entry import EntryPrinter
from tensorkiln.codegen.emit.interface import CONTEXT_FIELDS, Interface
from tensorkiln.codegen.emit.kernels import Call, Function
from tensorkiln.codegen.emit.manifest import FORMAT_VERSION, BufferInfo, Manifest, weights_stamp
from tensorkiln.codegen.emit.preamble import Preamble, support_text
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.plan import Arena
from tensorkiln.codegen.targets import Target, resolve
from tensorkiln.errors import ModelError
from tensorkiln.loops.buffers import ALIGNMENT, Scratch
from tensorkiln.loops.program import Program

# Sources are split at about this size, so that they compile in parallel. A header of intrinsics
# takes each file as long as the first size does.
_FILE_BYTES, _FILE_BYTES_WITH_HEADERS = 40_000, 150_000


@dataclass(frozen=True)
class EmitOptions:
    name: str
    target: Target
    threads: int = 1
    weights: str | None = None
    profile: bool = False
    precision: str = "full"


def write_folder(
    program: Program, arena: Arena, options: EmitOptions, folder: Path
) -> tuple[Manifest, list[Call]]:
    """Fill an empty folder. There is a call for each of the manifest's kernels."""
    wish = (
        "file"
        if weights.stay_in_a_file(program, options.weights, options.target)
        else options.weights
    )
    name, target = options.name, options.target
    context = ["weights"] * (wish == "file")
    context += ["parallel_for", "pool"] * (options.threads > 1)
    interface = Interface(program, name, context)
    preamble = Preamble(target)
    block = folder / f"{name}.weights"
    with block.open("wb") as file:
        writer = weights.WeightWriter(file)
        entry = EntryPrinter(interface, arena, preamble, writer, options.profile)
        body = entry.body()
        weight_bytes, digest = writer.finish()
    mode = wish or weights.default_mode(weight_bytes, target)
    has_file = weight_bytes and mode != "source"
    layout = _layout_of(entry.kernels.functions, body, target) if has_file else ""
    stamp = weights_stamp(weight_bytes, layout)
    with block.open("r+b") as stamped:
        # It takes the end of the padding, which is read but never used.
        stamped.seek(weight_bytes - len(stamp))
        stamped.write(stamp)
    declarations = [function.declaration for function in entry.kernels.functions]
    if weight_bytes and mode != "file":
        weights.embed(block, name, mode, digest, target)
        word = "uint64_t" if mode == "source" and target.is_iso_c else "unsigned char"
        declarations.append(f"extern const {word} {name}_weights[]")
    elif mode != "file":
        block.unlink()
        mode = "source"
    file_bytes = _FILE_BYTES_WITH_HEADERS if preamble.reads_headers else _FILE_BYTES
    run = entry.definitions(body, target, stamp)
    texts = _sources(name, entry.kernels.functions, run, file_bytes)
    if options.threads > 1:
        for part in ("pool.h", "pool.c"):
            texts[f"{name}_{part}"] = render(part, name, threads=options.threads)
    if options.profile:
        declarations.append(f"void {name}_mark(int call)")
        texts[f"{name}_profile.c"] = render("profile.c", name, calls=len(entry.calls))
    prelude = support_text("plain_prelude.h" if target.is_iso_c else "vector_prelude.h")
    texts[f"{name}_kernels.h"] = render(
        "kernels.h", name, prelude=prelude, preamble=preamble.text, declarations=declarations
    )
    others = [f"{name}.h", f"{name}.json", "CMakeLists.txt", *(x.name for x in folder.iterdir())]
    for_the_web = target.machine == "wasm32"
    others += javascript.file_names(name) * for_the_web
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        name=name,
        target=target.name,
        cflags=target.cflags,
        threads=options.threads,
        arena_bytes=max(arena.size, ALIGNMENT),
        arena_align=ALIGNMENT,
        weight_bytes=weight_bytes,
        weights=mode,
        operations=sum(call.operations for call in entry.calls),
        inputs=interface.inputs,
        outputs=interface.outputs,
        states=interface.states,
        dims=interface.dims,
        context=interface.context,
        errors=interface.errors,
        kernels=entry.calls,
        peak=[
            BufferInfo(x.name + " (scratch)" * isinstance(x, Scratch), arena.bytes_of(x))
            for x in arena.peak
        ],
        files=sorted([*texts, *others]),
        float_nodes=list(program.float_nodes),
        weights_layout=layout,
        precision=options.precision,
    )
    if target.is_bare:
        _require_small_addresses(manifest)
    texts[f"{name}.h"] = render(
        "header.h",
        name,
        manifest=manifest,
        parameters=interface.declarations(),
        c_type=interface.element_type,
        context_fields=CONTEXT_FIELDS,
    )
    texts |= javascript.module_texts(manifest) if for_the_web else {}
    write_texts(folder, texts | descriptions(manifest))
    return manifest, entry.kernels.calls


def _layout_of(functions: Sequence[Function], body: Sequence[str], target: Target) -> str:
    """Builds with the same code pack their weights alike, and may exchange them."""
    code = "\n".join([target.name, *(function.definition for function in functions), *body])
    return hashlib.sha256(code.encode()).hexdigest()[:32]


def _require_small_addresses(manifest: Manifest) -> None:
    needed = manifest.arena_bytes + manifest.weight_bytes + argument_bytes(manifest)
    if needed >= 1 << 31:
        raise ModelError(
            f"the model takes {needed:,} bytes, and the 32-bit indices of {manifest.target} "
            "reach 2 GB",
            "Quantize it, or compile it for smaller sizes.",
        )


def descriptions(manifest: Manifest) -> dict[str, str]:
    """The manifest and the CMake file, which list the other files."""
    testbench = any(file.startswith("testbench/") for file in manifest.files)
    bare = resolve(manifest.target).is_bare
    cmake = render(
        "CMakeLists.txt", manifest.name, manifest=manifest, testbench=testbench, bare=bare
    )
    document = json.dumps(manifest.as_json(), indent=2) + "\n"
    return {"CMakeLists.txt": cmake, f"{manifest.name}.json": document}


def write_texts(folder: Path, texts: dict[str, str]) -> None:
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8", newline="\n")


def _sources(name: str, functions: Sequence[Function], run: str, size: int) -> dict[str, str]:
    definitions = [function.definition for function in functions]
    total, done = sum(map(len, definitions)), 0
    groups: list[list[str]] = [[] for _ in range(total // size + 1)]
    for definition in definitions:
        groups[(done + len(definition) // 2) * len(groups) // total].append(definition)
        done += len(definition)
    parts = [group for group in groups if group] or [[]]
    parts[-1].append(run)
    files = [*(f"{name}_kernels_{number}.c" for number in range(1, len(parts))), f"{name}.c"]
    opening = f'/* The model {name}. Generated by Tensorkiln. */\n#include "{name}_kernels.h"\n'
    return {file: "\n".join([opening, *part]) for file, part in zip(files, parts, strict=True)}
