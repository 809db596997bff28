"""From a planned program to a folder of C."""

from tensorkiln.codegen.emit.folder import EmitOptions, write_folder
from tensorkiln.codegen.emit.manifest import FORMAT_VERSION, Manifest

__all__ = ["FORMAT_VERSION", "EmitOptions", "Manifest", "write_folder"]
