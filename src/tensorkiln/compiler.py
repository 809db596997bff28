"""The pipeline from a graph to a folder of C."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from tensorkiln import graph, limits, rewrite
from tensorkiln.codegen import plan
from tensorkiln.codegen.emit import EmitOptions, Manifest, write_folder
from tensorkiln.codegen.emit.kernels import Call
from tensorkiln.codegen.schedules import Machine
from tensorkiln.files import replacing
from tensorkiln.loops.program import Program
from tensorkiln.loops.show import show
from tensorkiln.lower import Bindings, lower
from tensorkiln.lower.bindings import forget_overridden_sizes
from tensorkiln.rewrite import Pattern


@dataclass(frozen=True)
class Options:
    name: str
    machine: Machine
    bindings: Bindings = field(default_factory=Bindings)
    weights: str | None = None
    profile: bool = False
    # None means the built-in ones.
    patterns: tuple[Pattern, ...] | None = None
    goal: plan.Goal = field(default_factory=plan.Goal)


@dataclass(frozen=True)
class Plan:
    """The decisions behind a folder of C."""

    program: Program
    arena: plan.Arena
    calls: list[Call]


@dataclass(frozen=True)
class Observer:
    """Callbacks for progress and notes. `dump` is a folder for the text of every stage."""

    progress: Callable[[str], None] = lambda stage: None
    note: Callable[[str], None] = lambda message: None
    dump: Path | None = None
    rewritten: Callable[[rewrite.Report], None] = lambda report: None
    planned: Callable[[Plan], None] = lambda plan: None

    def show(self, file: str, text: Callable[[], str]) -> None:
        if self.dump is not None:
            with replacing(self.dump / file) as path:
                path.write_text(text(), encoding="utf-8")


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Expressions are many small objects, and Python would spend a fifth of its time on cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_seldom()
def compile_graph(model: ir.Model, options: Options, folder: Path, observer: Observer) -> Manifest:
    observer.progress("Rewriting the graph")
    graph.normalize(model)
    forget_overridden_sizes(model.graph, options.bindings)
    quantization = graph.boundary_quantization(model.graph)
    exact = options.machine.exact
    patterns = rewrite.BUILT_IN if options.patterns is None else options.patterns
    wanted = [pattern for pattern in patterns if pattern.when_compiling]
    report = rewrite.rewrite(model, wanted, exact=exact, for_compiler=True)
    observer.rewritten(report)
    observer.show("1-graph.txt", lambda: str(model.graph))

    observer.progress("Lowering the graph")
    program = lower(model, options.bindings, observer.note, exact)
    return compile_program(replace(program, quantization=quantization), options, folder, observer)


def _check_ports(program: Program) -> None:
    for port in program.ports:
        tensors = [port.tensor, *(port.container.members.values() if port.container else ())]
        room = sum(tensor.capacity * tensor.dtype.size for tensor in tensors)
        limit = limits.CONTAINER if port.container else limits.MEMORY
        limit.check(room, f"{port.name!r} would take", "Use smaller sizes or ranges.")


def compile_program(
    program: Program, options: Options, folder: Path, observer: Observer
) -> Manifest:
    machine = options.machine
    observer.show("2-tensors.txt", lambda: show(program.body))
    _check_ports(program)

    observer.progress("Fusing")
    fused = plan.fold_into_sums(plan.fuse(plan.mark_exposure(program)), machine.exact)
    observer.show("3-fused.txt", lambda: show(fused.body))

    observer.progress("Laying out and scheduling")
    best = plan.pursue(fused, machine, options.goal)
    observer.show("4-layout.txt", lambda: show(best.laid_out.body))
    observer.show("5-loops.txt", lambda: show(best.scheduled.body))
    scheduled, arena = best.scheduled, best.arena
    observer.show("6-arena.txt", lambda: str(arena))
    limits.MEMORY.check(arena.size, "the arena would take", "Use smaller sizes or ranges.")

    observer.progress("Writing C and packing weights")
    if machine.choices.recorded:
        record = machine.choices.record(machine.target.name)
        (folder / f"{options.name}_tuning.json").write_text(record, newline="\n")
    emit = EmitOptions(
        options.name, machine.target, machine.threads, options.weights, options.profile
    )
    manifest, calls = write_folder(scheduled, arena, emit, folder)
    observer.planned(Plan(scheduled, arena, calls))
    return manifest
