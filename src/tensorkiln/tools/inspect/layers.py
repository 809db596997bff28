"""Kernels gathered into the layers that a model's author would see.

One node may take several kernels: a border of zeros, a copy of its input, a check of its indices,
a form for single tokens. They are one layer, with the nodes that are fused into the main one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkiln.graph.naming import Origin
from tensorkiln.tools.inspect.categories import Category
from tensorkiln.tools.inspect.graphs import Node, Operand
from tensorkiln.tools.inspect.kernels import Kernel


@dataclass(frozen=True)
class Part:
    """A node that starts a layer, such as a convolution, and those that finish it."""

    title: str
    name: str
    weights: list[Operand]


@dataclass(frozen=True)
class Layer:
    category: Category
    parts: list[Part]
    # Positions, in the order of the run and of the graph.
    main: int
    kernels: list[int]
    nodes: list[int]
    # The layers that it reads from, which all come before it.
    after: list[int]
    # The tensors that leave it.
    results: list[Operand]


def layers_of(kernels: Sequence[Kernel], nodes: Sequence[Node]) -> list[Layer]:
    positions = {node.label: position for position, node in enumerate(nodes)}
    fused = [{positions[x] for x in kernel.nodes if x in positions} for kernel in kernels]
    groups = _grouped(kernels, fused, nodes)
    layer_of = {kernel: layer for layer, group in enumerate(groups.values()) for kernel in group}
    computed = set[int]().union(*fused)
    readers: dict[str, set[int]] = defaultdict(set)
    for position, node in enumerate(nodes):
        for operand in node.inputs if node.operator != "Shape" else ():
            readers[operand.name].add(position)

    layers = []
    for number, (main, group) in enumerate(groups.items()):
        own = _with_absorbed(set[int]().union(*(fused[x] for x in group)), computed, nodes)
        # Layers that pad one tensor share its border, but do not depend on each other.
        sources = {x for each in group for x in kernels[each].after if not _fills(kernels[x])}
        # A view of its input may be fused into other layers too.
        inner = {source for each in own for source in nodes[each].after if nodes[source].is_minor}
        made = [x for each in sorted(fused[main] - inner) for x in nodes[each].outputs]
        category, parts = _category(nodes[each] for each in own), _parts(own, nodes)
        if category is not Category.ATTENTION and _kind(kernels[main]) == "attention":
            # The model spells it out as products and a softmax.
            category = Category.ATTENTION
            parts = [Part("Attention", part.name, []) for part in parts[:1]]
        layers.append(
            Layer(
                category=category,
                parts=parts or [Part("Copy", "", [])],
                main=main,
                kernels=group,
                nodes=own,
                after=sorted({layer_of[x] for x in sources if layer_of[x] < number}),
                results=[x for x in made if readers[x.name].difference(own)] or made[-1:],
            )
        )
    return layers


def title_of(position: int, kernel: Kernel, layer: Layer) -> str:
    """A kernel that only serves its layer says so."""
    title = ", ".join(dict.fromkeys(part.title for part in layer.parts))
    if position == layer.main or kernel.operations:
        return title
    return f"{'Border' if _fills(kernel) else 'Copy'} for {title}"


def _kind(kernel: Kernel) -> str:
    return kernel.schedule.partition(" ")[0]


def _fills(kernel: Kernel) -> bool:
    return _kind(kernel) == "fill"


def _grouped(
    kernels: Sequence[Kernel], fused: Sequence[set[int]], nodes: Sequence[Node]
) -> dict[int, list[int]]:
    """The kernels of each layer, by its main one, in the order that those run."""
    major = [{nodes[x].origin for x in own if not nodes[x].is_minor} for own in fused]
    keys = [some or {nodes[x].origin for x in own} for some, own in zip(major, fused, strict=True)]

    def weight(position: int) -> tuple[int, int, bool, int]:
        kernel = kernels[position]
        return len(keys[position]), kernel.operations, not _fills(kernel), position

    having: dict[Origin, list[int]] = defaultdict(list)
    for position, key in enumerate(keys):
        for origin in key:
            having[origin].append(position)
    mains = [
        max((x for x in having[min(key)] if key <= keys[x]), key=weight) if key else position
        for position, key in enumerate(keys)
    ]

    # A plain copy joins the one layer that reads it, or else the last that it reads.
    readers: dict[int, list[int]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        for source in kernel.after:
            readers[source].append(position)
    for position, kernel in enumerate(kernels):
        if kernel.operations or major[position]:
            continue
        served = {mains[reader] for reader in readers[position]}
        if len(served) == 1 and major[min(served)]:
            mains[position] = min(served)
        elif kernel.after and not fused[position]:
            mains[position] = mains[kernel.after[-1]]

    groups: dict[int, list[int]] = defaultdict(list)
    for position, main in enumerate(mains):
        groups[main].append(position)
    return dict(sorted(groups.items()))


def _with_absorbed(own: set[int], computed: set[int], nodes: Sequence[Node]) -> list[int]:
    """Integer kernels bear the name of a quantizer. Add the real arithmetic that it stands for."""
    found, pending = set(own), list(own)
    while pending:
        for source in nodes[pending.pop()].after:
            node = nodes[source]
            carries_data = node.is_minor or any("float" in x.dtype for x in node.outputs)
            if carries_data and source not in computed and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found)


def _category(nodes: Iterable[Node]) -> Category:
    return min((node.category for node in nodes), key=lambda x: x.rank, default=Category.OTHER)


def _parts(own: Sequence[int], nodes: Sequence[Node]) -> list[Part]:
    """Each node joins the latest part that it reads from, unless it starts one."""
    named = [each for each in own if not nodes[each].is_minor] or own
    firsts = {nodes[each].origin: each for each in reversed(named)}
    starts = sorted(each for each in firsts.values() if nodes[each].category.starts_a_layer)
    members: dict[int, list[Node]] = {each: [] for each in starts or named[:1]}
    part_of: dict[int, int] = {}
    for each in own:
        earlier = [part_of[source] for source in nodes[each].after if source in part_of]
        part_of[each] = each if each in members else max(earlier, default=min(members))
        if each in named:
            members[part_of[each]].append(nodes[each])
    return [
        Part(
            " + ".join(dict.fromkeys(node.origin.operator for node in group)),
            nodes[start].origin.name,
            _weights(nodes[start], nodes)[:1],
        )
        for start, group in members.items()
    ]


def _weights(node: Node, nodes: Sequence[Node]) -> list[Operand]:
    """Its constant matrices and filters. A dequantized one counts as the codes that are stored."""
    decoders = (nodes[x] for x in node.after if nodes[x].is_minor and not nodes[x].after)
    stored = {x.outputs[0].name: x.inputs[0] for x in decoders if x.inputs and x.outputs}
    operands = (stored.get(operand.name, operand) for operand in node.inputs)
    return [x for x in operands if x.constant and len(x.shape or ()) > 1]
