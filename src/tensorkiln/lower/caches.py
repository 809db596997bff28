"""Guessing which inputs and outputs of a model are a cache, in order to suggest `--state`."""

from __future__ import annotations

import re
import shlex
from difflib import SequenceMatcher

import onnx_ir as ir

from tensorkiln.lower.states import States, matches

_TOKEN = re.compile(r"[A-Za-z]+|\d+|.", re.DOTALL)
_CACHE_WORDS = re.compile("past|cache|kv|state|mem", re.IGNORECASE)


def state_advice(graph: ir.Graph, paired: States) -> str:
    """A sentence with the options that would pair the inputs that look like a cache, or nothing."""
    inputs = {x.name or "": x for x in graph.inputs if x.name not in paired}
    outputs = {x.name or "": x for x in graph.outputs}
    options = []
    for name in list(inputs):
        if name not in inputs:
            continue
        alike = [x for x in outputs if _may_follow(outputs[x], inputs[name])]
        patterns = [_pattern(output, name) for output in alike]
        found = {x: matches(*x, list(outputs), list(inputs)) for x in patterns}
        sound = [
            pattern
            for pattern, pairs in found.items()
            if all(_may_follow(outputs[output], inputs[state]) for output, state in pairs)
        ]
        if best := max(sound, key=lambda x: (len(found[x]), -len("".join(x))), default=None):
            options.append(f"--state {shlex.quote('='.join(best))}")
            for output, state in found[best]:
                del outputs[output], inputs[state]
    if not options:
        return ""
    return (
        f" The model seems to have a cache: {' '.join(options)} (states=) keeps it between calls, "
        "and its length then takes a range from 0."
    )


def _may_follow(output: ir.Value, state: ir.Value) -> bool:
    """Whether the output could be the next value of an input that is named like a cache."""
    is_named_so = _CACHE_WORDS.search(state.name or "")
    if not is_named_so or not state.shape or output.dtype not in (None, state.dtype):
        return False
    if output.shape is None:
        return True
    pairs = zip(output.shape, state.shape, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(output.shape) == len(state.shape) and not differ


def _pattern(output: str, name: str) -> tuple[str, str]:
    """The two names, with `*` for the longest run of words that they have in common."""
    left, right = _TOKEN.findall(output), _TOKEN.findall(name)
    a, b, size = SequenceMatcher(None, left, right, autojunk=False).find_longest_match()
    words = [n for n in range(size) if left[a + n].isalnum()]
    if not words or "*" in output + name:
        return output, name

    def starred(tokens: list[str], start: int) -> str:
        return "".join([*tokens[: start + words[0]], "*", *tokens[start + words[-1] + 1 :]])

    return starred(left, a), starred(right, b)
