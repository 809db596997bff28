"""The whole way from a graph to a folder of C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from tensorkiln import graph, plan
from tensorkiln.emit import EmitOptions, Manifest, write_folder
from tensorkiln.files import replacing
from tensorkiln.loops.show import show
from tensorkiln.lower import Bindings, lower
from tensorkiln.program import Program
from tensorkiln.rewrite import Pattern
from tensorkiln.schedules import Machine


@dataclass(frozen=True)
class Options:
    name: str
    machine: Machine
    bindings: Bindings = field(default_factory=Bindings)
    weights: str | None = None
    profile: bool = False
    # None means the built-in ones.
    patterns: tuple[Pattern, ...] | None = None


@dataclass(frozen=True)
class Observer:
    """Hears of each stage as it starts, and of each assumption. `dump` receives every stage."""

    progress: Callable[[str], None] = lambda stage: None
    note: Callable[[str], None] = lambda message: None
    dump: Path | None = None

    def show(self, file: str, text: Callable[[], str]) -> None:
        if self.dump is not None:
            with replacing(self.dump / file) as path:
                path.write_text(text(), encoding="utf-8")


def compile_graph(model: ir.Model, options: Options, folder: Path, observer: Observer) -> Manifest:
    observer.progress("Lowering the graph")
    graph.normalize(model)
    observer.show("1-graph.txt", lambda: str(model.graph))
    program = lower(model, options.bindings, observer.note)
    return compile_program(program, options, folder, observer)


def compile_program(
    program: Program, options: Options, folder: Path, observer: Observer
) -> Manifest:
    machine = options.machine
    observer.show("2-tensors.txt", lambda: show(program.body))

    observer.progress("Fusing and laying out")
    fused = plan.fold_into_sums(plan.fuse(program), machine.exact)
    observer.show("3-fused.txt", lambda: show(fused.body))
    laid_out = plan.lay_out(fused, machine)
    observer.show("4-layout.txt", lambda: show(laid_out.body))

    observer.progress("Scheduling kernels")
    scheduled = plan.form_kernels(laid_out, machine)
    observer.show("5-loops.txt", lambda: show(scheduled.body))
    arena = plan.allocate(scheduled, machine.threads)
    observer.show("6-arena.txt", lambda: str(arena))

    observer.progress("Writing C and packing weights")
    emit = EmitOptions(
        options.name, machine.target, machine.threads, options.weights, options.profile
    )
    return write_folder(scheduled, arena, emit, folder)
