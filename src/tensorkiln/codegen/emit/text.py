"""Making a model's names safe to put in C."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.errors import ModelError

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = """
BUFSIZ EOF I INFINITY INLINE KERNEL MAXFLOAT NAN NULL PHASED
complex errno i386 linux math_errhandling
stderr stdin stdout unix
"""
_STANDARD_FAMILIES = r"\w+_t|[A-Z0-9_]+_(MAX|MIN)|(M|FP|MATH|HUGE|EXIT|SEEK)_[A-Z0-9_]+"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS}".split())
# The targets of CMake's generators, and the keywords of the commands that take a library.
_CMAKE_WORDS = """
all clean depend edit_cache help install preinstall rebuild_cache ALL_BUILD INSTALL PACKAGE
RUN_TESTS ZERO_CHECK debug general optimized ALIAS INTERFACE PRIVATE PROPERTIES PUBLIC
"""
_LONGEST_NAME = 60


def identifier(name: str, fallback: str = "x") -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"[^A-Za-z0-9]+", "_", plain)[:_LONGEST_NAME].strip("_") or fallback
    if word[0].isdigit():
        word = f"{fallback}_{word}"
    standard = word in _RESERVED or re.fullmatch(_STANDARD_FAMILIES, word)
    return f"{word}_" if standard else word


def library_name(name: str) -> str:
    """The name of a model: the prefix of its symbols, and its target in CMake."""
    word = identifier(name, "model")
    return f"{word}_model" if word in _CMAKE_WORDS.split() else word


def identifiers(
    names: Iterable[str], fallback: str, model: str, taken: Iterable[str] = ()
) -> list[str]:
    """An identifier for each name, distinct even in upper case, since macros are made of them."""
    used = {word.upper() for word in taken}
    words = []
    for name in names:
        word = identifier(name, fallback)
        # A trailing underscore keeps it apart from the model's own macros.
        word = stem = word + "_" * (word.isupper() and word.startswith(f"{model.upper()}_"))
        for number in range(2, len(used) + 3):
            if word.upper() in used:
                word = f"{stem}_{number}"
        used.add(word.upper())
        words.append(word)
    return words


def comment(text: str) -> str:
    """Text that cannot end a comment, continue a line or form a trigraph."""
    plain = re.sub(r"[^ -\[\]-~]", lambda match: f"<U+{ord(match[0]):04X}>", text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", plain)


def model_name(source: object, name: str | None) -> str:
    if name is None:
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else "model"
        return library_name(stem)
    if library_name(name) != name:
        raise ModelError(
            "the name must be a C identifier that neither C nor CMake reserves, "
            f"such as {library_name(name)}"
        )
    return name
