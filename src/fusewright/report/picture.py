"""Lays out the picture of an arena. Down is in pixels, and across in percent, to stretch without distorting text."""

import itertools
import math
from dataclasses import dataclass

from fusewright.report.timeline import Tenancy, Timeline

_HEIGHT = 280
_EMPTY_HEIGHT = 40
_LEAST_WIDTH = 720
_THINNEST_BOX = 2
_LETTER_WIDTH = 7
_LETTER_HEIGHT = 15
_LEAST_STEP_WIDTH = 12
_COLOURS = 6
_MOST_OFFSET_TICKS = 6
_MOST_STEP_TICKS = 16


@dataclass(frozen=True)
class Box:
    """The rectangle of one buffer: its lifetime across, and its place in the arena down."""

    tenancy: Tenancy
    x: float
    y: float
    width: float
    height: float
    colour: int

    @property
    def first_step(self) -> int:
        return math.floor(self.tenancy.start) + 1

    @property
    def last_step(self) -> int:
        return max(self.first_step, math.ceil(self.tenancy.stop))

    @property
    def name_direction(self) -> str | None:
        """The way in which the name fits, even when the picture is at its narrowest."""
        length = _LETTER_WIDTH * (len(self.tenancy.name) + 1)
        width = self.width / 100 * _LEAST_WIDTH
        if width >= length and self.height >= _LETTER_HEIGHT:
            return "across"
        return "down" if self.height >= length and width >= _LETTER_HEIGHT else None


class Picture:
    least_width = _LEAST_WIDTH

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._steps = len(timeline.steps)
        self.height = _HEIGHT if timeline.arena_bytes else _EMPTY_HEIGHT
        self.stretched_width = self._steps * _LEAST_STEP_WIDTH

    def x(self, time: float) -> float:
        return round(100 * time / max(self._steps, 1), 3)

    def y(self, offset: int) -> float:
        return round(self.height * (1 - offset / max(self._timeline.arena_bytes, 1)), 2)

    @property
    def offset_ticks(self) -> range:
        spacing = 1 << (self._timeline.arena_bytes // _MOST_OFFSET_TICKS).bit_length()
        return range(0, self._timeline.arena_bytes + 1, spacing)

    @property
    def step_ticks(self) -> range:
        spacings = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        spacing = next(each for each in spacings if self._steps <= each * _MOST_STEP_TICKS)
        return range(spacing, self._steps + 1, spacing)

    @property
    def boxes(self) -> list[Box]:
        """A box for each buffer, largest first, so that the small ones, drawn thicker than they are, stay on top."""
        fresh_colours = itertools.cycle(range(_COLOURS))
        colours: dict[str | None, int] = {}
        boxes = []
        for each in self._timeline.tenancies:
            colour = colours[each.replaces] if each.replaces else next(fresh_colours)
            colours[each.name] = colour
            bottom = self.y(each.offset)
            height = round(max(bottom - self.y(each.offset + each.nbytes), _THINNEST_BOX), 2)
            x = self.x(each.start)
            width = self.x(each.stop - each.start)
            boxes.append(Box(each, x, round(bottom - height, 2), width, height, colour))
        return sorted(boxes, key=lambda box: -box.tenancy.nbytes)
