"""Generated pictures with the statistics of photographs: shaded shapes of all sizes that overlap.

This is the dead leaves model. Networks respond to it, where they stay silent on noise.
"""

import cv2
import numpy as np

_SHAPES = 40
_SMALLEST_SHARE, _LARGEST_SHARE = 0.01, 0.4


def picture(size: tuple[int, int], random: np.random.RandomState) -> np.ndarray:
    """A uint8 RGB frame of that height and width."""
    frame = np.full((*size, 3), 128, np.uint8)
    shares = np.exp(random.uniform(np.log(_SMALLEST_SHARE), np.log(_LARGEST_SHARE), _SHAPES))
    # The largest first, and the very first is the background.
    for share in sorted([4, *shares], reverse=True):
        paint(frame, random.uniform(0, size), share * max(size), random)
    grain = random.randint(-4, 5, frame.shape)
    return (cv2.GaussianBlur(frame, (3, 3), 0.6) + grain).clip(0, 255).astype(np.uint8)


def paint(
    frame: np.ndarray, centre: np.ndarray, radius: float, random: np.random.RandomState
) -> None:
    """Add one shaded or textured ellipse or rectangle, in place."""
    radii = np.maximum(1, radius * random.uniform(0.4, 1, 2))
    low = np.clip(centre - radii, 0, np.subtract(frame.shape[:2], 1)).astype(int)
    high = np.clip(centre + radii, low + 1, frame.shape[:2]).astype(int)
    window = frame[low[0] : high[0], low[1] : high[1]]
    # Mostly greyish, as in photographs, and never grey, which would hide swapped channels.
    colour = random.uniform(20, 235) + random.normal(0, 35, 3)
    cells, contrast = random.choice([2, 2, 5, 24]), random.choice([10, 25, 60])
    shading = random.normal(0, contrast, (cells, cells, 1)) + random.normal(0, 6, (cells, cells, 3))
    fill = cv2.resize((colour + shading).clip(0, 255).astype(np.uint8), window.shape[1::-1])
    rows, columns = np.ogrid[low[0] : high[0], low[1] : high[1]]
    distances = np.square((rows - centre[0]) / radii[0]) + np.square(
        (columns - centre[1]) / radii[1]
    )
    np.copyto(window, fill, where=(distances <= random.choice([1, 1, 3]))[..., None])
