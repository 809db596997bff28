"""A Python package: the shared library, and a copy of the modules that call one."""

from __future__ import annotations

import ast
import base64
import hashlib
import keyword
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tensorkiln import seals
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.tools.package.forms import Form

_SOURCES = Path(__file__).parents[2]
# What the package's `__init__.py` imports.
_CALLING = "runtime.calling"
_COPY = "_tensorkiln"


class Wheel(Form):
    reserved = frozenset({*keyword.kwlist, *sys.stdlib_module_names, "ml_dtypes", "numpy"})
    language = "Python"
    seal = seals.ZIP

    @property
    def _stem(self) -> str:
        return f"{self.name.lower()}-{self.version}"

    @property
    def _platforms(self) -> str:
        assert self.destination.system is not None
        return self.destination.system.wheel_tags[self.destination.machine]

    @property
    def main_file(self) -> str:
        return f"{self._stem}-py3-none-{self._platforms}.whl"

    def fill(self, folder: Path) -> None:
        assert self.destination.system is not None
        name, contents = self.name, folder / "contents"
        package, about = contents / name, contents / f"{self._stem}.dist-info"
        library = Path(self.destination.system.shared.format(f"{name}-model")).name
        self.binaries.shared(package / library)
        for file in filter(None, [f"{name}.json", self.weights_file]):
            self.copy(file, package / file)
        _copy_modules(package)
        self.write(package / "__init__.py", "__init__.py", library=library)
        self.write(package / "__init__.pyi", "__init__.pyi", annotation=_annotation)
        (package / "py.typed").touch()

        ports = [port for function in self.manifest.functions for port in function.ports]
        narrow = any(port.element_type.needs_ml_dtypes for port in ports)
        self.write(about / "METADATA", "METADATA", needs_ml_dtypes=narrow)
        self.write(about / "WHEEL", "WHEEL", platforms=self._platforms.split("."))
        _pack(contents, about / "RECORD", folder / self.main_file)
        shutil.rmtree(contents)


def _annotation(port: PortInfo) -> str:
    dtype = port.element_type
    scalar = "Any" if dtype.needs_ml_dtypes else f"np.{dtype.numpy.type.__name__}"
    array = f"NDArray[{'np.str_ | np.object_' if dtype.is_string else scalar}]"
    if held := port.container:
        return (f"list[{array}]" if held.sequence else array) + " | None" * held.optional
    return array


def _copy_modules(package: Path) -> None:
    wanted = [_file_of(_CALLING)]
    for source in wanted:
        text = source.read_text(encoding="utf-8")
        wanted += [file for file in dict.fromkeys(_imported(text)) if file not in wanted]
        place = source.relative_to(_SOURCES)
        for parent in reversed(place.parents):
            (package / _COPY / parent).mkdir(exist_ok=True)
            (package / _COPY / parent / "__init__.py").touch()
        text = re.sub(r"(?m)^( *from )tensorkiln\b", rf"\1{package.name}.{_COPY}", text)
        (package / _COPY / place).write_text(text, encoding="utf-8", newline="\n")


def _imported(text: str) -> Iterator[Path]:
    """The files of Tensorkiln that importing a module runs."""
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.ImportFrom):
            root, _, module = (statement.module or "").partition(".")
            for each in statement.names if root == "tensorkiln" else ():
                inner = _file_of(f"{module}.{each.name}")
                yield inner if inner.is_file() else _file_of(module)


def _file_of(module: str) -> Path:
    path = _SOURCES.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _pack(contents: Path, record: Path, wheel: Path) -> None:
    """The archive has no dates, so the same model gives the same bytes."""
    files = sorted(path for path in contents.rglob("*") if path.is_file())
    lines = [f"{x.relative_to(contents).as_posix()},{_hash(x)},{x.stat().st_size}" for x in files]
    lines.append(f"{record.relative_to(contents).as_posix()},,\n")
    record.write_text("\n".join(lines), newline="\n")
    with zipfile.ZipFile(wheel, "x") as archive:
        for file in (*files, record):
            member = zipfile.ZipInfo(file.relative_to(contents).as_posix())
            member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, file.stat().st_size
            member.external_attr = 0o100644 << 16
            with file.open("rb") as source, archive.open(member, "w") as packed:
                shutil.copyfileobj(source, packed)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
