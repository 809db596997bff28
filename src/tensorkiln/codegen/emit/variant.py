"""The code of a build for one target: its kernels, and the bodies of its functions.

Where a build has several, each has files of its own, which ask for their instructions by pragma.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln.codegen.emit.entry import PARAMETER, EntryPrinter
from tensorkiln.codegen.emit.interface import Interface, Signature
from tensorkiln.codegen.emit.kernels import KernelTable
from tensorkiln.codegen.emit.preamble import Preamble, support_text
from tensorkiln.codegen.emit.processors import ProcessorCheck, processor_check
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.emit.text import identifier
from tensorkiln.codegen.emit.weights import WeightWriter
from tensorkiln.codegen.plan import Arena
from tensorkiln.codegen.targets import Target

# Sources are split at about this size, so that they compile in parallel. A header of intrinsics
# takes each file as long as the first size does.
_FILE_BYTES, _FILE_BYTES_WITH_HEADERS = 40_000, 150_000


class Variant:
    def __init__(
        self,
        target: Target,
        interface: Interface,
        arenas: Mapping[str, Arena],
        weights: WeightWriter,
        *,
        alone: bool,
        profile: bool,
    ) -> None:
        """Prints the code, which packs the weights that it reads."""
        self.target, self.interface, self._alone = target, interface, alone
        self.word = identifier(target.name)
        self.stem = interface.name if alone else f"{interface.name}_{self.word}"
        self.kernels = KernelTable(interface.name, self.stem, Preamble(target))
        self.printers = {
            each.entry: EntryPrinter(each, arenas[each.entry], self.kernels, weights, profile)
            for each in interface.functions
        }
        self.bodies = {entry: printer.body() for entry, printer in self.printers.items()}

    @property
    def check(self) -> ProcessorCheck | None:
        """The file that asks has no flags if there are several variants, so no macros either."""
        check = processor_check(self.target)
        if check is None or self._alone:
            return check
        return replace(check, condition=f"defined(__{self.target.machine}__)")

    @property
    def _asks_by_pragma(self) -> bool:
        """For Arm's features, no flag is understood by all of gcc, clang and Zig."""
        return bool(self.target.flags) and (not self._alone or self.target.machine == "aarch64")

    @property
    def cflags(self) -> list[str]:
        return [
            x for x in self.target.cflags if not self._asks_by_pragma or x not in self.target.flags
        ]

    @property
    def code(self) -> list[str]:
        definitions = [function.definition for function in self.kernels.functions]
        return [self.target.name, *definitions, *map("\n".join, self.bodies.values())]

    def body_name(self, function: Signature) -> str:
        return f"{function.prefix}_run_{'unchecked' if self._alone else self.word}"

    def declaration(self, function: Signature) -> str:
        linkage = "static __attribute__((noinline))" if self._alone else "KERNEL"
        return f"{linkage} int {self.body_name(function)}({function.declarations(PARAMETER)})"

    def texts(self, declarations: Sequence[str], ending: str) -> dict[str, str]:
        """Its header and sources. `ending` goes into the last, after the kernels."""
        name, preamble = self.interface.name, self.kernels.preamble
        functions = self.kernels.functions
        selected = _selection(self.target) if self._asks_by_pragma else None
        declared = [*(function.declaration for function in functions), *declarations]
        header = internal_header(name, self.stem, self.target, declared, preamble.text, selected)
        size = _FILE_BYTES_WITH_HEADERS if preamble.reads_headers else _FILE_BYTES
        parts = _split([function.definition for function in functions], size)
        parts[-1].append(ending)
        closing = [f"{name.upper()}_END_OF_TARGET\n"] * bool(selected)
        files = [*(f"{self.stem}_kernels_{n}.c" for n in range(1, len(parts))), f"{self.stem}.c"]
        sources = (source(name, self.stem, [*part, *closing]) for part in parts)
        return header | dict(zip(files, sources, strict=True))

    @property
    def definitions(self) -> str:
        """The bodies, as functions for a dispatcher to call."""
        blocks = (
            "\n".join([self.declaration(each), "{", *self.bodies[each.entry], "}", ""])
            for each in self.interface.functions
        )
        return "\n".join(blocks)


def internal_header(
    name: str,
    stem: str,
    target: Target,
    declarations: Sequence[str],
    preamble: str = "",
    selected: Mapping[str, object] | None = None,
) -> dict[str, str]:
    prelude = support_text("plain_prelude.h" if target.is_iso_c else "vector_prelude.h")
    values = {"prelude": prelude, "preamble": preamble, "declarations": declarations}
    return {f"{stem}_kernels.h": render("kernels.h", name, stem=stem, selected=selected, **values)}


def source(name: str, stem: str, parts: Sequence[str]) -> str:
    opening = f'/* The model {name}. Generated by Tensorkiln. */\n#include "{stem}_kernels.h"\n'
    return "\n".join([opening, *parts])


def _selection(target: Target) -> dict[str, object]:
    """The target's flags as pragmas spell them. clang takes Arm's features without the version."""
    options = [flag.removeprefix("-m") for flag in target.flags]
    features = [x for each in options for x in each.split("+") if not x.startswith("arch=")]
    return {"target": target, "gcc": ",".join(options), "clang": ",".join(features)}


def _split(definitions: Sequence[str], size: int) -> list[list[str]]:
    total, done = sum(map(len, definitions)), 0
    groups: list[list[str]] = [[] for _ in range(total // size + 1)]
    for definition in definitions:
        groups[(done + len(definition) // 2) * len(groups) // total].append(definition)
        done += len(definition)
    return [group for group in groups if group] or [[]]
