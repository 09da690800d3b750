"""Plots of a model's latent features, or factors. They work for any model that has `transform`.

Plots for views whose rows are pictures. Each is one mosaic, so that it fits on one pair of axes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from mvh.data.containers import Name
from mvh.data.messages import listing, suggest
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.drawing import BLUE, COLOURS, GREY, ORANGE, axes, check_count, finish, heatmap, legend, literal
from mvh.evaluation.metrics import spread
from mvh.evaluation.sheets import read_view

MAX_CLASSES = len(COLOURS)


def plot_explained_variance(model: Estimator, X: Any, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Show the share of each view's variance that each of the `top` leading factors explains alone."""
    check_count("top", top)
    shares = model.explained_variance(X)
    shown = shares.loc[_ranked(_importance(model, shares))[:top]]
    ax = axes(ax)
    heatmap(ax, shown, "{x:.0%}")
    ax.set_title("Variance explained" + (f": {top} of {len(shares)} factors" if len(shares) > top else ""))
    return finish(ax)


def plot_top_weights(
    model: Estimator, X: Any, view: Name, *, factor: str | int | None = None, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Show the `top` columns of a view by their correlation with a factor: by default, the view's leading one."""
    check_count("top", top)
    layout, _, values = read_view(model, X, view)
    name = leading(model, X, view)[0] if factor is None else _factor_name(model, factor)
    weights = pd.Series(loadings(features(model, X)[[name]], values)[0] / spread(values), layout.names).dropna()
    weights = weights.iloc[np.argsort(-weights.abs().to_numpy(), kind="stable")[:top]].sort_values()
    ax = axes(ax)
    ax.barh(range(len(weights)), weights, color=np.where(weights > 0, BLUE, ORANGE), height=0.7)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set_yticks(range(len(weights)), map(literal, weights.index))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    spare = max(6 - len(weights), 0) / 2 + 0.6
    ax.set_ylim(-spare, len(weights) - 1 + spare)
    ax.set(xlim=(-1, 1), xlabel=f"Correlation with {literal(name)}", title=f"Top weights in {literal(view)}")
    return finish(ax)


def plot_latents(
    model: Estimator, X: Any, *, labels: Any = None, factors: tuple[Any, Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Scatter the rows on two factors: by default the leading one, and the one that adds most to it.

    `labels` colours the rows: a Series, matched by id if `X` has ids, or one value for each row.
    """
    table = features(model, X)
    colours = None if labels is None else align_labels(labels, Views(X))
    if factors is None:
        pair = _leading_pair(_importance(model, model.explained_variance(X)), table)
    elif isinstance(factors, str) or len(pair := [_factor_name(model, factor) for factor in factors]) != 2:
        raise ValueError(f"factors must be two names or positions, such as (0, 1), not {factors!r}.")
    x, y = (table[name].to_numpy() if name else np.arange(len(table)) for name in pair)
    ax = axes(ax)
    style: dict[str, Any] = {"s": np.clip(12_000 / len(x), 6, 30), "linewidths": 0, "alpha": 0.8, "rasterized": True}
    if colours is None:
        ax.scatter(x, y, color=BLUE, **style)
    else:
        _scatter_by_label(ax, x, y, colours, style)
    ax.set(xlabel=literal(pair[0]), ylabel=literal(pair[1] or "Row"), title="Rows in the latent space")
    return finish(ax)


def features(model: Estimator, X: Any) -> pd.DataFrame:
    """`transform` as a table numbered from 0, whichever container the model is set to return."""
    return pd.DataFrame(np.asarray(model.transform(X)), columns=model.get_feature_names_out())


def leading(model: Estimator, X: Any, view: Name) -> list[str]:
    """The factors, from the one that explains most of a view."""
    shares, name = model.explained_variance(X), model.schema_.view_name(view)
    if name not in shares:
        raise ValueError(f"View {name!r} doesn't vary in these rows. Pass more of them.")
    return _ranked(shares[[name]])


def loadings(factors: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Factor by column: the change in the column for one standard deviation of the factor, where it is observed."""
    seen = ~np.isnan(values)
    n = seen.sum(axis=0).clip(1)
    x = np.where(seen, values - np.nansum(values, axis=0) / n, 0)
    f = (factors - factors.mean()).to_numpy().T
    variance = f**2 @ seen / n - (f @ seen / n) ** 2
    return f @ x / n / np.sqrt(np.where(variance > 1e-24, variance, np.inf))


def align_labels(labels: Any, views: Views) -> pd.Series:
    """One label for each row of the views, in their order; NaN for a row that has none."""
    if isinstance(labels, pd.DataFrame):
        labels = labels.squeeze(axis=1)
    if np.ndim(labels) != 1:
        raise ValueError(f"labels must be one column, with a value for each row; got shape {np.shape(labels)}.")
    if isinstance(labels, pd.Series) and views.index is not None:
        if labels.index.has_duplicates or not labels.index.isin(views.index).any():
            raise ValueError(
                f"The ids of labels ({listing(labels.index, 3)}) must be unique, and among those of the views"
                f" ({listing(views.index, 3)}). To pair them by position, pass an array."
            )
        return labels.reindex(views.index)
    if len(labels) != views.shape[0]:
        raise ValueError(f"There are {len(labels):,} labels for {views.shape[0]:,} rows. Give one for each row.")
    return pd.Series(labels)


def _importance(model: Estimator, shares: pd.DataFrame) -> pd.DataFrame:
    """Views count equally, except that explaining one of very few columns is easy and counts for less."""
    return shares * [min(model.schema_.views[view].width, 10) for view in shares]


def _ranked(shares: pd.DataFrame) -> list[str]:
    return list(shares.sum(axis=1).sort_values(ascending=False, kind="stable").index)


def _leading_pair(shares: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    """Two factors' names; the second is empty if the model has only one."""
    first = _ranked(shares)[0]
    overlap = np.nan_to_num(loadings(table[[first]], table.to_numpy())[0] / spread(table.to_numpy())) ** 2
    return [first, *_ranked(shares.mul(1 - overlap, axis=0).drop(first)), ""][:2]


def _factor_name(model: Estimator, factor: Any) -> str:
    names = list(model.get_feature_names_out())
    if isinstance(factor, int | np.integer) and 0 <= factor < len(names):
        return names[factor]
    if factor not in names:
        raise ValueError(f"Unknown factor {factor!r}.{suggest(factor, names)} The factors are {listing(names)}.")
    return factor


def _scatter_by_label(ax: Axes, x: np.ndarray, y: np.ndarray, labels: pd.Series, style: dict[str, Any]) -> None:
    """Many numbers get a colour scale; anything else a legend of the commonest classes."""
    title = "" if labels.name is None else literal(labels.name, 18)
    counts = labels.astype(object).value_counts()
    scale = labels.dtype.kind in "iuf" and len(counts) > MAX_CLASSES
    classes = list(counts.index[:MAX_CLASSES].sort_values(key=None if labels.dtype.kind in "iuf" else _as_text))
    codes = pd.Index(classes, dtype=object).get_indexer(labels.astype(object))
    plain = labels.isna().to_numpy() if scale else codes < 0
    ax.scatter(x[plain], y[plain], color=GREY, **style)
    if scale:
        points = ax.scatter(x[~plain], y[~plain], c=labels[~plain].astype(float), cmap="viridis", **style)
        finish(ax.figure.colorbar(points, ax=ax, label=title).ax)
        return
    ax.scatter(x[~plain], y[~plain], color=np.array(COLOURS)[codes[~plain]], **style)
    entries = [(f"{c:g}" if isinstance(c, float) else c, colour) for c, colour in zip(classes, COLOURS, strict=False)]
    entries += [("other" if len(counts) > MAX_CLASSES else "no label", GREY)] * bool(plain.any())
    handles = [ax.plot([], [], "o", color=colour)[0] for _, colour in entries]
    legend(ax, handles, [name for name, _ in entries], title=title, loc="upper left", bbox_to_anchor=(1, 1))


def _as_text(index: pd.Index) -> pd.Index:
    return index.map(str)


Shape = tuple[int, int]
GAP = 0.12
"""The space between pictures, as a share of the longer side of one."""


def plot_weight_images(
    model: Estimator, X: Any, view: Name, *, shape: Shape | None = None, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Show how each pixel of a view moves with each of its `top` leading factors: blue up, red down.

    `shape` is the height and width of a picture. It may be left out if the rows have that shape, or are square.
    """
    check_count("top", top)
    layout, _, values = read_view(model, X, view)
    if layout.labelled:
        raise ValueError(f"View {view!r} holds labels, so it can't be drawn as pictures. Use plot_top_weights.")
    height, width = picture_shape(layout.view.shape, shape, view)
    names = leading(model, X, view)[:top]
    weights = loadings(features(model, X)[names], values).reshape(-1, height, width)
    n_columns = min(len(names), 4)
    step_x, step_y = np.array([1.45, 1]) * max(height, width) * (1 + GAP)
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
    """Show the first `n` pictures of each entry of `rows`, such as the input, the truth and each model's prediction.

    All share one grey scale, from the range of the first two entries, so that a wild prediction can't wash out the
    others. Gaps are pink. `shape` is as in `plot_weight_images`.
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
    step_x, step_y = size + GAP * size.max()
    ax = axes(ax)
    for row, stack in enumerate(stacks.values()):
        for column, picture in enumerate(stack):
            _tile(ax, picture, column * step_x, row * step_y, **style)
    _frame(ax, (step_x, step_y), max(map(len, stacks.values())), len(stacks))
    ax.set_yticks(np.arange(len(stacks)) * step_y, map(literal, stacks))
    return finish(ax)


def picture_shape(row_shape: tuple[int, ...], shape: Shape | None, name: object) -> Shape:
    """The height and width of rows of this shape, checked against the caller's if given."""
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
    """Draw a picture centred on (x, y)."""
    height, width = picture.shape
    extent = (x - width / 2, x + width / 2, y + height / 2, y - height / 2)
    ax.imshow(picture, extent=extent, origin="upper", interpolation="nearest", **style)


def _frame(ax: Axes, step: tuple[float, float], n_columns: int, n_rows: int) -> None:
    ax.set(xlim=(-step[0] / 2, (n_columns - 0.5) * step[0]), ylim=((n_rows - 0.5) * step[1], -step[1] / 2))
    ax.set(xticks=[], yticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
