"""Joining the graphs of several entry points: each gets its own options, and all share states.

A state is an input with an output for its next value. An entry that has only one of the two is
given the other, so that each graph is a whole model by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.importers import ranges, states
from tensorkiln.lower.bindings import Bindings, require_known
from tensorkiln.lower.states import matches, requested_pairs

_Value = TypeVar("_Value")
# For a graph that has no standard operator of its own.
_OPSET = 21


def join(models: Mapping[str, ir.Model], bindings: Bindings) -> dict[str, Bindings]:
    """Complete the graphs' states, and give the part of the options that is for each."""
    if "" in models:
        return {"": bindings}
    inputs = {entry: _names(model.graph.inputs) for entry, model in models.items()}
    outputs = {entry: _names(model.graph.outputs) for entry, model in models.items()}
    every_input, every_output = _all_of(inputs.values()), _all_of(outputs.values())
    matched, named = requested_pairs(bindings.states, every_output, every_input)
    _add_inputs(models, matched + named)
    _add_outputs(models, matched + named)

    inputs = {entry: _names(model.graph.inputs) for entry, model in models.items()}
    sizes = {entry: _size_names(model.graph) for entry, model in models.items()}
    dims, stream = (divided(x, sizes, "dimension") for x in (bindings.dims, bindings.stream))
    shapes, consts = (divided(x, inputs, "input") for x in (bindings.shapes, bindings.consts))
    samples = divided(bindings.samples, inputs, "input")
    own = {}
    for entry, model in models.items():
        has = _names(model.graph.outputs), inputs[entry]
        pairs = {x: name for x, name in bindings.states.items() if matches(x, name, *has)}
        own[entry] = replace(
            bindings,
            dims=dims[entry],
            stream=stream[entry],
            shapes=shapes[entry],
            consts=consts[entry],
            samples=samples[entry],
            states=pairs,
        )
    return own


def divided(
    given: Mapping[str, _Value], names: Mapping[str, Collection[str]], kind: str
) -> dict[str, dict[str, _Value]]:
    """For each entry, the values for the names that it has. `ENTRY:NAME` is for that one alone."""
    shared = _all_of(names.values())
    qualified = [f"{entry}:{name}" for entry in names for name in names[entry]]
    require_known([key for key in given if key not in qualified], shared, kind)
    return {
        entry: {
            name: given[key] for name in own for key in (name, f"{entry}:{name}") if key in given
        }
        for entry, own in names.items()
    }


def _add_inputs(models: Mapping[str, ir.Model], pairs: Iterable[tuple[str, str]]) -> None:
    """An entry that only fills a state takes it as the entry that reads it does."""
    declared = {x.name: (x, model) for model in models.values() for x in model.graph.inputs}
    for output, name in pairs:
        value, reader = declared[name]
        for model in models.values():
            graph = model.graph
            if output in _names(graph.outputs) and name not in _names(graph.inputs):
                _free(name, graph)
                graph.inputs.append(ir.Value(name=name, type=value.type, shape=value.shape))
                valid = ranges.recorded(reader).items()
                theirs = {x: ends for x, ends in valid if x in map(str, value.shape or ())}
                ranges.record(model, theirs | ranges.recorded(model))


def _add_outputs(models: Mapping[str, ir.Model], pairs: list[tuple[str, str]]) -> None:
    """An entry that only reads a state gives it back as it is."""
    own = {name: x for model in models.values() for name, x in states.recorded(model).items()}
    pairs = pairs + [(state.source, name) for name, state in own.items()]
    for model in models.values():
        graph, recorded = model.graph, states.recorded(model)
        if frozen := [name for name in own if name in graph.initializers]:
            raise ModelError(
                f"{frozen[0]!r} is a state of one entry, and a constant of another",
                "Give PyTorch modules to `compile` together, or else make it an input.",
            )
        for value in graph.inputs:
            name = value.name or ""
            sources = [output for output, state in pairs if state == name]
            if not sources or name in recorded:
                continue
            source = next((x for x in sources if x in _names(graph.outputs)), sources[0])
            if name in own:
                recorded[name] = states.OwnState(source, own[name].first)
            if source not in _names(graph.outputs):
                _free(source, graph)
                same = ir.Value(name=source, type=value.type, shape=value.shape)
                graph.append(ir.node("Identity", [value], outputs=[same]))
                graph.outputs.append(same)
                model.opset_imports.setdefault("", _OPSET)
        model.metadata_props.update(states.as_metadata(recorded))


def _free(name: str, graph: ir.Graph) -> None:
    """Rename any inner value that has this name."""
    values = ir.convenience.create_value_mapping(graph)
    if (value := values.get(name)) is None:
        return
    if value.is_graph_input() or value.is_graph_output():
        raise ModelError(
            f"{name!r} is an input of one entry and an output of another, so it cannot be paired",
            "Rename one of them.",
        )
    while name in values:
        name += "_"
    value.name = name


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]


def _size_names(graph: ir.Graph) -> list[str]:
    sizes = (size for value in graph.inputs for size in value.shape or ())
    return [size.value for size in sizes if isinstance(size, ir.SymbolicDim) and size.value]


def _all_of(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
