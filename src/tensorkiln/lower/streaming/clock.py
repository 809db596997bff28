"""The time of a stream."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.lower.flow import Region
from tensorkiln.lower.streaming.memory import Members, counter
from tensorkiln.te import Dim, Expr


@dataclass(frozen=True)
class Moment:
    """The time of one block, in steps of the input: it starts at `period * turn + phase`."""

    turn: Dim
    phase: Dim
    period: int
    block: Dim
    # How far away the signal's end is. `far` is as good as never.
    left: Dim
    far: int
    # The periods that have passed beside those in `turn`.
    skipped: Expr | None = None

    @property
    def now(self) -> Expr:
        return te.as_index(self.period * self.turn + self.phase)


class Clock:
    """A stream never ends, and indices have 32 bits on small targets.

    Once all boundaries are passed, every period is like the next. So the clock stays in that one,
    and counts the periods that it skips for the formulas that take the position as a number.
    """

    def __init__(self, members: Members, period: int, reach: int, block: Dim, grain: int) -> None:
        self.position = members.add("stream_position", (), INT64)
        self.end = members.add("stream_end", (), INT64)
        self._now = members.add("stream_clock", (), INT32)
        self._skipped = members.add("stream_skipped", (), INT64)
        self._period, self._block, self._grain = period, block, grain
        self._far = reach + te.upper(block)
        self._last_turn = -(-2 * self._far // period)
        self.horizon = (self._last_turn + 1) * period

    def present(self, region: Region) -> Moment:
        now = counter(region, "now", self._now[()], self.horizon - 1)
        far, end = self._far, self.end[()]
        # Shifted to start at 0, which lets divisions of it simplify.
        ahead = te.where(end > 0, te.clamp(end - 1 - self.position[()], -far, far), far) + far
        left = counter(region, "left", ahead, 2 * far) - far
        turn, phase = self._split(region, now)
        return Moment(turn, phase, self._period, self._block, left, far, self._skipped[()])

    def earlier(self, region: Region, blocks: Dim) -> Moment:
        """So many of the largest blocks before the first step of the input."""
        block = te.upper(self._block)
        turn, phase = self._split(region, -blocks * block)
        return Moment(turn, phase, self._period, block, self._far + blocks * block, self._far)

    def _split(self, region: Region, now: Dim) -> tuple[Dim, Dim]:
        turn, grains = te.as_index(now // self._period), self._period // self._grain
        phase = region.define("phase", now // self._grain % grains, 0, grains - 1)
        return region.define("turn", turn, turn.lo, turn.hi), phase * self._grain

    def advance(self, region: Region, moment: Moment) -> None:
        then = moment.now + self._block
        skipped = te.maximum(then // self._period - self._last_turn, 0)
        region.store(self._now[()], then - skipped * self._period)
        region.store(self._skipped[()], self._skipped[()] + te.cast(skipped, INT64))
        region.store(self.position[()], self.position[()] + te.cast(self._block, INT64))
