"""What a compiled model takes of a device, and whether that is within a budget."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.emit import Manifest


@dataclass(frozen=True)
class Costs:
    # The arena, and all that the caller passes beside it at its largest size.
    ram_bytes: int
    arena_bytes: int
    weight_bytes: int
    operations: int

    @classmethod
    def of(cls, manifest: Manifest) -> Costs:
        bits = (port.capacity * port.element_type.bits for port in manifest.ports)
        ram = manifest.arena_bytes + sum(-(-count // 8) for count in bits)
        return cls(ram, manifest.arena_bytes, manifest.weight_bytes, manifest.operations)

    def excesses(self, max_ram: int | None, max_flash: int | None) -> list[str]:
        found = []
        if max_ram is not None and self.ram_bytes > max_ram:
            found.append(
                f"the model needs {self.ram_bytes:,} bytes of RAM ({self.arena_bytes:,} for the "
                f"arena), and --max-ram is {max_ram:,}. Smaller inputs or ranges need less."
            )
        if max_flash is not None and self.weight_bytes > max_flash:
            found.append(
                f"the weights take {self.weight_bytes:,} bytes, and --max-flash is {max_flash:,}. "
                "--exact keeps fast algorithms from enlarging them."
            )
        return found
