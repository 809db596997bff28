"""Print docs/aten-operators.md, from the exporter's table and PyTorch's own."""

import textwrap
from collections import defaultdict
from pathlib import Path

import torch

from tensorkiln.importers.pytorch import aten, mutation, registry
from tensorkiln.importers.pytorch.decomposition import decomposition_of

CLASSIC = Path(__file__).with_name("classic.txt").read_text().partition("\n")[2].split()

_SCRIPT = "TorchScript's name for something of Python's, which has run before a graph exists"
_PACKED = "`torch.export` gives packing the wrong shapes, and cannot capture a layer that reads it"
_REJECTION = "ONNX has no gamma distribution, and drawing from one takes an unbounded loop"
LEFT_OUT = {
    **dict.fromkeys(["__derive_index", "__range_length", "__is__", "__isnot__"], _SCRIPT),
    **dict.fromkeys(["__not__", "len", "list"], _SCRIPT),
    "__getitem__": "arrives as `select`, `slice` or `index`",
    "__interpolate": "arrives as one of the `upsample` operators",
    "floordiv": "arrives as `floor_divide`, or as Python's `//` on sizes",
    **dict.fromkeys(["tensor", "as_tensor"], "arrives as a constant, `scalar_tensor` or `to`"),
    **dict.fromkeys(["dim", "is_floating_point"], "is a Python value while the graph is captured"),
    **dict.fromkeys(["_pack_padded_sequence", "_pad_packed_sequence"], _PACKED),
    **dict.fromkeys(
        ["_shape_as_tensor", "_reshape_from_tensor"], "`torch.export` cannot capture it"
    ),
    **dict.fromkeys(["_standard_gamma", "_sample_dirichlet"], _REJECTION),
}

_INTRODUCTION = """\
# ATen operators

`python tests/opinfo/catalogue.py` writes this page. [PyTorch](pytorch.md) says how to export, and
how these are tested. An in-place operator, such as `add_`, goes the way of its pure twin.

## Translated

Each has a function in [`importers/pytorch/aten`](../src/tensorkiln/importers/pytorch/aten), in the
file of its family.
"""
_CLASSIC = """
## Decomposed

PyTorch splits any other operator into those above, if it knows how. Of the {count} names that
exporters for opset 9 have had to know, these go that way:

{names}

## Left out

| Of those names | Why |
|---|---|"""


def overloads(name):
    """Those that a program can call on tensors."""
    packet = getattr(torch.ops.aten, name)
    found = (getattr(packet, overload) for overload in packet.overloads())
    real = (x for x in found if torch._C._dispatch_has_kernel(x.name()))
    return [x for x in real if not any(argument.is_out for argument in x._schema.arguments)]


def _is_translated(operator):
    schema = mutation.functional(operator)._schema
    return registry.lookup(schema.name, schema.overload_name) is not None


def decomposed():
    names = [x for x in CLASSIC if x not in LEFT_OUT and not any(map(_is_translated, overloads(x)))]
    for name in names:
        assert overloads(name) and all(map(decomposition_of, overloads(name))), name
    return names


def _quoted(names):
    return " ".join(f"`{name}`" for name in sorted(names))


def page():
    families = defaultdict(set)
    for key, entry in registry.built_in().items():
        library, _, name = key.partition("::")
        package, _, family = entry.function.__module__.rpartition(".")
        if library != "prims" and package == aten.__name__:
            families[family].add(name.partition(".")[0])
    families["complexes"] |= {x.partition("::")[2] for x in aten.complexes.BY_PARTS}
    reasons = defaultdict(list)
    for name, reason in LEFT_OUT.items():
        reasons[reason].append(name)
    lines = [_INTRODUCTION, "| Family | Operators |", "|---|---|"]
    lines += [f"| {family} | {_quoted(names)} |" for family, names in sorted(families.items())]
    lines.append(
        _CLASSIC.format(count=len(CLASSIC), names=textwrap.fill(_quoted(decomposed()), 100))
    )
    lines += [f"| {_quoted(names)} | {reason} |" for reason, names in reasons.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
