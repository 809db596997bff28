"""From a planned program to a folder of C, which `folder.py` writes.

Calling a model needs only its manifest, so importing this package does not import the compiler.
"""

from tensorkiln.codegen.emit.manifest import FORMAT_VERSION, Manifest

__all__ = ["FORMAT_VERSION", "Manifest"]
