"""Axes and marks, as the elements of an SVG picture."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 58, 24, 14, 44
LETTER_WIDTH, LINE_HEIGHT = 7.6, 14
_LOG_FROM, _MOST_TICKS = 6, 7
_SMALLEST_LOGGED = 1e-6


@dataclass(frozen=True)
class Axis:
    """A linear or logarithmic axis, with its ticks as values and labels."""

    title: str
    # At the left or the bottom, and at the other end.
    start: float
    end: float
    ticks: Sequence[tuple[float, str]] = ()
    log: bool = False

    @classmethod
    def spanning(cls, title: str, values: Iterable[float], may_log: bool = False) -> "Axis":
        """An axis that covers the values with some room at each end, and has round ticks."""
        low, *_, high = sorted([*values] * 2)
        if log := may_log and high > _LOG_FROM * low > 0:
            room = (high / low) ** 0.06
            start, end, title = low / room, high * room, f"{title} (log scale)"
            decades = range(math.floor(math.log10(start)), math.ceil(math.log10(end)))
            digits = (1, 2, 5) if len(decades) < 4 else (1,)
            ticks = [digit * 10.0**decade for decade in decades for digit in digits]
        else:
            room = 0.08 * (high - low) or 0.05 * abs(high) or 1
            start, end = low - room if low else 0, high + room
            rough = (end - start) / _MOST_TICKS
            decade = 10.0 ** math.floor(math.log10(rough))
            step = next(digit * decade for digit in (1, 2, 5, 10) if digit * decade >= rough)
            ticks = [n * step for n in range(math.ceil(start / step), math.floor(end / step) + 1)]
        return cls(title, start, end, [(x, f"{x:g}") for x in ticks if start <= x <= end], log)

    def share(self, values: np.ndarray) -> np.ndarray:
        """How far along it each value lies, from 0 to 1."""
        scaled = np.append(values, [self.start, self.end])
        scaled = np.log(scaled.clip(_SMALLEST_LOGGED)) if self.log else scaled
        return (scaled[:-2] - scaled[-2]) / (scaled[-1] - scaled[-2])

    def steps(self, count: int) -> np.ndarray:
        """That many values, evenly spaced along it."""
        return (np.geomspace if self.log else np.linspace)(self.start, self.end, count)


@dataclass(frozen=True)
class Element:
    """An SVG element, with its tooltip."""

    tag: str
    attributes: dict[str, object]
    text: str = ""
    tip: str = ""


class Plot:
    """A chart. Marks take points in the axes' units, and CSS classes as their `style`."""

    def __init__(
        self, title: str, x: Axis, y: Axis, size: tuple[int, int] = (540, 300), left: int = LEFT
    ) -> None:
        self.title, self.x, self.y = title, x, y
        self.width, self.height = size
        self._left, self._right, self._floor = left, self.width - RIGHT, self.height - BOTTOM
        self.elements: list[Element] = []
        self.legend: list[tuple[str, str]] = []
        self._taken: list[tuple[float, float, float]] = []
        for value, text in x.ticks:
            self.line([(value, y.start), (value, y.end)], "grid")
            self._write(self._pixels([(value, y.start)])[0][0], self._floor + 16, text, "middle")
        for value, text in y.ticks:
            self.line([(x.start, value), (x.end, value)], "grid")
            self._write(left - 8, self._pixels([(x.start, value)])[0][1] + 4, text, "end")
        self._write((left + self._right) / 2, self.height - 8, x.title, "middle")
        self._write(-(TOP + self._floor) / 2, 12, y.title, "middle", transform="rotate(-90)")

    def line(self, points: Iterable[Point], style: str, tip: str = "") -> None:
        """Draw a line through the points."""
        path = " ".join(f"{x},{y}" for x, y in self._pixels(points))
        self.elements.append(Element("polyline", {"points": path, "class": style}, tip=tip))

    def dot(self, point: Point, style: str, tip: str = "", radius: float = 5) -> None:
        """Draw a dot, which labels will avoid."""
        ((x, y),) = self._pixels([point])
        self._taken.append((x - radius, x + radius, y + 4))
        attributes = {"cx": x, "cy": y, "r": radius, "class": style}
        self.elements.append(Element("circle", attributes, tip=tip))

    def label(self, point: Point, text: str) -> None:
        """Write beside the point, in the nearest free place inside the picture."""
        ((x, y),) = self._pixels([point])
        width = LETTER_WIDTH * len(text)
        places = [
            (left, left + width, y + 4 + lines * LINE_HEIGHT)
            for lines in (0, -1, 1, -2, 2, -3, 3)
            for left in (x + 9, x - 9 - width)
        ]
        place = next(filter(self._is_free, places), places[0])
        self._taken.append(place)
        on_left = place[0] < x
        self._write(place[on_left], place[2], text, "label end" if on_left else "label")

    def _is_free(self, place: tuple[float, float, float]) -> bool:
        left, right, y = place
        inside = self._left < left and right < self.width and TOP < y < self._floor
        return inside and not any(
            left < end and start < right and abs(y - other) < LINE_HEIGHT - 1
            for start, end, other in self._taken
        )

    def _write(self, x: float, y: float, text: str, style: str, **more: str) -> None:
        self.elements.append(Element("text", {"x": x, "y": y, "class": style, **more}, text))

    def _pixels(self, points: Iterable[Point]) -> list[list[float]]:
        xs, ys = np.array(list(points), float).T
        across = self._left + self.x.share(xs) * (self._right - self._left)
        down = self._floor - self.y.share(ys) * (self._floor - TOP)
        return np.stack([across, down], 1).round(1).tolist()
