"""How a compiled model shows itself in a notebook."""

from __future__ import annotations

from importlib import resources

import jinja2

from tensorkiln.codegen.emit import Manifest

_HEAVIEST = 5


def summary(manifest: Manifest) -> str:
    """Plain HTML that takes the notebook's own colours, with no script and no style sheet."""
    text = resources.files(__package__).joinpath("notebook.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["whole"] = "{:,}".format
    working = [kernel for kernel in manifest.kernels if kernel.operations]
    heaviest = sorted(working, key=lambda kernel: -kernel.operations)[:_HEAVIEST]
    return environment.from_string(text).render(model=manifest, heaviest=heaviest)
