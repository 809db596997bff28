"""The command `cache`."""

from typing import Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import AsJson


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
