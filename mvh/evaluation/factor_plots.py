"""Plots of a model's latent features, or factors. They work for any model that has `transform`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mvh.data.containers import Name
from mvh.data.messages import listing, suggest
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import read_view
from mvh.evaluation.drawing import BLUE, COLOURS, GREY, ORANGE, axes, check_count, finish, heatmap, legend, literal
from mvh.evaluation.metrics import column_std

MAX_CLASSES = len(COLOURS)


def plot_explained_variance(model: Estimator, X: Any, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Show the fraction of each view's variance that each factor explains on its own, as a heat map.

    Args:
        model: a fitted model.
        X: views, in any form that `fit` takes.
        top: how many of the leading factors to show.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("top", top)
    explained = model.explained_variance(X)
    shown = explained.loc[_ranked(_importance(model, explained))[:top]]
    ax = axes(ax)
    heatmap(ax, shown, "{x:.0%}")
    ax.set_title("Variance explained" + (f": {top} of {len(explained)} factors" if len(explained) > top else ""))
    return finish(ax)


def plot_top_weights(
    model: Estimator, X: Any, view: Name, *, factor: str | int | None = None, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Show the columns of a view that are most strongly correlated with a factor, as a bar chart.

    Args:
        model: a fitted model.
        X: views, in any form that `fit` takes.
        view: the view whose columns are shown.
        factor: the factor's name or position. By default it is the one that explains most of the view.
        top: how many columns to show.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("top", top)
    layout, _, values = read_view(model, X, view)
    name = leading_factors(model, X, view)[0] if factor is None else _factor_name(model, factor)
    correlations = loadings(features(model, X)[[name]], values)[0] / column_std(values)
    weights = pd.Series(correlations, layout.names).dropna()
    weights = weights.iloc[np.argsort(-weights.abs().to_numpy(), kind="stable")[:top]].sort_values()
    ax = axes(ax)
    ax.barh(range(len(weights)), weights, color=np.where(weights > 0, BLUE, ORANGE), height=0.7)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set_yticks(range(len(weights)), map(literal, weights.index))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    margin = max(6 - len(weights), 0) / 2 + 0.6
    ax.set_ylim(-margin, len(weights) - 1 + margin)
    ax.set(xlim=(-1, 1), xlabel=f"Correlation with {literal(name)}", title=f"Top weights in {literal(view)}")
    return finish(ax)


def plot_latents(
    model: Estimator, X: Any, *, labels: Any = None, factors: tuple[Any, Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Show the rows in the plane of two factors, as a scatter plot.

    Args:
        model: a fitted model.
        X: views, in any form that `fit` takes.
        labels: what colours the points: one value for each row, or a Series that is matched by id if `X` has ids.
        factors: two names or positions. By default they are the leading factor, and the one that adds most to it.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    table = features(model, X)
    colours = None if labels is None else align_labels(labels, Views(X))
    if factors is None:
        pair = _leading_pair(_importance(model, model.explained_variance(X)), table)
    else:
        pair = [] if isinstance(factors, str) else [_factor_name(model, factor) for factor in factors]
        if len(pair) != 2:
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
    """The result of `transform` as a DataFrame with rows numbered from 0, whichever container the model returns."""
    return pd.DataFrame(np.asarray(model.transform(X)), columns=model.get_feature_names_out())


def leading_factors(model: Estimator, X: Any, view: Name) -> list[str]:
    """The names of the factors, in falling order of how much of a view they explain."""
    explained = model.explained_variance(X)
    name = model.schema_.view_name(view)
    if name not in explained:
        raise ValueError(f"View {name!r} doesn't vary in these rows. Pass more of them.")
    return _ranked(explained[[name]])


def loadings(factors: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Regress each column on each factor alone, over the rows in which the column is observed.

    Args:
        factors: (rows, factors).
        values: (rows, columns), with NaN for a missing value.

    Returns:
        (factors, columns): the change in the column for one standard deviation of the factor.
    """
    observed = ~np.isnan(values)
    n = observed.sum(axis=0).clip(1)
    x = np.where(observed, values - np.nansum(values, axis=0) / n, 0)
    f = (factors - factors.mean()).to_numpy().T
    variance = f**2 @ observed / n - (f @ observed / n) ** 2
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


def _importance(model: Estimator, explained: pd.DataFrame) -> pd.DataFrame:
    """Weight the explained variances, factor by view, for ranking the factors.

    Views count equally, except that one of very few columns is easy to explain and so counts for less.
    """
    return explained * [min(model.schema_.views[view].width, 10) for view in explained]


def _ranked(explained: pd.DataFrame) -> list[str]:
    """The factors, in falling order of their sums over the views."""
    return list(explained.sum(axis=1).sort_values(ascending=False, kind="stable").index)


def _leading_pair(explained: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    """The leading factor, and the best other once each is discounted by its squared correlation with the first.

    The second name is empty if the model has only one factor.
    """
    first = _ranked(explained)[0]
    overlap = np.nan_to_num(loadings(table[[first]], table.to_numpy())[0] / column_std(table.to_numpy())) ** 2
    return [first, *_ranked(explained.mul(1 - overlap, axis=0).drop(first)), ""][:2]


def _factor_name(model: Estimator, factor: Any) -> str:
    """The name of a factor that is given by its name or its position."""
    names = list(model.get_feature_names_out())
    if isinstance(factor, int | np.integer) and 0 <= factor < len(names):
        return names[factor]
    if factor not in names:
        raise ValueError(f"Unknown factor {factor!r}.{suggest(factor, names)} The factors are {listing(names)}.")
    return factor


def _scatter_by_label(ax: Axes, x: np.ndarray, y: np.ndarray, labels: pd.Series, style: dict[str, Any]) -> None:
    """Colour the points by a colour scale if the labels are many distinct numbers, or else by the commonest classes."""
    title = "" if labels.name is None else literal(labels.name, 18)
    counts = labels.astype(object).value_counts()
    continuous = labels.dtype.kind in "iuf" and len(counts) > MAX_CLASSES
    classes = list(counts.index[:MAX_CLASSES].sort_values(key=None if labels.dtype.kind in "iuf" else _as_text))
    codes = pd.Index(classes, dtype=object).get_indexer(labels.astype(object))
    grey = labels.isna().to_numpy() if continuous else codes < 0
    ax.scatter(x[grey], y[grey], color=GREY, **style)
    if continuous:
        points = ax.scatter(x[~grey], y[~grey], c=labels[~grey].astype(float), cmap="viridis", **style)
        finish(ax.figure.colorbar(points, ax=ax, label=title).ax)
        return
    ax.scatter(x[~grey], y[~grey], color=np.array(COLOURS)[codes[~grey]], **style)
    entries = [(f"{c:g}" if isinstance(c, float) else c, colour) for c, colour in zip(classes, COLOURS, strict=False)]
    if grey.any():
        entries.append(("other" if len(counts) > MAX_CLASSES else "no label", GREY))
    handles = [ax.plot([], [], "o", color=colour)[0] for _, colour in entries]
    legend(ax, handles, [name for name, _ in entries], title=title, loc="upper left", bbox_to_anchor=(1, 1))


def _as_text(index: pd.Index) -> pd.Index:
    return index.map(str)
