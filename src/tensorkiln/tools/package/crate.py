"""A Rust crate: the static library, behind a safe interface."""

from __future__ import annotations

from pathlib import Path

from tensorkiln import seals
from tensorkiln.codegen.emit import wrappers
from tensorkiln.codegen.emit.manifest import Manifest, PortInfo
from tensorkiln.dtypes import BOOL, DType
from tensorkiln.tools.package.forms import Form

_KEYWORDS = frozenset(
    """
    abstract as async await become box break const continue crate do dyn else enum extern false
    final fn for gen if impl in let loop macro match mod move mut override priv pub ref return self
    static struct super trait true try type typeof unsafe unsized use virtual where while yield
    """.split()  # noqa: SIM905
)
# An entry is a method and a module, beside these.
_OWN_NAMES = {"default", "ffi", "new", "reset", "seed", "set_weights", "give_first_values"}
# Where `target_arch` differs from the name of the family.
_ARCHITECTURES = {"cortex-m": "arm", "armv7l": "arm"}


class Crate(Form):
    reserved = _KEYWORDS | {"alloc", "core", "proc_macro", "std", "test"}
    language = "Rust"
    seal = seals.HTML

    @property
    def main_file(self) -> str:
        return "README.md"

    def fill(self, folder: Path) -> None:
        self.binaries.static(folder / "lib" / f"lib{self.name}_model.a")
        if self.weights_file:
            self.copy(self.weights_file, folder / self.weights_file)
        machine = self.destination.machine
        values = {
            "architecture": _ARCHITECTURES.get(machine, machine),
            "hosted": not self.destination.target.is_bare,
            "word": _word,
            "method": _method,
            "scalar": _scalar,
            "argument": _argument,
            "sizes_before": _sizes_before,
        }
        for file in ("Cargo.toml", "build.rs", "src/lib.rs", "README.md"):
            self.write(folder / file, f"crate/{Path(file).name}", **values)


def _word(c_name: str) -> str:
    """C names differ in more than their case, so these differ too."""
    return (word := c_name.lower()) + "_" * (word in _KEYWORDS)


def _method(function: Manifest) -> str:
    word = _word(function.entry or "run")
    return word + "_" * (word in _OWN_NAMES)


def _scalar(dtype: DType) -> str:
    dtype = dtype.carrier if dtype.is_narrow else dtype
    return "bool" if dtype is BOOL else f"{dtype.kind[0]}{dtype.bits}"


def _argument(port: PortInfo) -> str:
    """The type that a reference to an input or an output points to."""
    if port.container:
        return f"Value_{port.c_name}"
    return f"[{'Text' if port.max_string else _scalar(wrappers.array_type(port))}]"


def _sizes_before(port: PortInfo, function: Manifest) -> list[str]:
    """The factors of the least length of its slice: its sizes, if the call cannot change them."""
    places = {dim.name: f"_dims[{number}] as usize" for number, dim in enumerate(function.dims)}
    fixed = {
        dim.name for dim in function.dims if dim.given and not dim.updated and not dim.in_struct
    }
    if port in function.outputs and any(isinstance(x, str) and x not in fixed for x in port.shape):
        return [str(port.capacity)]
    return [places[size] if isinstance(size, str) else str(size) for size in port.shape]
