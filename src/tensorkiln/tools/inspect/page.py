"""An inspection as one self-contained HTML file.

The model's data is embedded as JSON, and the scripts insert it only as text. The content security
policy forbids all other scripts and all requests.
"""

from __future__ import annotations

import base64
import dataclasses
import gzip
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps

from tensorkiln import seals
from tensorkiln.files import json_safe, replacing
from tensorkiln.tools.inspect.categories import Category
from tensorkiln.tools.inspect.inspection import Inspection
from tensorkiln.tools.inspect.layout import lay_out

# In dependency order.
_SCRIPTS = "basics table details overview boxes graph lists arena roofline main"


def write_page(found: Inspection, path: Path) -> None:
    with replacing(path, seals.HTML) as partial:
        partial.write_text(_page(found), encoding="utf-8", errors="replace", newline="\n")


def _page(found: Inspection) -> str:
    data = found.as_json()
    data["nodes"] = [dataclasses.asdict(node) for node in found.nodes]
    data["layers"] = [dataclasses.asdict(layer) for layer in found.layers]
    data["categories"] = list(Category)
    data["has_other_fault"] = found.has_other_fault
    data["drawings"] = {"layer": _layer_drawing(found), "node": _node_drawing(found)}
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    style = _asset("page.css")
    template = jinja2.Environment(autoescape=True).from_string(_asset("page.html.jinja"))
    return template.render(
        title=found.source.file,
        data=_embedded(data),
        code=_compressed(found.code),
        script=script,
        style=style,
        policy=f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}",
    )


def _layer_drawing(found: Inspection) -> dict[str, Any]:
    steps, states = [], {state.name for state in found.states}
    for layer in found.layers:
        kernels = [found.kernels[position] for position in layer.kernels]
        reads = [name for kernel in kernels for name in kernel.reads]
        # A cache is read only after its new rows are written.
        reads += states.intersection(x.name for n in layer.nodes for x in found.nodes[n].inputs)
        writes = dict.fromkeys(name for kernel in kernels for name in kernel.writes)
        steps.append((layer.after, reads, list(writes)))
    return _drawing(found, steps)


def _node_drawing(found: Inspection) -> dict[str, Any]:
    return _drawing(
        found,
        [
            (node.after, [x.name for x in node.inputs], [x.name for x in node.outputs])
            for node in found.nodes
        ],
    )


def _drawing(
    found: Inspection, steps: Iterable[tuple[Sequence[int], Sequence[str], Sequence[str]]]
) -> dict[str, Any]:
    """Boxes for the inputs, the steps and the outputs, in that order.

    A step is its predecessors, the names that it reads, and the names that it writes.
    """
    given, results = found.states + found.inputs, found.outputs + found.states
    boxes = {argument.name: box for box, argument in enumerate(given)}
    after: list[list[int]] = [[] for _ in given]
    writers = defaultdict(list)
    for sources, reads, writes in steps:
        for name in writes:
            writers[name].append(len(after))
        from_outside = {boxes[name] for name in reads if name in boxes}
        after.append([*from_outside, *(len(given) + source for source in sources)])
    after += [writers[result.name] for result in results]
    return {"after": after, **dataclasses.asdict(lay_out(after))}


def _embedded(data: Mapping[str, Any]) -> str:
    """JSON that cannot close its <script> element."""
    return htmlsafe_json_dumps(json_safe(data), separators=(",", ":"))


def _compressed(code: Mapping[str, str]) -> str:
    """Unrolled C compresses about tenfold. The page decompresses it on demand."""
    return base64.b64encode(gzip.compress(json.dumps(code).encode(), 6, mtime=0)).decode()


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
