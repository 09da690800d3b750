"""Plots of missing values, of training, and of predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation import metrics
from mvh.evaluation.columns import ColumnLayout, read_view
from mvh.evaluation.drawing import BLUE, COLOURS, GREY, ORANGE, axes, finish, heatmap, legend, literal, percent
from mvh.schema import limits

MAX_POINTS = 4000
MAX_STRIPES = 600


def plot_missing(X: Any, *, ax: Axes | None = None) -> Axes:
    """Show how much of each view is missing in each row. The rows are sorted so that similar patterns lie together.

    Args:
        X: views, in any form that `fit` takes.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    views = Views(X)
    n_rows = views.shape[0]
    if not n_rows:
        raise ValueError("The views have no rows.")
    fractions = np.array([missing_fractions(table) for table in views._tables.values()])
    # Sort first by which views are missing whole, and then by how much of each is.
    ordered = fractions[:, np.lexsort([*fractions[::-1], *(fractions[::-1] == 1)])]
    stripes = np.array([part.mean(axis=1) for part in np.array_split(ordered, min(n_rows, MAX_STRIPES), axis=1)]).T
    ax = axes(ax)
    shades = LinearSegmentedColormap.from_list("missing", [BLUE, "#e6e9ed"])
    extent = (0, n_rows, len(views) - 0.5, -0.5)
    image = ax.imshow(stripes, shades, vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
    ax.hlines(np.arange(len(views) - 1) + 0.5, 0, n_rows, color="white", linewidth=4)
    names = [f"{literal(name, 18)} ({percent(row.mean())})" for name, row in zip(views, fractions, strict=True)]
    ax.set_yticks(range(len(views)), names)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.spines[:].set_visible(False)
    ax.set(xlabel="Rows, sorted by their missing values", title="Missing values")
    ax.figure.colorbar(image, ax=ax).set_ticks([0, 0.5, 1], labels=["none", "half", "all"])
    return finish(ax)


def plot_learning_curve(model: Estimator, *, ax: Axes | None = None) -> Axes:
    """Show the training loss by step and, if the fit held rows out, their score on a second axis.

    Args:
        model: a fitted energy model. If a stack has no history of its own, those of its layers are shown.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    found = histories(model)
    if not found:
        raise ValueError(f"This {type(model).__name__} has no training history. Energy models have one, once fitted.")
    ax = axes(ax)
    handles, names = [], []
    right = None
    for i, (stage, history) in enumerate(found.items()):
        handles += _curve(ax, history, "loss", color=COLOURS[i % len(COLOURS)])
        names.append(f"{stage}loss")
        if np.isfinite(history.get("validation_score", [])).any():
            right = right or ax.twinx()
            colour = ORANGE if len(found) == 1 else COLOURS[i % len(COLOURS)]
            handles += _curve(right, history, "validation_score", color=colour, linestyle="--")
            names.append(f"{stage}validation score")
    if right is not None:
        right.set_ylabel("Validation score")
        right.spines[["top", "left"]].set_visible(False)
    if len(handles) > 1:
        legend(ax, handles, names, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    ax.set(xlabel="Step", ylabel="Training loss", title="Learning curve")
    return finish(ax)


def plot_predictions(model: Estimator, X: Any, view: Name | None = None, *, ax: Axes | None = None) -> Axes:
    """Predict a view from the others, and show the predictions against the true values.

    Numeric columns give a scatter plot, binary ones histograms of the predicted probability for each true outcome,
    and class labels a confusion matrix. A view with several kinds of column shows the first kind in that order.

    Args:
        model: a fitted model.
        X: views, which include the one to predict.
        view: the view to predict, as for `predict`.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    layout, source, truth = read_view(model, X, view)
    return draw_predictions(layout, truth, layout.predict_from_others(model, source)[0], ax=ax)


def draw_predictions(layout: ColumnLayout, truth: np.ndarray, mean: np.ndarray, *, ax: Axes | None) -> Axes:
    """Draw `plot_predictions` from true and predicted values, both (rows, the layout's columns)."""
    kind = plotted_kind(layout, truth)
    if kind is None:
        raise ValueError(f"View {layout.view.name!r} has no true values in these rows. Pass rows that have some.")
    ax = axes(ax)
    _PLOTS[kind](ax, layout, _informative_columns(layout, truth, kind), truth, mean)
    ax.set_title(f"Predicted against true: {literal(layout.view.name)}")
    return finish(ax)


def plotted_kind(layout: ColumnLayout, truth: np.ndarray) -> str | None:
    """The kind of column that `plot_predictions` shows for a view, or None if it has nothing to show."""
    return next((kind for kind in _PLOTS if _informative_columns(layout, truth, kind).any()), None)


def plot_precision_recall(truth: Any, scores: Any, *, ax: Axes | None = None) -> Axes:
    """Show `precision_recall_curve`, with its area in the legend.

    Args:
        truth: (rows, tags). A tag is present where this is above 0, and unknown where it is NaN.
        scores: (rows, tags); or a dict of name -> scores, for one curve each.
        ax: the axes to draw on. By default pyplot makes new ones.

    Returns:
        The axes.
    """
    named = scores if isinstance(scores, Mapping) else {"": scores}
    curves = {name: metrics.precision_recall_curve(truth, values) for name, values in named.items()}
    ax = axes(ax)
    handles, names = [], []
    for i, (name, (precision, recall)) in enumerate(curves.items()):
        line = "-" if i < len(COLOURS) else "--"
        marker = "." if len(recall) <= 30 else ""
        handles += ax.plot(recall, precision, color=COLOURS[i % len(COLOURS)], linestyle=line, marker=marker)
        names.append(f"{name} (area {metrics.area(precision, recall):.3f})".strip())
    legend(ax, handles, names)
    ax.set(
        xlim=(0, 1.02), ylim=(0, None), xlabel="Recall", ylabel="Precision", title="Precision and recall of top tags"
    )
    return finish(ax)


def missing_fractions(table: Table) -> np.ndarray:
    """(rows,): the fraction of each row's values that are missing."""
    read = Table.numbers if all(dtype.kind in "biuf" for dtype in table.dtypes) else Table.labels
    parts = (read(table.take(rows), np.arange(table.width)) for rows in limits.chunks(len(table), table.width))
    return np.concatenate([pd.isna(part).mean(axis=1) for part in parts])


def histories(model: Estimator) -> dict[str, Mapping[str, np.ndarray]]:
    """The training histories to plot, by their prefix in the legend: the model's own, or else those of its layers."""

    def history_of(part: object) -> Any:
        history = getattr(part, "history_", None)
        return history if isinstance(history, Mapping) and np.isfinite(history.get("loss", [])).any() else None

    own = history_of(model)
    if own:
        return {"": own}
    layers = {f"layer {i + 1} ": history_of(layer) for i, layer in enumerate(getattr(model, "layers_", ()))}
    return {name: history for name, history in layers.items() if history}


def _curve(ax: Axes, history: Mapping[str, np.ndarray], key: str, **style: Any) -> list[Line2D]:
    """Plot one series of a history, at the steps where it was recorded."""
    known = np.isfinite(history[key])
    marker = "." if known.sum() <= 30 else ""
    return ax.plot(np.asarray(history["step"])[known], np.asarray(history[key])[known], marker=marker, **style)


def _informative_columns(layout: ColumnLayout, truth: np.ndarray, kind: str) -> np.ndarray:
    """A mask of the columns of this kind that varied in training and have some true value."""
    return layout.where(kind) & layout.varies & ~np.isnan(truth).all(axis=0)


def _scatter(ax: Axes, layout: ColumnLayout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    """A scatter of predicted against true values, with outliers drawn on the edge."""
    x, y = truth[:, columns], mean[:, columns]
    unit = "value"
    if columns.sum() > 1:
        # Without standardising, the differences between the columns' means would look like accurate prediction.
        view = layout.view
        positions = layout.positions[columns]
        standardised = (view.scale[positions] != 1).any()
        centre = view.offset[positions] if standardised else np.nanmean(x, axis=0)
        scale = view.scale[positions] if standardised else np.nan_to_num(metrics.column_std(x), nan=1.0)
        x = (x - centre) / scale
        y = (y - centre) / scale
        unit = "value, standardised"
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(x)))[:MAX_POINTS]
    x, y = x.flat[chosen], y.flat[chosen]
    size, alpha = (20, 0.7) if len(x) < 500 else (8, 0.3)
    low, high = _range_without_outliers(np.r_[x, y])
    far = (np.minimum(x, y) < low) | (np.maximum(x, y) > high)
    ax.scatter(x[~far], y[~far], size, BLUE, alpha=alpha, linewidths=0, rasterized=True)
    if far.any():
        edge = ax.scatter(x[far].clip(low, high), y[far].clip(low, high), 18, ORANGE, marker="x", clip_on=False)
        legend(ax, [edge], [f"{far.sum():,} beyond the edge"], loc="upper left")
    ax.axline((low, low), slope=1, color="black", linewidth=0.8, linestyle="--")
    ax.set(xlim=(low, high), ylim=(low, high), xlabel=f"True {unit}", ylabel=f"Predicted {unit}")


def _range_without_outliers(values: np.ndarray) -> tuple[float, float]:
    """Axis limits that hold all the values, unless some lie far beyond the central 98% of them."""
    low, high = np.quantile(values, [0.01, 0.99])
    width = high - low or np.ptp(values) or 1
    return max(low - width / 2, values.min() - width / 20), min(high + width / 2, values.max() + width / 20)


def _histograms(ax: Axes, layout: ColumnLayout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    """Histograms of the predicted probability of yes, for the entries that are truly no and truly yes."""
    edges = np.linspace(0, 1, 21)
    handles, names = [], []
    for value, name, colour in [(0, "truly no", GREY), (1, "truly yes", BLUE)]:
        probabilities = mean[:, columns][truth[:, columns] == value].clip(0, 1)
        if len(probabilities):
            fractions = np.histogram(probabilities, edges)[0] / len(probabilities)
            handles.append(ax.stairs(fractions, edges, fill=True, color=colour, alpha=1 - 0.35 * value))
            names.append(f"{name} ({len(probabilities):,})")
    legend(ax, handles, names, loc="upper center")
    ax.set(xlim=(0, 1), xlabel="Predicted probability of yes", ylabel="Share of entries")


def _confusion(ax: Axes, layout: ColumnLayout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    """The confusion matrix of the first column of labels, among its commonest classes."""
    position = int(layout.positions[columns][0])
    own = layout.class_columns[position]
    counts = np.nan_to_num(truth[:, own]).T @ (mean[:, own].argmax(axis=1)[:, None] == np.arange(len(own)))
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:15])
    counts = counts[np.ix_(shown, shown)].T
    names = [layout.view.classes[position][i] for i in shown]
    heatmap(ax, pd.DataFrame(counts, names, names), "{x:.0f}")
    what = "class" if layout.view.width == 1 else literal(layout.source_names[position])
    ax.set(xlabel=f"True {what}", ylabel=f"Predicted {what}")


_PLOTS = {"number": _scatter, "binary": _histograms, "class": _confusion}
"""Kind of column -> the function that draws it, in order of preference."""
