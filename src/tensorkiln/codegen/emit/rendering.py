"""The fixed text around generated code: headers, build files and the testbench."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import convention, wrappers
from tensorkiln.codegen.emit.text import comment


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = comment
    environment.globals |= {"convention": convention, "targets": targets, "wrappers": wrappers}
    return environment


def render(template: str, name: str, package: str = __package__, /, **values: Any) -> str:
    """Fill in a file of the folder `templates` in that Python package."""
    page = _environment(package).get_template(f"{template}.jinja")
    return page.render(name=name, NAME=name.upper(), **values)
