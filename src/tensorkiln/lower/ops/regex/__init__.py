"""Regular expressions in the syntax of RE2, as tables that a loop can follow."""

from tensorkiln.lower.ops.regex.automaton import Automaton, compile_pattern

__all__ = ["Automaton", "compile_pattern"]
