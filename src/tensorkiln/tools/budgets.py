"""Fitting a compiled model into budgets of RAM and flash."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.containers import port_bytes
from tensorkiln.compiler import compile_model
from tensorkiln.errors import BudgetError, ToolchainError
from tensorkiln.importers.entries import Sources
from tensorkiln.options import Observer, Options
from tensorkiln.runtime import Model
from tensorkiln.runtime.footprint import Footprint, footprint
from tensorkiln.tools.costs import Costs

_MOST_NAMES = 8


@dataclass(frozen=True)
class Fit:
    """The build that comes closest to the budgets, and a message for each that it exceeds."""

    model: Model
    options: Options
    excesses: list[str]

    def required(self) -> Model:
        if self.excesses:
            raise BudgetError("\n".join(self.excesses))
        return self.model


def fit(source: Sources, options: Options, observer: Observer) -> Fit:
    goal = options.goal
    model = compile_model(source, options, observer)
    built = _measured(model, observer)
    # The planner counts neither the stack nor the state's own fields, so it may stop too soon.
    planned = model.arena_bytes + sum(map(port_bytes, model.manifest.ports))
    needed = Costs.of(model.manifest).ram_bytes + (built.stack_bytes or 0)
    if goal.max_ram is not None and planned <= goal.max_ram < needed:
        options = dataclasses.replace(options, goal=dataclasses.replace(goal, optimize_for="ram"))
        model = compile_model(source, options, Observer(observer.progress, dump=observer.dump))
        built = _measured(model, observer)
    excesses = (
        _ram_excess(model.manifest, built.stack_bytes or 0, goal.max_ram),
        _flash_excess(model.manifest, built.code_bytes or 0, goal.max_flash),
    )
    return Fit(model, options, list(filter(None, excesses)))


def _measured(model: Model, observer: Observer) -> Footprint:
    if not targets.resolve(model.manifest.target).is_microcontroller:
        return Footprint()
    observer.progress("Building the C")
    try:
        return footprint(model.folder, model.manifest)
    except ToolchainError as error:
        observer.note(f"the budgets leave out the stack and the code, since {error}")
        return Footprint()


def _ram_excess(manifest: Manifest, stack: int, budget: int | None) -> str | None:
    needed = Costs.of(manifest).ram_bytes + stack
    if budget is None or needed <= budget:
        return None
    parts = [(each.bytes, each.name) for each in manifest.peak]
    parts += [(port_bytes(port), f"{port.name} (argument)") for port in manifest.ports]
    if stack:
        parts.append((stack, "the stack"))
    parts.sort(key=lambda part: -part[0])
    if rest := parts[_MOST_NAMES:]:
        parts[_MOST_NAMES:] = [(sum(size for size, _ in rest), f"{len(rest)} more")]
    heading = (
        f"the model needs {needed:,} bytes of RAM at the least ({manifest.arena_bytes:,} for the "
        f"arena), and --max-ram is {budget:,}. These are alive at the peak:"
    )
    remedy = "Smaller inputs or ranges need less, and so does a quantized model."
    return "\n".join([heading, *(f"{size:>13,}  {name}" for size, name in parts), remedy])


def _flash_excess(manifest: Manifest, code: int, budget: int | None) -> str | None:
    if budget is None or manifest.weight_bytes + code <= budget:
        return None
    beside = f" and the code {code:,}" if code else ""
    return (
        f"the weights take {manifest.weight_bytes:,} bytes{beside}, and --max-flash is {budget:,}. "
        "`tensorkiln quantize` makes weights smaller."
    )
