"""From a planned program to a folder of C."""

from tensorkiln.emit.folder import EmitOptions, write_folder
from tensorkiln.emit.manifest import FORMAT_VERSION, Manifest

__all__ = ["FORMAT_VERSION", "EmitOptions", "Manifest", "write_folder"]
