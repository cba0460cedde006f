"""Painting a synthetic waterway, with exact labels.

The focal length is fixed in pixels, so a larger frame is a wider view of objects of the same size.
A model trained on small frames therefore still works on large ones.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

OBSTACLE, WATER, SKY = range(3)
KINDS = ("boat", "buoy")
COLOURS = {
    "red": (205, 40, 35),
    "green": (30, 165, 70),
    "yellow": (235, 205, 40),
    "white": (238, 238, 232),
}
_FOCAL_PIXELS = 220
_NEAREST_M, _FARTHEST_M = 10, 90
_DISTANCES_M = (20, 30, 50)
# Outlines within a unit box. The first part is painted in the thing's colour.
_PARTS = {
    "boat": (
        [(0, 0.45), (1, 0.4), (0.85, 1), (0.08, 1)],
        [(0.3, 0), (0.55, 0), (0.68, 0.45), (0.26, 0.45)],
    ),
    "buoy": (
        [(0.3, 0.2), (0.7, 0.2), (1, 0.85), (0.85, 1), (0.15, 1), (0, 0.85)],
        [(0.35, 0), (0.65, 0), (0.65, 0.2), (0.35, 0.2)],
    ),
}


@dataclass(frozen=True)
class Thing:
    """A boat or a buoy in a scene."""

    kind: str
    colour: str
    metres: float
    # Left, top, right and bottom, and the pixels that it covers within them.
    box: tuple[int, int, int, int]
    covered: np.ndarray

    @property
    def window(self) -> tuple[slice, slice]:
        """Its box, as an index into the frame."""
        return slice(self.box[1], self.box[3]), slice(self.box[0], self.box[2])


class Scene:
    """A frame with its labels and auxiliary inputs. The same random state gives the same scene."""

    def __init__(self, random: "np.random.RandomState", height: int, width: int) -> None:
        self._random, self._size = random, (height, width)
        self._rows = np.arange(height, dtype=np.float32)[:, None]
        across = np.arange(width, dtype=np.float32) - width / 2
        slope = random.uniform(-0.08, 0.08) * min(1, height / width)
        self._level = height * random.uniform(0.2, 0.5) + slope * across
        # An IMU's horizon is never quite the true one.
        reported = self._level + random.normal(0, 2) + random.normal(0, 0.005) * across
        self.horizon = (self._rows > reported).view(np.uint8)
        self.mask = np.where(self._rows > self._level, WATER, SKY).astype(np.uint8)
        self.things: list[Thing] = []
        self._canvas = self._sky()
        self._shore()
        self._water()
        self._place_things()
        self.radar = self._returns()
        grain = random.uniform(1, 6) * self._noise(1, 1)[..., None]
        lit = cv2.GaussianBlur(self._canvas, (3, 3), 0.5) * random.uniform(0.7, 1.1) + grain
        self.image = lit.clip(0, 255).astype(np.uint8)
        self.prompt, self.referred = self._sentence()

    @property
    def inputs(self) -> dict[str, Any]:
        """The frame and every auxiliary input, by the runner's names for them."""
        auxiliary = {"imu": self.horizon, "radar": self.radar, "prompt": self.prompt}
        return {"image": self.image, **auxiliary}

    def _noise(self, tall: float, wide: float) -> np.ndarray:
        """Smooth noise from -1 to 1, in patches of about that size."""
        height, width = self._size
        coarse = self._random.uniform(-1, 1, (int(height / tall) + 2, int(width / wide) + 2))
        return cv2.resize(coarse.astype(np.float32), (width, height))

    def _between(self, first: tuple[int, ...], second: tuple[int, ...]) -> np.ndarray:
        blend = first + self._random.uniform() * np.subtract(second, first)
        return (blend + self._random.uniform(-12, 12, 3)).astype(np.float32)

    def _sky(self) -> np.ndarray:
        high = self._between((70, 125, 210), (165, 170, 180))
        low = self._between((190, 210, 235), (235, 205, 180))
        fade = (self._rows / self._level.mean()).clip(0, 1)[..., None].astype(np.float32)
        clouds = self._random.uniform(0, 70) * self._noise(18, 60).clip(0)
        return high + (low - high) * fade + clouds[..., None]

    def _shore(self) -> None:
        random = self._random
        relief = random.uniform(8, 36) * (self._noise(999, 120)[0] + random.uniform(-0.7, 0.9))
        top = self._level - relief * (1 + 0.25 * self._noise(999, 7)[0])
        land = (relief > 2) & (self._rows > top) & (self._rows <= self._level + relief / 8)
        texture = 25 * self._noise(4, 5)[land][:, None]
        self._canvas[land] = self._between((45, 75, 45), (125, 110, 95)) + texture
        self.mask[land] = OBSTACLE

    def _water(self) -> None:
        random, width = self._random, self._size[1]
        ripples, columns = self._noise(1.5, 9), np.arange(width, dtype=np.float32)
        mirrored = (2 * self._level - self._rows).astype(np.float32)
        reflection = cv2.remap(
            self._canvas,
            columns + 4 * ripples,
            mirrored,
            cv2.INTER_LINEAR,
            None,
            cv2.BORDER_REPLICATE,
        )
        calm = random.uniform(0.1, 0.5)
        water = calm * reflection + (1 - calm) * self._between((25, 70, 115), (75, 95, 85))
        shade = random.uniform(6, 22) * (ripples + 0.6 * self._noise(8, 40))
        if random.uniform() < 0.5:
            sun = np.exp(-(((columns - random.uniform(0, width)) / random.uniform(10, 45)) ** 2))
            shade += 420 * (sun * self._noise(1.2, 3) - 0.25).clip(0)
        np.copyto(self._canvas, water + shade[..., None], where=self.mask[..., None] == WATER)

    def _place_things(self) -> None:
        random, (height, width) = self._random, self._size
        # The distance at the bottom edge varies, so that the image alone does not give distances.
        at_the_bottom_m = random.uniform(5, 10)
        wanted = random.randint(3, 6) + width // 200
        for _ in range(8 * wanted):
            kind, colour = KINDS[random.randint(2)], list(COLOURS)[random.randint(len(COLOURS))]
            metres = float(np.exp(random.uniform(np.log(_NEAREST_M), np.log(_FARTHEST_M))))
            scale = _FOCAL_PIXELS / metres
            if kind == "boat":
                wide = min(random.uniform(3, 9) * scale, random.uniform(40, 72), width / 2)
                tall = wide * random.uniform(0.35, 0.5)
            else:
                tall = min(random.uniform(1.3, 3.2) * scale, random.uniform(24, 40), height / 3)
                wide = tall * random.uniform(0.6, 0.85)
            tall, wide = max(3, round(tall)), max(3, round(wide))
            left = random.randint(width - wide + 1)
            level = self._level[left + wide // 2]
            bottom = int(np.clip(level + (height - level) * at_the_bottom_m / metres, tall, height))
            box = (left, bottom - tall, left + wide, bottom)
            if len(self.things) < wanted and not any(_touch(box, t.box) for t in self.things):
                self._paint(kind, colour, metres, box)

    def _paint(self, kind: str, colour: str, metres: float, box: tuple[int, int, int, int]) -> None:
        left, top, right, bottom = box
        parts, flipped = np.zeros((bottom - top, right - left), np.uint8), self._random.randint(2)
        for number, outline in reversed(list(enumerate(_PARTS[kind], 1))):
            corners = np.abs(np.subtract(outline, (flipped, 0))) * (np.array(parts.shape[::-1]) - 1)
            cv2.fillPoly(parts, [corners.round().astype(np.int32)], number)
        thing = Thing(kind, colour, metres, box, parts > 0)
        paints = np.array(
            [(0, 0, 0), COLOURS[colour], self._between((40, 40, 45), (170, 170, 175))]
        )
        paints = paints + self._random.uniform(-18, 18, 3)
        sprite = paints[parts] * np.linspace(1.05, 0.8, len(parts))[:, None, None]
        below = self._canvas[bottom : 2 * bottom - top, left:right]
        glints = self._random.uniform(0, 0.4, (len(below), 1)) * thing.covered[::-1][: len(below)]
        glints *= self.mask[bottom : 2 * bottom - top, left:right] == WATER
        below += glints[..., None] * (sprite[::-1][: len(below)] - below)
        self._canvas[thing.window][thing.covered] = sprite[thing.covered]
        self.mask[thing.window][thing.covered] = OBSTACLE
        self.things.append(thing)

    def _returns(self) -> np.ndarray:
        """Points of u, v, range, doppler and power: on each thing, and weak sea clutter."""
        random, (height, width) = self._random, self._size
        low, high = (0, self._level.max(), 5, -1, 1), (width, height, _FARTHEST_M, 1, 6)
        points = [random.uniform(low, high, (height * width // 4000, 5))]
        for thing in self.things:
            rows, columns = np.nonzero(thing.covered)
            hit = random.randint(len(rows), size=min(60, 4 + len(rows) // 8))
            speed = random.uniform(-4, 4) if thing.kind == "boat" else 0
            measured = random.normal((thing.metres, speed, 22), (0.3, 0.1, 2), (len(hit), 3))
            places = np.column_stack([columns[hit], rows[hit]]) + thing.box[:2] + 0.5
            points.append(np.hstack([places, measured]))
        return np.vstack(points)

    def _sentence(self) -> tuple[str, list[Thing]]:
        """A sentence that refers to at least one thing, and all the things that it refers to."""
        random = self._random
        chosen, form = self.things[random.randint(len(self.things))], random.uniform()
        alike = [thing for thing in self.things if thing.kind == chosen.kind]
        if form < 0.1:
            return f"all {chosen.kind}s", alike
        if form < 0.6:
            meant = [thing for thing in alike if thing.colour == chosen.colour]
            return f"the {chosen.colour} {chosen.kind}{'s' * (len(meant) > 1)}", meant
        limit = _DISTANCES_M[random.randint(len(_DISTANCES_M))]
        near = chosen.metres < limit
        meant = [thing for thing in alike if (thing.metres < limit) == near]
        return f"{chosen.kind}s {'closer' if near else 'farther'} than {limit} m", meant


def _touch(a: tuple[int, ...], b: tuple[int, ...], gap: int = 3) -> bool:
    return all(a[i] < b[i + 2] + gap and b[i] < a[i + 2] + gap for i in (0, 1))
