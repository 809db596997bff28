"""Parsing a pattern into a tree."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.lower.ops.regex import characters
from tensorkiln.lower.ops.regex.characters import (
    ANY,
    NEWLINE,
    PERL,
    POSIX,
    Characters,
    complement,
    union,
)

Node: TypeAlias = "OneOf | Assertion | Chain | Choice | Repeat"

_MOST_REPEATS = 1000
_DEEPEST = 100
_CONTROLS = {"a": 7, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}


@dataclass(frozen=True)
class OneOf:
    ranges: Characters


@dataclass(frozen=True)
class Assertion:
    """At an end of the text (`A`, `z`), of a line (`^`, `$`), of a word (`b`) or of none (`B`)."""

    kind: str


@dataclass(frozen=True)
class Chain:
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Choice:
    options: tuple[Node, ...]


@dataclass(frozen=True)
class Repeat:
    item: Node
    least: int
    most: int | None


def parse(pattern: str) -> Node:
    parser = _Parser(pattern)
    tree = parser.choice(depth=0)
    if parser.take(r"\)"):
        parser.fail("a parenthesis is never opened")
    return tree


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        self._flags: frozenset[str] = frozenset()

    def fail(self, reason: str) -> NoReturn:
        raise ModelError(f"the pattern {self._pattern!r} is wrong at {self._at}: {reason}")

    def take(self, token: str) -> re.Match[str] | None:
        found = re.compile(token, re.DOTALL | re.ASCII).match(self._pattern, self._at)
        self._at = found.end() if found else self._at
        return found

    def choice(self, depth: int) -> Node:
        if depth > _DEEPEST:
            self.fail("its groups are nested too deeply")
        outer, options = self._flags, [self._chain(depth)]
        while self.take(r"\|"):
            options.append(self._chain(depth))
        self._flags = outer
        return Choice(tuple(options))

    def _chain(self, depth: int) -> Node:
        items: list[Node] = []
        repeated = False
        while not self.take(r"(?=[|)]|\Z)"):
            bounds = self._repetition()
            if bounds and (repeated or not items):
                self.fail("there is nothing to repeat")
            items += [Repeat(items.pop(), *bounds)] if bounds else self._atoms(depth)
            repeated = bounds is not None
        return Chain(tuple(items))

    def _repetition(self) -> tuple[int, int | None] | None:
        """Whether it is greedy makes no difference to a full match."""
        if found := self.take(r"([*+?])\??"):
            return int(found[1] == "+"), 1 if found[1] == "?" else None
        if not (found := self.take(r"\{(\d{1,9})(,?)(\d{0,9})\}\??")):
            return None
        least = int(found[1])
        most = int(found[3] or least)
        if not least <= most <= _MOST_REPEATS:
            self.fail(f"counts must ascend, and be at most {_MOST_REPEATS}")
        return least, None if found[2] and not found[3] else most

    def _atoms(self, depth: int) -> list[Node]:
        if found := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            outer = self._flags
            self._flags = outer.union(found[1]).difference(found[2] or "")
            if found[3] == ")":
                return []
            group, self._flags = self._group(depth), outer
            return [group]
        if self.take(r"\((\?P?<\w+>|(?!\?))"):
            return [self._group(depth)]
        if self.take(r"\("):
            self.fail("RE2 has no such group")
        if found := self.take(r"\\Q(.*?)(\\E|\Z)"):
            return [OneOf(self._cased(((point, point),))) for point in map(ord, found[1])]
        if found := self.take(r"\\([AzbB])"):
            return [Assertion(found[1])]
        if found := self.take(r"[$^]"):
            return [Assertion(found[0] if "m" in self._flags else {"^": "A", "$": "z"}[found[0]])]
        if self.take(r"\."):
            return [OneOf(ANY if "s" in self._flags else complement(NEWLINE))]
        if found := self.take(r"\[(\^?)"):
            return [OneOf(complement(self._bracket()) if found[1] else self._bracket())]
        if (named := self._named_set()) is not None:
            return [OneOf(named)]
        point = self._character()
        return [OneOf(self._cased(((point, point),)))]

    def _group(self, depth: int) -> Node:
        inner = self.choice(depth + 1)
        if not self.take(r"\)"):
            self.fail("a parenthesis is never closed")
        return inner

    def _bracket(self) -> Characters:
        parts: list[Characters] = []
        while not (parts and self.take(r"\]")):
            if found := self.take(r"\[:(\^?)(\w+):\]"):
                if found[2] not in POSIX:
                    self.fail(f"there is no class {found[2]!r}")
                parts.append(self._cased(POSIX[found[2]], negated=bool(found[1])))
            elif (named := self._named_set()) is not None:
                parts.append(named)
            else:
                first = self._character()
                last = self._character() if self.take(r"-(?!\])") else first
                if last < first:
                    self.fail("a range must ascend")
                parts.append(self._cased(((first, last),)))
        return union(*parts)

    def _named_set(self) -> Characters | None:
        if found := self.take(r"\\([dswDSW])"):
            return self._cased(PERL[found[1].lower()], found[1].isupper())
        if not (found := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name = found[3] or found[4]
        if name not in characters.categories():
            raise UnsupportedError(
                f"the pattern names {name!r}, but of Unicode's classes only the general "
                "categories, such as L and Nd, are supported",
                "Write it as ranges.",
            )
        return self._cased(characters.categories()[name], (found[1] == "P") != bool(found[2]))

    def _character(self) -> int:
        if found := self.take(r"\\x(?:([0-9A-Fa-f]{2})|\{0*(10[0-9A-Fa-f]{4}|[0-9A-Fa-f]{1,5})\})"):
            return int(found[1] or found[2], 16)
        if found := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return int(found[1], 8)
        if found := self.take(r"\\([atnvfr])"):
            return _CONTROLS[found[1]]
        if not (found := self.take(r"\\[^A-Za-z0-9]|[^\\]")):
            self.fail("it ends too early" if self.take(r"\\?\Z") else "this escape is not known")
        return ord(found[0][-1])

    def _cased(self, ranges: Characters, negated: bool = False) -> Characters:
        ranges = characters.in_any_case(ranges) if "i" in self._flags else ranges
        return complement(ranges) if negated else ranges
