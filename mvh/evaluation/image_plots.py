"""Plots of views whose rows are images. Each plot is one mosaic, so that it fits on one pair of axes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from mvh.data.containers import Name
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import read_view
from mvh.evaluation.drawing import axes, check_count, finish, literal
from mvh.evaluation.factor_plots import features, leading_factors, loadings

Shape = tuple[int, int]
"""The height and width of an image."""
SPACING = 0.12
"""The space between images, as a fraction of the longer side of one."""


def plot_weight_images(
    model: Estimator, X: Any, view: Name, *, shape: Shape | None = None, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Show how each pixel of a view changes with each factor: blue where it rises, and red where it falls.

    Args:
        model: a fitted model.
        X: views, in any form that `fit` takes.
        view: a view whose rows are images.
        shape: the height and width of an image. It may be left out if the rows have that shape, or are square.
        top: how many factors to show, from the one that explains most of the view.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("top", top)
    layout, _, values = read_view(model, X, view)
    if layout.class_columns:
        raise ValueError(f"View {view!r} holds labels, so it can't be drawn as pictures. Use plot_top_weights.")
    height, width = picture_shape(layout.view.shape, shape, view)
    names = leading_factors(model, X, view)[:top]
    weights = loadings(features(model, X)[names], values).reshape(-1, height, width)
    n_columns = min(len(names), 4)
    step_x, step_y = np.array([1.45, 1]) * max(height, width) * (1 + SPACING)
    step_y += height - 0.85 * max(height, width)
    ax = axes(ax)
    for i, (name, picture) in enumerate(zip(names, weights, strict=True)):
        x, y = i % n_columns * step_x, i // n_columns * step_y
        limit = np.abs(picture).max() or 1
        _tile(ax, picture, x, y, cmap="RdBu", vmin=-limit, vmax=limit)
        ax.text(x, y + height / 2, literal(name, 18), ha="center", va="top", size="x-small", linespacing=1.6)
    _frame(ax, (step_x, step_y), n_columns, math.ceil(len(names) / n_columns))
    ax.set_title(f"Weights in {literal(view)}")
    return finish(ax)


def plot_images(rows: Mapping[str, Any], *, shape: Shape | None = None, n: int = 10, ax: Axes | None = None) -> Axes:
    """Show rows of images above each other, such as the input, the truth and each model's prediction.

    All share one grey scale, from the range of the first two rows, so that a wild prediction can't wash out the
    others. Missing pixels are pink.

    Args:
        rows: name -> images, (images, height, width) or (images, pixels).
        shape: the height and width of an image. It may be left out if the images have that shape, or are square.
        n: how many images of each row to show.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("n", n)
    if not isinstance(rows, Mapping) or not rows:
        raise ValueError("rows must be a dict of name -> pictures, such as {'input': x, 'truth': y, 'ours': guess}.")
    stacks = {}
    for name, pictures in rows.items():
        array = np.asarray(pictures[:n], dtype=float)
        stacks[name] = array.reshape(len(array), *picture_shape(array.shape[1:], shape, name))
    reference = np.ma.masked_invalid(np.concatenate([stack.ravel() for stack in list(stacks.values())[:2]]))
    if not reference.count():
        raise ValueError("The first two entries of rows have no pixels to show.")
    style = {"cmap": colormaps["gray"].with_extremes(bad="#f3c9cf"), "vmin": reference.min(), "vmax": reference.max()}
    size = np.max([stack.shape[:0:-1] for stack in stacks.values()], axis=0)
    step_x, step_y = size + SPACING * size.max()
    ax = axes(ax)
    for row, stack in enumerate(stacks.values()):
        for column, picture in enumerate(stack):
            _tile(ax, picture, column * step_x, row * step_y, **style)
    _frame(ax, (step_x, step_y), max(map(len, stacks.values())), len(stacks))
    ax.set_yticks(np.arange(len(stacks)) * step_y, map(literal, stacks))
    return finish(ax)


def picture_shape(row_shape: tuple[int, ...], shape: Shape | None, name: object) -> Shape:
    """The height and width of the images that rows of `row_shape` hold: `shape` once checked, or else inferred."""
    size = math.prod(row_shape)
    if shape is None:
        found = row_shape if len(row_shape) == 2 else (math.isqrt(size),) * 2
    else:
        found = tuple(np.atleast_1d(shape).tolist())
    if not row_shape or len(found) != 2 or min(found) < 1 or math.prod(found) != size:
        raise ValueError(
            f"The rows of {name!r} have shape {row_shape}, which doesn't make"
            f" {'a square picture' if shape is None else f'a picture of shape {shape}'}. Give its (height, width)."
        )
    return found[0], found[1]


def _tile(ax: Axes, picture: np.ndarray, x: float, y: float, **style: Any) -> None:
    """Draw an image centred on (x, y)."""
    height, width = picture.shape
    extent = (x - width / 2, x + width / 2, y + height / 2, y - height / 2)
    ax.imshow(picture, extent=extent, origin="upper", interpolation="nearest", **style)


def _frame(ax: Axes, step: tuple[float, float], n_columns: int, n_rows: int) -> None:
    """Fit the axes around a grid of images whose centres are `step` apart, and hide the ticks and borders."""
    ax.set(xlim=(-step[0] / 2, (n_columns - 0.5) * step[0]), ylim=((n_rows - 0.5) * step[1], -step[1] / 2))
    ax.set(xticks=[], yticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
