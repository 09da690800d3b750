"""Plots of a model's latent features, or factors. They work for any model that has `transform`."""

import re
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
MAX_VARIABLES = 10
FALSE_DISCOVERY_RATE = 0.05


def plot_explained_variance(model: Estimator, X: Any, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Show the fraction of each view's variance that each factor explains on its own, as a heat map.

    The factors are computed from all of `X`, so one that merely adds up two unrelated views explains some of each.
    `write_report` tests whether a factor really links them.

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
    shown = explained.loc[_ranked(importance(model, explained))[:top]]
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
        pair = _leading_pair(importance(model, model.explained_variance(X)), table)
    else:
        pair = [] if isinstance(factors, str) else [_factor_name(model, factor) for factor in factors]
        if len(pair) != 2:
            raise ValueError(f"factors must be two names or positions, such as (0, 1), not {factors!r}.")
    return draw_latents(table, pair, colours, ax=ax)


def draw_latents(table: pd.DataFrame, pair: list[str], colours: pd.Series | None, *, ax: Axes | None) -> Axes:
    """Draw `plot_latents` from the factors' values. If the second name is empty, the rows' positions stand in."""
    x, y = (table[name].to_numpy() if name else np.arange(len(table)) for name in pair)
    ax = axes(ax)
    style: dict[str, Any] = {"s": np.clip(12_000 / len(x), 6, 30), "linewidths": 0, "alpha": 0.8, "rasterized": True}
    if colours is None:
        ax.scatter(x, y, color=BLUE, **style)
    else:
        _scatter_by_label(ax, x, y, colours, style)
    ax.set(xlabel=literal(pair[0]), ylabel=literal(pair[1] or "Row"), title="Rows in the latent space")
    return finish(ax)


def plot_associations(associations: pd.DataFrame, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Show how strongly each factor goes with each column of the metadata, as a heat map.

    A star marks a correlation that is significant at a false discovery rate of 5%.

    Args:
        associations: a result of `factor_associations`.
        top: how many factors to show, from those with the clearest associations. At most ten variables are shown.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("top", top)
    _check_table(associations, "factor_associations", "factor", "variable", "correlation", "p_value", "q_value")
    ranked = associations.sort_values("p_value", kind="stable")
    factors = sorted(ranked["factor"].unique()[:top], key=_natural_order)
    variables = ranked["variable"].unique()[:MAX_VARIABLES]
    cells = ranked.set_index(["factor", "variable"])
    strengths, q_values = (cells[name].unstack().loc[factors, variables] for name in ("correlation", "q_value"))
    ax = axes(ax)
    heatmap(ax, strengths.abs().fillna(0), "{x:.2f}")
    for text, r, q in zip(
        ax.texts[-strengths.size :], strengths.to_numpy().flat, q_values.to_numpy().flat, strict=True
    ):
        text.set_text("" if np.isnan(r) else f"{r:.2f}{'*' if q < FALSE_DISCOVERY_RATE else ''}")
    ax.set_title("Factors against metadata")
    return finish(ax)


def plot_stability(stability: pd.DataFrame, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Show how well each factor comes back in fits on other rows: a dot at the median, and a line to the lowest.

    Args:
        stability: a result of `factor_stability`.
        top: how many factors to show, from the first.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    check_count("top", top)
    _check_table(stability, "factor_stability", "median", "lowest")
    shown = stability[:top]
    ax = axes(ax)
    ax.hlines(range(len(shown)), shown["lowest"], shown["median"], color=GREY, linewidth=3)
    ax.plot(shown["median"], range(len(shown)), "o", color=BLUE, clip_on=False)
    ax.set_yticks(range(len(shown)), map(literal, shown.index))
    title = "Stability" + (f": {top} of {len(stability)} factors" if len(stability) > top else "")
    ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5), xlabel="Correlation with its match in another fit", title=title)
    return finish(ax)


def draw_against(factor: pd.Series, variable: pd.Series, *, ax: Axes | None) -> Axes:
    """Draw a factor against a column of metadata with the same rows: a scatter, or a strip for each class."""
    known = variable.notna().to_numpy()
    y, x = factor.to_numpy()[known], variable[known].infer_objects()
    ax = axes(ax)
    style: dict[str, Any] = {"s": np.clip(3000 / len(y), 4, 18), "linewidths": 0, "alpha": 0.8, "rasterized": True}
    if x.dtype.kind in "iufM" and x.nunique() > MAX_CLASSES:
        ax.scatter(x, y, color=BLUE, **style)
        ax.tick_params(axis="x", rotation=35 * (x.dtype.kind == "M"))
    else:
        classes, codes = _commonest_classes(x)
        shown = codes >= 0
        jitter = np.random.default_rng(0).uniform(-0.22, 0.22, shown.sum())
        ax.scatter(codes[shown] + jitter, y[shown], color=np.array(COLOURS)[codes[shown]], **style)
        names = [literal(name, 12) for name in classes]
        crowded = len(names) * max(map(len, names)) > 30
        ax.set_xticks(range(len(names)), names, rotation=35 * crowded, ha="right" if crowded else "center")
        ax.set_xlim(-0.6, len(names) - 0.4)
    ax.set(xlabel=literal(variable.name), ylabel=literal(factor.name))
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
    name = getattr(labels, "name", None)
    return align_rows(labels, views, "labels").iloc[:, 0].rename(name)


def align_rows(table: Any, views: Views, argument: str) -> pd.DataFrame:
    """A table with a row for each of the views' rows, matched by id if both have ids. `argument` names it in errors."""
    has_ids = isinstance(table, pd.Series | pd.DataFrame) and views.index is not None
    frame = pd.Series(table).to_frame() if np.ndim(table) == 1 else pd.DataFrame(table)
    if frame.columns.has_duplicates:
        twice = listing(frame.columns[frame.columns.duplicated()].unique())
        raise ValueError(f"{argument} has duplicate column names: {twice}. Rename or drop them.")
    if has_ids:
        if frame.index.has_duplicates or not frame.index.isin(views.index).any():
            raise ValueError(
                f"The ids of {argument} ({listing(frame.index, 3)}) must be unique, and among those of the views"
                f" ({listing(views.index, 3)}). To pair them by position, pass an array."  # type: ignore[arg-type]
            )
        return frame.reindex(views.index)
    if len(frame) != views.shape[0]:
        what = argument if argument == "labels" else f"rows of {argument}"
        raise ValueError(f"There are {len(frame):,} {what} for {views.shape[0]:,} rows. Give one for each row.")
    return frame


def importance(model: Estimator, explained: pd.DataFrame) -> pd.DataFrame:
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
    many = labels.nunique() > MAX_CLASSES
    continuous = labels.dtype.kind in "iuf" and many
    classes, codes = _commonest_classes(labels)
    grey = labels.isna().to_numpy() if continuous else codes < 0
    ax.scatter(x[grey], y[grey], color=GREY, **style)
    if continuous:
        points = ax.scatter(x[~grey], y[~grey], c=labels[~grey].astype(float), cmap="viridis", **style)
        finish(ax.figure.colorbar(points, ax=ax, label=title).ax)
        return
    ax.scatter(x[~grey], y[~grey], color=np.array(COLOURS)[codes[~grey]], **style)
    entries = list(zip(classes, COLOURS, strict=False))
    if grey.any():
        entries.append(("other" if many else "no label", GREY))
    handles = [ax.plot([], [], "o", color=colour)[0] for _, colour in entries]
    legend(ax, handles, [name for name, _ in entries], title=title, loc="upper left", bbox_to_anchor=(1, 1))


def _commonest_classes(labels: pd.Series) -> tuple[list[str], np.ndarray]:
    """The names of as many classes as there are colours, in order, and each row's position among them or else -1."""
    counts = labels.astype(object).value_counts()
    classes = list(counts.index[:MAX_CLASSES].sort_values(key=None if labels.dtype.kind in "iuf" else _as_text))
    codes = pd.Index(classes, dtype=object).get_indexer(labels.astype(object))
    return [f"{c:g}" if isinstance(c, float) else str(c) for c in classes], codes


def _natural_order(name: object) -> list[Any]:
    """A sort key that puts factor_2 before factor_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def _check_table(table: Any, source: str, *columns: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise ValueError(f"Pass rows of the table that mvh.evaluation.{source} returns.")


def _as_text(index: pd.Index) -> pd.Index:
    return index.map(str)
