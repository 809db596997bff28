"""The commands that describe the installation: `ops`, `targets` and `cache`."""

from typing import Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import AsJson, Plugins, patterns_with


def ops(
    missing: Annotated[
        bool, typer.Option("--missing", help="List the standard operators that do not compile.")
    ] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the page of operators in the docs.")
    ] = False,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """List the operators that compile."""
    from tensorkiln.tools import support

    patterns_with(plugins)
    supported, absent = support.supported_operators(), support.missing_operators()
    if as_json:
        terminal.print_json(
            {
                "operators": [terminal.fields(entry) for entry in supported],
                "missing": [{"domain": domain, "name": name} for domain, name in absent],
            }
        )
    elif markdown:
        print(support.markdown(), end="")
    elif missing:
        terminal.print_table(("operator", "domain"), [(name, domain) for domain, name in absent])
    else:
        rows = [(x.name, x.domain or "ai.onnx", x.since, x.source) for x in supported]
        terminal.print_table(("operator", "domain", ">from opset", "definition"), rows)
        print(f"\n{len(rows)} operators. --missing lists the {len(absent)} standard ones left.")


def targets(as_json: AsJson = False) -> None:
    """List the processors that C can be written for."""
    from tensorkiln.codegen.targets import TARGETS, host_can_run, resolve
    from tensorkiln.runtime.platforms import platform_for

    native = resolve("native").name
    entries = [
        {
            "name": target.name,
            "summary": target.summary,
            "lanes": target.lanes,
            "cflags": target.cflags,
            "runs_here": host_can_run(target),
            "runs_under": platform.runner if (platform := platform_for(target)) else None,
            "tools_installed": platform.is_installed if platform else None,
        }
        for target in TARGETS.values()
    ]
    if as_json:
        terminal.print_json({"native": native, "targets": entries})
        return
    rows: list[tuple[object, ...]] = [("native", None, "yes", f"this machine: {native}")]
    for x in entries:
        under = f"under {x['runs_under']}" + ", once installed" * (not x["tools_installed"])
        how = "yes" if x["runs_here"] else under if x["runs_under"] else "no"
        rows.append((x["name"], x["lanes"], how, x["summary"]))
    terminal.print_table(("target", ">float lanes", "runs here", "for"), rows)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every build.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where builds are cached and how much they take, or clear them."""
    from tensorkiln.runtime import cache

    before = sum(entry.size for entry in cache.entries())
    if clear:
        cache.clear()
    entries = cache.entries()
    folder, capacity = str(cache.cache_folder()), cache.capacity()
    size = sum(entry.size for entry in entries)
    if as_json:
        found = {"folder": folder, "entries": len(entries), "bytes": size}
        terminal.print_json(found | {"capacity_bytes": capacity})
        return
    print(f"folder   {terminal.printable(folder)}")
    print(f"entries  {len(entries):,}")
    print(f"size     {size:,} of at most {capacity:,} bytes")
    if clear:
        print(f"\nFreed {before - size:,} bytes.")
