"""The memory and the work that a compiled model needs."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.convention import argument_bytes


@dataclass(frozen=True)
class Costs:
    # The arena, and the states, inputs and outputs at their largest sizes.
    ram_bytes: int
    arena_bytes: int
    weight_bytes: int
    operations: int

    @classmethod
    def of(cls, manifest: Manifest) -> Costs:
        ram = manifest.arena_bytes + argument_bytes(manifest)
        return cls(ram, manifest.arena_bytes, manifest.weight_bytes, manifest.operations)

    @property
    def ram_text(self) -> str:
        arguments = self.ram_bytes - self.arena_bytes
        return f"{self.ram_bytes:,} bytes (arena {self.arena_bytes:,}, arguments {arguments:,})"
