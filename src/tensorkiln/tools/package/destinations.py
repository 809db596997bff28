"""Where a package is to run: an operating system, a family of processors, and its targets."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from tensorkiln.codegen import targets
from tensorkiln.codegen.targets import Target
from tensorkiln.errors import ModelError


@dataclass(frozen=True)
class System:
    name: str
    # As Zig and a wheel's tag spell it, with the oldest version that a package runs on.
    triple: str
    wheel_tags: dict[str, str]
    # The files of a library whose name is `{}`.
    shared: str
    static: str
    # What a program links with to use the shared library.
    stub: str
    # The family that most of its computers have.
    usual_machine: str = "x86_64"


SYSTEMS = {
    system.name: system
    for system in (
        System(
            "linux",
            "linux-gnu.2.17",
            {x: f"manylinux2014_{x}.manylinux_2_17_{x}" for x in ("x86_64", "aarch64")},
            shared="lib/lib{}.so",
            static="lib/lib{}.a",
            stub="lib/lib{}.so",
        ),
        System(
            "windows",
            "windows-gnu",
            {"x86_64": "win_amd64", "aarch64": "win_arm64"},
            shared="bin/{}.dll",
            static="lib/{}_static.lib",
            stub="lib/{}.lib",
        ),
        System(
            "macos",
            "macos.11.0",
            {"x86_64": "macosx_11_0_x86_64", "aarch64": "macosx_11_0_arm64"},
            shared="lib/lib{}.dylib",
            static="lib/lib{}.a",
            stub="lib/lib{}.dylib",
            usual_machine="aarch64",
        ),
    )
}
# The values of --arch.
_FAMILIES = {"x86-64": "x86_64", "aarch64": "aarch64"}


@dataclass(frozen=True)
class Destination:
    # The value of --target, and the best of those that it lists.
    targets: str
    target: Target
    machine: str
    # None for a target of another family, which its own cross compiler builds.
    system: System | None

    @classmethod
    def of(cls, os: str | None, arch: str | None, names: str | None) -> Destination:
        """What is not given is as on this computer, with every target of the family."""
        host = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
        if os not in (None, *SYSTEMS):
            raise ModelError(f"--os is one of {', '.join(SYSTEMS)}, not {os!r}")
        if arch not in (None, *_FAMILIES):
            raise ModelError(f"--arch is {' or '.join(_FAMILIES)}, not {arch!r}")
        system, family = SYSTEMS[os or host], _FAMILIES.get(arch or "")
        stated = targets.variants(names)[0].machine if names else None
        if stated and family and stated != family:
            raise ModelError(f"{names} is not a target for {arch}", "Leave out --arch.")
        native = targets.resolve("native").machine if system.name == host else None
        machine = stated or family or native or system.usual_machine
        names = names or ",".join(x.name for x in targets.TARGETS.values() if x.machine == machine)
        target = targets.variants(names)[0]
        if machine in _FAMILIES.values():
            return cls(names, target, machine, system)
        if os is not None and (target.is_bare or os != "linux"):
            raise ModelError(f"{target.name} does not run {os}", "Leave out --os.")
        return cls(names, target, machine, None)

    def __str__(self) -> str:
        return f"{self.system.name} on {self.machine}" if self.system else self.target.name
