"""Choosing settings with few trials."""

import functools
from collections.abc import Callable, Sequence
from typing import Any


def descend(
    error: Callable[..., float], grids: Sequence[Sequence[Any]], start: Sequence[Any], tolerance: float = 1e-3
) -> tuple[Any, ...]:
    """Walk along one grid at a time, for as long as `error(*settings)` falls by the fraction `tolerance`."""

    def settings(point: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(grid[i] for grid, i in zip(grids, point, strict=True))

    error_at = functools.cache(lambda point: error(*settings(point)))
    point, previous = tuple(grid.index(value) for grid, value in zip(grids, start, strict=True)), None
    while point != previous:
        previous = point
        for axis, grid in enumerate(grids):
            for step in (1, -1):
                while 0 <= point[axis] + step < len(grid):
                    moved = (*point[:axis], point[axis] + step, *point[axis + 1 :])
                    if not error_at(moved) < (1 - tolerance) * error_at(point):
                        break
                    point = moved
    return settings(point)
