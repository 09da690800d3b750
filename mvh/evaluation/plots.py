"""Plots of the data's gaps, of training, and of predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation import metrics
from mvh.evaluation.drawing import BLUE, COLOURS, GREY, ORANGE, axes, finish, heatmap, legend, literal, percent
from mvh.evaluation.sheets import Layout, read_view
from mvh.schema import limits

MAX_POINTS = 4000
MAX_STRIPES = 600


def plot_missing(X: Any, *, ax: Axes | None = None) -> Axes:
    """Show how much of each view each row lacks, with the rows sorted so that like patterns lie together."""
    views = Views(X)
    if not (n_rows := views.shape[0]):
        raise ValueError("The views have no rows.")
    shares = np.array([missing_shares(table) for table in views._tables.values()])
    ordered = shares[:, np.lexsort([*shares[::-1], *(shares[::-1] == 1)])]
    stripes = np.array([part.mean(axis=1) for part in np.array_split(ordered, min(n_rows, MAX_STRIPES), axis=1)]).T
    ax = axes(ax)
    shades = LinearSegmentedColormap.from_list("missing", [BLUE, "#e6e9ed"])
    extent = (0, n_rows, len(views) - 0.5, -0.5)
    image = ax.imshow(stripes, shades, vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
    ax.hlines(np.arange(len(views) - 1) + 0.5, 0, n_rows, color="white", linewidth=4)
    names = [f"{literal(name, 18)} ({percent(row.mean())})" for name, row in zip(views, shares, strict=True)]
    ax.set_yticks(range(len(views)), names)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.spines[:].set_visible(False)
    ax.set(xlabel="Rows, sorted by their gaps", title="Missing values")
    ax.figure.colorbar(image, ax=ax).set_ticks([0, 0.5, 1], labels=["none", "half", "all"])
    return finish(ax)


def plot_learning_curve(model: Estimator, *, ax: Axes | None = None) -> Axes:
    """Show the training loss by step and, if the fit held rows out, their score on a second scale."""
    if not (found := histories(model)):
        raise ValueError(f"This {type(model).__name__} has no training history. Energy models have one, once fitted.")
    ax = axes(ax)
    handles, names, right = [], [], None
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
    """Predict a view from the others in `X`, and show that against its true values.

    Amounts give a scatter; yes/no columns, the chances given to each outcome; and labels, a confusion matrix.
    """
    layout, source, truth = read_view(model, X, view)
    return draw_predictions(layout, truth, layout.predict_from_others(model, source)[0], ax=ax)


def draw_predictions(layout: Layout, truth: np.ndarray, mean: np.ndarray, *, ax: Axes | None) -> Axes:
    """`plot_predictions`, once the predictions are made."""
    if (kind := leading_kind(layout, truth)) is None:
        raise ValueError(f"View {layout.view.name!r} has no true values in these rows. Pass rows that have some.")
    ax = axes(ax)
    _PAINTERS[kind](ax, layout, _telling(layout, truth, kind), truth, mean)
    ax.set_title(f"Predicted against true: {literal(layout.view.name)}")
    return finish(ax)


def leading_kind(layout: Layout, truth: np.ndarray) -> str | None:
    """The kind of column that `plot_predictions` shows for a view, or None if it has nothing to show."""
    return next((kind for kind in _PAINTERS if _telling(layout, truth, kind).any()), None)


def plot_precision_recall(truth: Any, scores: Any, *, ax: Axes | None = None) -> Axes:
    """Show `precision_recall_curve` and its area, for one table of scores or a dict of name -> scores."""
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


def missing_shares(table: Table) -> np.ndarray:
    """The share of each row's entries that are gaps."""
    read = Table.numbers if all(dtype.kind in "biuf" for dtype in table.dtypes) else Table.labels
    parts = (read(table.take(rows), np.arange(table.width)) for rows in limits.chunks(len(table), table.width))
    return np.concatenate([pd.isna(part).mean(axis=1) for part in parts])


def histories(model: Estimator) -> dict[str, Mapping[str, np.ndarray]]:
    """A prefix for the legend -> a history: the model's own or, failing that, its layers'."""

    def of(part: Any) -> Any:
        history = getattr(part, "history_", None)
        return history if isinstance(history, Mapping) and np.isfinite(history.get("loss", [])).any() else None

    layers = {f"layer {i + 1} ": of(layer) for i, layer in enumerate(getattr(model, "layers_", ()))}
    return {"": of(model)} if of(model) else {name: history for name, history in layers.items() if history}


def _curve(ax: Axes, history: Mapping[str, np.ndarray], key: str, **style: Any) -> list[Any]:
    known = np.isfinite(history[key])
    marker = "." if known.sum() <= 30 else ""
    return ax.plot(np.asarray(history["step"])[known], np.asarray(history[key])[known], marker=marker, **style)


def _telling(layout: Layout, truth: np.ndarray, kind: str) -> np.ndarray:
    return layout.where(kind) & layout.varies & ~np.isnan(truth).all(axis=0)


def _amounts(ax: Axes, layout: Layout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    x, y, unit = truth[:, columns], mean[:, columns], "value"
    if columns.sum() > 1:
        # Differences between columns would otherwise pass for skill.
        view, positions = layout.view, layout.positions[columns]
        standardised = (view.scale[positions] != 1).any()
        centre = view.offset[positions] if standardised else np.nanmean(x, axis=0)
        scale = view.scale[positions] if standardised else np.nan_to_num(metrics.spread(x), nan=1.0)
        x, y, unit = (x - centre) / scale, (y - centre) / scale, "value, standardised"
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
    low, high = np.quantile(values, [0.01, 0.99])
    width = high - low or np.ptp(values) or 1
    return max(low - width / 2, values.min() - width / 20), min(high + width / 2, values.max() + width / 20)


def _chances(ax: Axes, layout: Layout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    edges, handles, names = np.linspace(0, 1, 21), [], []
    for value, name, colour in [(0, "truly no", GREY), (1, "truly yes", BLUE)]:
        if len(chances := mean[:, columns][truth[:, columns] == value].clip(0, 1)):
            shares = np.histogram(chances, edges)[0] / len(chances)
            handles.append(ax.stairs(shares, edges, fill=True, color=colour, alpha=1 - 0.35 * value))
            names.append(f"{name} ({len(chances):,})")
    legend(ax, handles, names, loc="upper center")
    ax.set(xlim=(0, 1), xlabel="Predicted chance of yes", ylabel="Share of entries")


def _confusion(ax: Axes, layout: Layout, columns: np.ndarray, truth: np.ndarray, mean: np.ndarray) -> None:
    """The first column of labels, and its commonest classes."""
    position = int(layout.positions[columns][0])
    own = layout.labelled[position]
    counts = np.nan_to_num(truth[:, own]).T @ (mean[:, own].argmax(axis=1)[:, None] == np.arange(len(own)))
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:15])
    counts = counts[np.ix_(shown, shown)].T
    names = [layout.view.classes[position][i] for i in shown]
    heatmap(ax, pd.DataFrame(counts, names, names), "{x:.0f}")
    what = "class" if layout.view.width == 1 else literal(layout.stems[position])
    ax.set(xlabel=f"True {what}", ylabel=f"Predicted {what}")


_PAINTERS = {"number": _amounts, "binary": _chances, "class": _confusion}
