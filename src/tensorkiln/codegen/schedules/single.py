"""The schedule of one nest."""

from __future__ import annotations

import dataclasses

from tensorkiln.codegen.schedules import contraction, dots, vectors, winograd
from tensorkiln.codegen.schedules.constants import pack_constants, packed
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.statements import Nest, Schedule, map_expressions
from tensorkiln.te.tensor import points

# Winograd costs memory and some accuracy, so it must promise more than a tie.
_WINOGRAD_MARGIN = 0.9


def emit_nest(code: Builder, nest: Nest, machine: Machine) -> Schedule:
    if machine.plain:
        code.add(*tiles.expand_block(map_expressions([nest], packed)))
        return Schedule("plain")
    if nest.schedule is not None:
        nest.schedule(code, pack_constants(nest), machine)
        return Schedule("custom")
    nest = vectors.in_memory_order(nest)
    if few := dots.recognize(nest, machine):
        return dots.emit(code, few, machine)
    product = best_contraction(nest, machine)
    if product is None:
        return Schedule(vectors.emit(code, nest, machine))
    plan = choose(product, machine)
    if isinstance(plan, winograd.Plan):
        return winograd.emit(code, plan, machine)
    return contraction.emit(code, {product: plan}, machine)


def plans(product: Contraction, machine: Machine) -> dict[Tile | winograd.Plan, float]:
    """Each way to compute the product, with the cycles that it is expected to take."""
    costs: dict[Tile | winograd.Plan, float] = {}
    costs.update(contraction.candidates(product, machine).items())
    for plan in winograd.candidates(product, machine):
        costs[plan] = winograd.cycles(plan, machine) * points(product.batch) / _WINOGRAD_MARGIN
    return costs


def choose(product: Contraction, machine: Machine) -> Tile | winograd.Plan:
    costs = plans(product, machine)
    if machine.sharers and any(isinstance(plan, winograd.Plan) for plan in costs):
        agreed = _common_algorithm(product, machine)
        costs = {plan: x for plan, x in costs.items() if _algorithm(plan) == agreed} or costs
    ranked = sorted(costs, key=costs.__getitem__)
    # The cost model is least sure between algorithms, so the best of each come first.
    leaders = {type(plan): plan for plan in reversed(ranked)}.values()
    named = {str(plan): plan for plan in (ranked[0], *leaders, *ranked)}
    return named[machine.choices.pick(str(product), list(named))]


def _algorithm(plan: Tile | winograd.Plan) -> str:
    """Plans with one algorithm pack their weights alike."""
    return plan.shape if isinstance(plan, winograd.Plan) else "direct"


def _common_algorithm(product: Contraction, machine: Machine) -> str:
    """The one that loses least, on whichever target of the build it loses most."""
    losses: dict[str, float] = {}
    for target in machine.sharers:
        costs = plans(product, dataclasses.replace(machine, target=target))
        ranked = sorted(costs, key=costs.__getitem__)
        best = {_algorithm(plan): costs[plan] / costs[ranked[0]] for plan in reversed(ranked)}
        losses |= {name: max(loss, losses.get(name, 1)) for name, loss in best.items()}
    return min(sorted(losses), key=losses.__getitem__)


def is_cheap_to_repeat(nest: Nest, machine: Machine) -> bool:
    """Whether the nest loses nothing by being computed in bands."""
    product = best_contraction(vectors.in_memory_order(nest), machine)
    if product is None:
        return True
    weights = points([*product.batch, *product.columns, *product.terms]) * FLOAT32.size
    if not product.has_constant_panel or weights > machine.target.level2_bytes // 8:
        return False
    return product.is_integer or not isinstance(choose(product, machine), winograd.Plan)
