"""Coordinate descent on grids of hyperparameters, which needs far fewer trials than a full grid search."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
Settings = TypeVar("Settings", bound="DataclassInstance")


def descend(
    error: Callable[..., float], grids: Sequence[Sequence[Any]], initial: Sequence[Any], tolerance: float = 1e-3
) -> tuple[Any, ...]:
    """Search along each hyperparameter's grid in turn, until none of them moves.

    Args:
        error: the positive error to minimise, with one argument per hyperparameter. It is called once per point.
        grids: the ordered values of each hyperparameter.
        initial: a value from each grid.
        tolerance: the fraction by which a step must lower the error to be taken.

    Returns:
        A local minimum, as a value from each grid.

    Examples:
        >>> descend(lambda x, y: 1 + (x - 3) ** 2 + (y - 1) ** 2, [range(5), range(5)], [0, 4])
        (3, 1)
    """
    error_at = functools.cache(lambda point: error(*point))
    point = tuple(initial)
    previous = None
    while point != previous:
        previous = point
        for axis, grid in enumerate(grids):
            line = [(*point[:axis], value, *point[axis + 1 :]) for value in grid]
            point = _line_search(error_at, line, point, tolerance)
    return point


def tune(
    error: Callable[[Settings], float], settings: Settings, name: str, grid: Sequence[Any], tolerance: float = 1e-4
) -> Settings:
    """Search along the grid of one field of a dataclass, for callers that choose the order of the fields themselves.

    Args:
        error: the positive error to minimise. It is called repeatedly on the same settings, so it should be cached.
        settings: where the search begins. Its value of the field must be in the grid.
        name: the field to vary.
        grid: the field's values, in order.
        tolerance: the fraction by which a step must lower the error to be taken.

    Returns:
        The settings with that field at a local minimum.
    """
    line = [dataclasses.replace(settings, **{name: value}) for value in grid]
    return _line_search(error, line, settings, tolerance)


def _line_search(error: Callable[[T], float], line: Sequence[T], initial: T, tolerance: float) -> T:
    """Step up the line from `initial`, and then down it, while each step lowers the error by the given fraction."""
    at = line.index(initial)
    for step in (1, -1):
        while 0 <= at + step < len(line) and error(line[at + step]) < (1 - tolerance) * error(line[at]):
            at += step
    return line[at]
