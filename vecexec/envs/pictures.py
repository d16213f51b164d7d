"""Drawing the small envs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from vecexec._util.trees import Array

Color = tuple[int, int, int]

SIZE = 240  # pixels
PAPER, LINE, AGENT = (250, 250, 250), (205, 210, 215), (21, 101, 192)
GOAL, KEY = (102, 187, 106), (255, 193, 7)


def blank() -> Array:
    return np.full((SIZE, SIZE, 3), PAPER, np.uint8)


def disc(picture: Array, x: float, y: float, radius: float, color: Color) -> None:
    """All three are shares of the picture's side, from its top left corner."""
    down, right = (np.indices((SIZE, SIZE)) + 0.5) / SIZE
    picture[np.hypot(right - x, down - y) <= radius] = color


def grid(size: int, marks: Iterable[tuple[int, int, Color]], agent: tuple[int, int]) -> Array:
    """Cells are given by their row and column."""
    picture = blank()
    cells = np.arange(SIZE) * size // SIZE
    for row, column, color in marks:
        picture[np.ix_(cells == row, cells == column)] = color
    borders = np.flatnonzero(np.diff(cells))
    picture[borders] = picture[:, borders] = LINE
    disc(picture, (agent[1] + 0.5) / size, (agent[0] + 0.5) / size, 0.3 / size, AGENT)
    return picture


def bars(heights: Array, marked: int | None = None) -> Array:
    """Heights are shares of the picture's."""
    picture = blank()
    places = (np.arange(SIZE) + 0.5) * len(heights) / SIZE
    for index, height in enumerate(heights):
        top = round(SIZE * (1 - 0.9 * float(np.clip(height, 0.02, 1))))
        picture[top:, abs(places - index - 0.5) < 0.35] = AGENT if index == marked else GOAL
    return picture
