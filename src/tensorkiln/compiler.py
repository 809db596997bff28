"""The way through: a model is loaded, rewritten, lowered, planned and printed as C."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from tensorkiln import graph, limits, rewrite
from tensorkiln.codegen import plan
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.folder import EmitOptions, Planned, write_folder
from tensorkiln.codegen.schedules import Machine
from tensorkiln.importers import pytorch
from tensorkiln.importers.entries import Sources, load_entries, within
from tensorkiln.loops.program import Program
from tensorkiln.loops.show import show
from tensorkiln.lower import lower, ops
from tensorkiln.lower.bindings import forget_overridden_sizes
from tensorkiln.lower.entries import join
from tensorkiln.lower.placeholders import fill_placeholders
from tensorkiln.lower.streaming import streamed
from tensorkiln.options import Observer, Options, Plan
from tensorkiln.rewrite.patterns import identities
from tensorkiln.runtime import Model, cache
from tensorkiln.runtime.keys import key_of

_NOTES = "notes.txt"


def compile_model(source: Sources, options: Options, observer: Observer) -> Model:
    """Load a model and write its C into the cache. The C compiler runs at the first call."""

    def fill(folder: Path) -> None:
        notes: list[str] = []
        observer.progress("Reading the model")
        with _collecting_seldom():
            models = load_entries(source, options.replaceable)
            compile_graphs(models, options, folder, replace(observer, note=notes.append))
        (folder / _NOTES).write_text(json.dumps(notes))

    folder = cache.entry(None if observer.dump else _key(source, options), fill)
    # Windows cannot replace or delete a file while a dead graph still maps its weights.
    if os.name == "nt":
        gc.collect()
    for note in json.loads((folder / _NOTES).read_text()):
        observer.note(note)
    return Model(folder, Manifest.find(folder))


def compile_graph(model: ir.Model, options: Options, folder: Path, observer: Observer) -> Manifest:
    graph.normalize(model)
    return compile_graphs({"": model}, options, folder, observer)


def compile_graphs(
    models: Mapping[str, ir.Model], options: Options, folder: Path, observer: Observer
) -> Manifest:
    """The graphs are normalized, and named by entry. A build without entries has the empty name."""
    programs, shared = {}, replace(options.bindings, replaceable=options.replaceable)
    for entry, bindings in join(models, shared).items():
        with within(entry):
            own = replace(options, bindings=bindings)
            programs[entry] = _lowered(models[entry], own, observer.about(entry), entry)
    return compile_programs(programs, options, folder, observer)


def _lowered(model: ir.Model, options: Options, observer: Observer, entry: str) -> Program:
    observer.progress("Rewriting the graph")
    fill_placeholders(model, options.bindings)
    forget_overridden_sizes(model.graph, options.bindings)
    quantization = graph.boundary_quantization(model.graph)
    exact = options.machine.exact
    patterns = rewrite.BUILT_IN if options.patterns is None else options.patterns
    wanted = [pattern for pattern in patterns if pattern.when_compiling]
    if options.replaceable:
        # A bias starts as zeros and a gain as ones, and training changes that.
        wanted = [x for x in wanted if x not in (identities.added_zero, identities.neutral_operand)]
    report = rewrite.rewrite(model, wanted, exact=exact, for_compiler=True)
    observer.rewritten(report)
    observer.show("1-graph.txt", lambda: str(model.graph))

    observer.progress("Lowering the graph")
    lowering = partial(streamed, entry=entry) if options.bindings.stream else lower
    program = lowering(model, options.bindings, observer.note, exact)
    return replace(program, quantization=quantization)


def compile_programs(
    programs: Mapping[str, Program], options: Options, folder: Path, observer: Observer
) -> Manifest:
    machine, fused = options.machine, {}
    for entry, program in programs.items():
        with within(entry):
            fused[entry] = _fused(program, machine, observer.about(entry))
    plans = _planned(plan.mark_caches(fused, machine), options, observer)

    observer.progress("Writing C and packing weights")
    if machine.choices.recorded:
        record = machine.choices.record(machine.target.name)
        (folder / f"{options.name}_tuning.json").write_text(record, newline="\n")
    emit = EmitOptions(
        options.name, machine.threads, options.weights, options.profile, machine.precision
    )
    manifest, calls = write_folder(plans, emit, folder)
    for entry, program in plans[0].programs.items():
        observer.planned(Plan(program, plans[0].arenas[entry], calls[entry]))
    return manifest


def _planned(
    programs: Mapping[str, Program], options: Options, observer: Observer
) -> list[Planned]:
    machines = options.machines
    plans = [Planned(machine.target) for machine in machines]
    for entry, program in programs.items():
        with within(entry):
            for machine, planned in zip(machines, plans, strict=True):
                watching = observer.about(entry).about(machine.target.name * (len(plans) > 1))
                best = _scheduled(program, machine, options.goal, watching)
                planned.programs[entry], planned.arenas[entry] = best
    return plans


def _fused(program: Program, machine: Machine, observer: Observer) -> Program:
    observer.show("2-tensors.txt", lambda: show(program.body))
    _check_ports(program)
    observer.progress("Fusing")
    fused = plan.fold_into_sums(plan.fuse(plan.mark_exposure(program)), machine.exact)
    observer.show("3-fused.txt", lambda: show(fused.body))
    return fused


def _scheduled(
    fused: Program, machine: Machine, goal: plan.Goal, observer: Observer
) -> tuple[Program, plan.Arena]:
    observer.progress("Laying out and scheduling")
    best = plan.pursue(fused, machine, goal)
    observer.show("4-layout.txt", lambda: show(best.laid_out.body))
    observer.show("5-loops.txt", lambda: show(best.scheduled.body))
    observer.show("6-arena.txt", lambda: str(best.arena))
    limits.MEMORY.check(best.arena.size, "the arena would take", "Use smaller sizes or ranges.")
    return best.scheduled, best.arena


def _check_ports(program: Program) -> None:
    for port in program.ports:
        tensors = [port.tensor, *(port.container.members.values() if port.container else ())]
        room = sum(tensor.capacity * tensor.dtype.size for tensor in tensors)
        limit = limits.CONTAINER if port.container else limits.MEMORY
        limit.check(room, f"{port.name!r} would take", "Use smaller sizes or ranges.")


def _key(source: Sources, options: Options) -> str | None:
    """None while a plugin is loaded, since no key covers its code."""
    has_operators = any(definition.is_users for definition in ops.definitions())
    has_patterns = options.patterns not in (None, rewrite.BUILT_IN)
    if has_operators or has_patterns or pytorch.has_users_translations():
        return None
    settings = replace(options, bindings=replace(options.bindings, consts={}), patterns=None)
    return key_of(source, settings, options.bindings.consts)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Expressions are many small objects, and Python would spend a fifth of its time on cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
