"""Rewriting graphs by patterns: ONNX in, and the same function in fewer, larger operators out."""

from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.cleanup import CLEANUPS
from tensorkiln.rewrite.driver import rewrite
from tensorkiln.rewrite.library import BUILT_IN, load_plugin, patterns_in, with_plugins
from tensorkiln.rewrite.output import data_file, rewrite_file, save, stored_bytes, to_proto
from tensorkiln.rewrite.report import Report
from tensorkiln.rewrite.rule import Example, Pattern, pattern, require

__all__ = [
    "BUILT_IN",
    "CLEANUPS",
    "Builder",
    "Example",
    "Operand",
    "Pattern",
    "Report",
    "data_file",
    "load_plugin",
    "pattern",
    "patterns_in",
    "require",
    "rewrite",
    "rewrite_file",
    "save",
    "stored_bytes",
    "to_proto",
    "with_plugins",
]
